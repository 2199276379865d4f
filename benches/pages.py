"""The generated parts of the docs. Each lies between two comments that name it."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"


def _find(text: str, name: str) -> re.Match[str]:
    if found := re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.S):
        return found
    raise LookupError(f"the page has no part named {name}")


def part(page: Path, name: str) -> str:
    return _find(page.read_text(), name)[1].strip()


def replace(page: Path, name: str, new: str) -> None:
    start, end = _find(text := page.read_text(), name).span(1)
    page.write_text(f"{text[:start]}\n{new.strip()}\n\n{text[end:]}")


def cells(name: str, row: str) -> list[str]:
    """What follows `row` in a table of the benchmarks."""
    start = f"| {row} |"
    (line,) = [line for line in part(PAGE, name).splitlines() if line.startswith(start)]
    return [cell.strip() for cell in line.removeprefix(start).split("|")[:-1]]
