"""Draws the docs' tables, outputs and picture from results.jsonl.

Each generated block of a page lies between `<!-- its-name -->` and `<!-- end -->`.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable

import headlines
import picture
import results
from layouts import LAYOUTS
from results import ROOT, Run
from tables import markdown
from transcripts import TRANSCRIPTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.S)
WIDTH = 116


def origins(runs: Iterable[Run]) -> str:
    parts = defaultdict(list)
    for run in runs:
        torch = f", torch {run.torch}" if run.torch else ""
        parts[f"{run.hardware}{torch}, at {run.commit}"].append(f"`{run.part}`")
    return " ".join(f"{', '.join(names)}: {origin}." for origin, names in parts.items())


def transcript(run: Run) -> str:
    lines = [line for command, output in run.rows for line in f"$ {command}\n{output}".split("\n")]
    folded = [
        textwrap.fill(it, WIDTH, break_long_words=False, break_on_hyphens=False) for it in lines
    ]
    return "\n".join(["```console", *folded, "```"])


def blocks(runs: dict[str, Run]) -> dict[str, str]:
    found = {name: transcript(runs[name]) for name in TRANSCRIPTS}
    for name, layout in LAYOUTS.items():
        its_runs = [runs[part] for part in layout.parts.split()]
        found[name] = f"{markdown(*layout.arrange(its_runs))}\n\n<sub>{origins(its_runs)}</sub>"
    return found | {
        "ahead": headlines.table(runs, where_ahead=True),
        "behind": headlines.table(runs, where_ahead=False),
        "origins": f"<sub>{origins(runs[name] for name in ['timeline', *TRANSCRIPTS])}</sub>",
    }


def filled(page: str, blocks: dict[str, str]) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def main() -> None:
    generated = blocks(runs := results.load())
    for page in PAGES:
        page.write_text(filled(page.read_text(), generated))
    picture.draw(runs["timeline"])


if __name__ == "__main__":
    main()
