"""`pinhold top`: the pools of every process that can be inspected."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from pinhold import _native
from pinhold._inspection import list_processes
from pinhold._native import format_bytes

# These columns are left out while they are empty.
_RARE = ["asleep", "spilled"]
_HEADINGS = ["pid", "rank", "memory", "pool", "live", "held", "reserved", "peak", *_RARE, "command"]
_FIGURES = ("requested_bytes", "held_bytes", "reserved_bytes", "peak_reserved_bytes")
_LONGEST_COMMAND = 40
_PERIOD = 1.0


def main(once: bool, as_json: bool) -> None:
    if as_json:
        print(json.dumps(list_processes(), indent=2))
    elif once or not sys.stdout.isatty():
        print(_text())
    else:
        with suppress(KeyboardInterrupt):
            (_refresh if find_spec("rich") else _repeat)()


def _refresh() -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(screen=True, auto_refresh=False) as screen:
        while True:
            view = Text(_text(), no_wrap=True, overflow="ellipsis")
            view.highlight_regex(r"\A.*", "reverse")
            screen.update(view, refresh=True)
            time.sleep(_PERIOD)


def _repeat() -> None:
    while True:
        print(_text(), end="\n\n", flush=True)
        time.sleep(_PERIOD)


def _text() -> str:
    if not (rows := [row for process in list_processes() for row in _rows(process)]):
        return "No process of this user runs under pinhold run or has called install()."
    columns = [it for it in zip(_HEADINGS, *rows, strict=True) if it[0] not in _RARE or any(it[1:])]
    rows = [list(row) for row in zip(*columns, strict=True)]
    return _native.table(rows, [2, 3, len(rows[0]) - 1])


def _rows(process: dict[str, Any]) -> Iterator[list[str]]:
    who = [str(process["pid"]), process["rank"] or "-"]
    command = _shortened(process["command"])
    pools = [
        pool
        for pool in process["pools"]
        if pool["stats"]["peak_reserved_bytes"] or _spilled(pool["stats"])
    ]
    if not pools:
        state = "no memory yet" if process["answering"] else "not answering"
        yield [*who, "-", state, *[""] * (len(_FIGURES) + len(_RARE)), command]
    for number, pool in enumerate(pools):
        memory = pool["kind"] + ("" if pool["device"] is None else f" {pool['device']}")
        figures = [format_bytes(pool["stats"][name]) for name in _FIGURES]
        rare = [_asleep(pool["stats"]), _spilled(pool["stats"])]
        yield [*who, memory, pool["name"], *figures, *rare, "" if number else command]


def _asleep(stats: dict[str, int]) -> str:
    return format_bytes(stats["sleeping_bytes"]) if stats["sleeping_bytes"] else ""


def _spilled(stats: dict[str, int]) -> str:
    """The process may have an older pinhold."""
    if not (peak := stats.get("peak_spilled_bytes")):
        return ""
    return f"{format_bytes(stats['spilled_bytes'])} (peak {format_bytes(peak)})"


def _shortened(command: str) -> str:
    program, _, arguments = command.partition(" ")
    whole = f"{program.rpartition('/')[2]} {arguments}"
    return whole if len(whole) <= _LONGEST_COMMAND else f"{whole[: _LONGEST_COMMAND - 3]}..."
