"""The form in which every benchmark gives its figures."""

import os
from collections.abc import Iterable, Sequence

Rows = Iterable[Sequence[float | str]]


def cell(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{3 if abs(value) >= 10 else 4}g}"


def markdown(columns: Sequence[str], rows: Rows) -> str:
    lines = [f"| {' | '.join(map(cell, row))} |" for row in [columns, *rows]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(columns) - 1), *lines[1:]])


def table(columns: Sequence[str], rows: Rows) -> str:
    """Markdown, under a line that names the machine."""
    import torch

    machine = f"{torch.cuda.get_device_name()} with {os.cpu_count()} cores"
    if machine.startswith("Stand-in"):
        machine = "simulated GPU of the tests' stand-in"
    return f"On one {machine}, and torch {torch.__version__}:\n\n{markdown(columns, rows)}"


def print_table(columns: Sequence[str], rows: Rows) -> None:
    print(table(columns, rows))
