"""The form in which every benchmark gives its figures."""

import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

# record_results.py sets this variable.
AS_JSON = "BENCHMARK_AS_JSON"
Rows = Iterable[Sequence[float | str]]


def cell(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{3 if abs(value) >= 10 else 4}g}"


def markdown(columns: Sequence[str], rows: Rows) -> str:
    lines = [f"| {' | '.join(map(cell, row))} |" for row in [columns, *rows]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(columns) - 1), *lines[1:]])


def print_table(columns: Sequence[str], rows: Rows) -> None:
    if os.environ.get(AS_JSON):
        print(json.dumps({"columns": columns, "rows": list(rows)}))
    else:
        print(markdown(columns, rows))


class Figures:
    """Of several runs, a time is the least and any other figure the median."""

    def __init__(self) -> None:
        self._all: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))

    def note(self, peer: str, title: str, value: float | None) -> None:
        self._all[title][peer].append(value)
        print(f"{peer}, {title}: {value}", file=sys.stderr, flush=True)

    def rows(self, names: list[str]) -> list[list[float | str]]:
        def cell(title: str, name: str) -> float | str:
            runs = self._all[title][name]
            values = [value for value in runs if value is not None]
            if not values or len(values) < len(runs):
                return "fails" if runs else ""
            return min(values) if title.endswith("s)") else statistics.median(values)

        return [[title, *(cell(title, name) for name in names)] for title in self._all]
