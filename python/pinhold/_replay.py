"""`pinhold replay`: what pinhold would have reserved for a recorded program."""

import gzip
import json
import os
import zlib
from typing import Any

from pinhold import _native
from pinhold._errors import PinholdError
from pinhold._native import format_bytes
from pinhold._table import table

Row = dict[str, Any]

_FIGURES = {
    "peak_live_bytes": "peak live",
    "recorded_reserved_bytes": "torch reserved",
    "peak_reserved_bytes": "pinhold would reserve",
}


def main(file: str, as_json: bool, plot: str | None, device: int | None) -> None:
    figure = None if plot is None else _new_figure()
    rows = _choose(_replay(file), device)
    if figure is not None:
        _draw(figure, rows, plot)
    devices = [{key: row[key] for key in row if key != "samples"} for row in rows]
    totals = {key: sum(row[key] for row in rows) for key in _FIGURES}
    print(json.dumps(totals | {"devices": devices}, indent=2) if as_json else _text(rows, totals))


def _replay(file: str) -> list[Row]:
    try:
        with open(file, "rb") as stream:
            if (size := os.fstat(stream.fileno()).st_size) > _native.LARGEST_SNAPSHOT:
                raise ValueError(
                    f"is too large: it has {format_bytes(size)}, and the limit is "
                    f"{format_bytes(_native.LARGEST_SNAPSHOT)}. Record fewer events"
                )
            if stream.peek(2)[:2] != b"\x1f\x8b":
                return _native.replay(stream)
            with gzip.open(stream) as unzipped:
                rows = _native.replay(unzipped)
                # The checksum is read only at the end.
                while unzipped.read(2**20) and unzipped.tell() <= _native.LARGEST_SNAPSHOT:
                    pass
                return rows
    except ValueError as error:
        cause = str(error)
    except EOFError:
        cause = "is truncated: its gzip data ends too soon"
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"has damaged gzip data: {error}"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    raise PinholdError(f"{file} {cause}")


def _choose(rows: list[Row], device: int | None) -> list[Row]:
    chosen = [row for row in rows if device in (None, row["device"])]
    if device is not None and not chosen:
        raise PinholdError(
            f"there is no device {device}: the file has {[r['device'] for r in rows]}"
        )
    return chosen


def _name(row: Row) -> str:
    return f"device {row['device']}" + ("" if row["kind"] == "device" else f" ({row['kind']})")


def _text(rows: list[Row], totals: Row) -> str:
    if not rows:
        return "The snapshot has no memory and no history."
    named = [(_name(row), row) for row in rows] + [("together", totals)] * (len(rows) > 1)
    lines = [(name, *(format_bytes(row[key]) for key in _FIGURES)) for name, row in named]
    notes = [
        f"{_name(row)}: {row['allocations']:,} allocations, after {row['warm_blocks']:,} blocks "
        "that were alive at the start"
        if len(row["samples"]) > 1
        else f"{_name(row)} has no history, so only its {row['warm_blocks']:,} live blocks were "
        "replayed. Call torch.cuda.memory._record_memory_history() or pinhold.record_history()"
        for row in rows
    ]
    return "\n".join([table([("", *_FIGURES.values()), *lines], left=(0,)), "", *notes])


def _new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise PinholdError("--plot needs matplotlib: pip install 'pinhold[plot]'") from None
    return Figure(layout="constrained")


def _draw(figure: Any, rows: list[Row], path: str | None) -> None:
    if not 0 < len(rows) <= 16:
        raise PinholdError(
            f"a plot needs 1 to 16 devices, not {len(rows)}: choose one with --device"
        )
    figure.set_size_inches(10, 3.5 * len(rows))
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        # With no history there is one sample, which would draw no line.
        samples = (
            row["samples"]
            if row["samples"][1:]
            else [(n, None, *row["samples"][0][2:]) for n in (0, 1)]
        )
        steps, micros, *curves = zip(*samples, strict=True)
        is_timed = None not in micros and micros[0] < micros[-1]
        times = [(each - micros[0]) / 1e6 for each in micros] if is_timed else steps
        unit, name = (2**30, "GiB") if row["peak_reserved_bytes"] > 2**30 else (2**20, "MiB")
        live, recorded, reserved = ([size / unit for size in curve] for curve in curves)
        axes.fill_between(times, live, step="pre", alpha=0.35, label="live")
        axes.step(times, recorded, color="C1", label="torch reserved")
        axes.step(times, reserved, color="C2", label="pinhold would reserve")
        axes.set(title=_name(row), xlabel="seconds" if is_timed else "events", ylabel=name)
        axes.set_ylim(bottom=0)
        axes.legend(loc="lower right")
    try:
        figure.savefig(path, format=os.path.splitext(path or "")[1][1:] or "png")
    except (OSError, ValueError) as error:
        raise PinholdError(f"the plot cannot be written to {path}: {error}") from None
