"""The measured data: results.jsonl has a line for the latest run of each part."""

import json
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILE = ROOT / "benches" / "results.jsonl"
Row = list[float | str]


@dataclass(frozen=True)
class Run:
    part: str
    commit: str
    hardware: str
    torch: str
    columns: list[str]
    rows: list[Row]


def load() -> dict[str, Run]:
    runs = [Run(**json.loads(line)) for line in FILE.read_text().splitlines()]
    return {run.part: run for run in runs}


def save(run: Run) -> None:
    runs = load() | {run.part: run}
    FILE.write_text("".join(f"{json.dumps(asdict(runs[part]))}\n" for part in sorted(runs)))


def commit() -> str:
    """The last commit, with a mark if code has changed since. The GPU bundle has it in a file."""
    if (file := ROOT / "COMMIT").exists():
        return file.read_text().strip()

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()

    changes = git("status", "--porcelain", "--", ":!docs", ":!*.md", f":!{FILE.relative_to(ROOT)}")
    return git("rev-parse", "--short=7", "HEAD") + "-dirty" * bool(changes)


if __name__ == "__main__":
    print(commit())
