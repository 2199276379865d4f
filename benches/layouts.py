"""How the runs in results.jsonl become the tables of docs/benchmarks.md."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from results import Row, Run


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


def stacked(runs: list[Run]) -> Table:
    columns = list(dict.fromkeys(column for run in runs for column in run.columns))
    cells = [dict(zip(run.columns, row, strict=True)) for run in runs for row in run.rows]
    return Table(columns, [[row.get(column, "") for column in columns] for row in cells])


def _pivoted(table: Table) -> Table:
    """The second column's values become groups of columns. Those with no figure are left out."""
    first, _, *peers = table.columns
    figures = {
        (name, group, peer): value
        for name, group, *values in table.rows
        for peer, value in zip(peers, values, strict=True)
        if value != ""
    }
    groups = dict.fromkeys(row[1] for row in table.rows)
    kept = [(g, peer) for g in groups for peer in peers if any(k[1:] == (g, peer) for k in figures)]
    headings = [
        peer if at and kept[at - 1][0] == group else f"**{group}**<br>{peer}"
        for at, (group, peer) in enumerate(kept)
    ]
    names = dict.fromkeys(row[0] for row in table.rows)
    rows = [[name, *(figures.get((name, *key), "") for key in kept)] for name in names]
    return Table([first, *headings], rows)


def by_count(runs: list[Run]) -> Table:
    """For a table whose second column counts threads or ranks."""
    columns, rows = stacked(runs)
    named: list[Row] = [[name, f"{columns[1]}: {count}", *rest] for name, count, *rest in rows]
    return _pivoted(Table(columns, named))


def _by_title(table: Table, corner: str) -> Table:
    """For a table whose titles have the form "workload: measure"."""
    rows: list[Row] = [[*str(title).split(": "), *values] for title, *values in table.rows]
    return _pivoted(Table([corner, "", *table.columns[1:]], rows))


def by_program(runs: list[Run]) -> Table:
    return _by_title(stacked(runs), "Program")


def with_means(runs: list[Run]) -> Table:
    """Adds each measure's geometric mean, for the peers that have it on every workload."""
    columns, rows = stacked(runs)
    titles = [str(row[0]).split(": ") for row in rows]
    count = len({workload for workload, _ in titles})

    def mean(measure: str, column: int) -> float | str:
        cells = [row[column] for row, (_, it) in zip(rows, titles, strict=True) if it == measure]
        figures = [cell for cell in cells if not isinstance(cell, str)]
        return statistics.geometric_mean(figures) if len(figures) == count else ""

    means: list[Row] = [
        [f"geometric mean: {measure}", *(mean(measure, at) for at in range(1, len(columns)))]
        for measure in dict.fromkeys(measure for _, measure in titles)
    ]
    return Table(columns, rows + means)


def by_workload(runs: list[Run]) -> Table:
    return _by_title(with_means(runs), "Workload")


def by_trace(runs: list[Run]) -> Table:
    def rows(run: Run, place: str) -> list[Row]:
        return [[str(title).replace("-0: ", f": {place}"), *rest] for title, *rest in run.rows]

    plain, pooled, on_a_gpu = runs
    simulated = rows(plain, "") + rows(pooled, "in a `MemPool`, ")
    timed = [row for row in rows(on_a_gpu, "on a GPU, ") if "percentile" in str(row[0])]
    return _by_title(Table(plain.columns, simulated + timed), "Trace")


class Layout(NamedTuple):
    parts: str
    arrange: Callable[[list[Run]], Table] = stacked


DEVICE = Layout(
    "device-training device-generation device-convnext device-llama device-streams device-loading",
    by_workload,
)
LAYOUTS = {
    "device": DEVICE,
    "device-paths": Layout("device-paths history"),
    "traces": Layout("traces traces-in-a-pool traces-on-a-gpu", by_trace),
    "pinned": Layout("pinned-paths pinned-packing pinned-copies pinned-training pinned-graphs"),
    "threads": Layout("threads", by_count),
    "programs": Layout("programs", by_program),
    "symmetric": Layout("symmetric", by_count),
} | {
    name: Layout(name)
    for name in (
        *("pinned-counts", "pools", "deployments", "sending", "sleep", "spill"),
        *("estimator", "replay", "rust"),
    )
}
