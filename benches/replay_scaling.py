"""`pinhold replay` on the snapshots in $SNAPSHOTS, and on the first as it grows.

It loads them with pickle, so give only files that you trust.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tables import print_table

APART = 2**44
# The figures leave out starting Python.
MEASURE = """
import json, pathlib, sys, time
from pinhold import _native
def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
before, started = peak(), time.perf_counter()
(row,) = _native.replay(open(sys.argv[1], "rb"), None)
costs = [(time.perf_counter() - started) * 1e3, peak() - before]
keys = "peak_live_bytes", "recorded_reserved_bytes", "peak_reserved_bytes"
print(json.dumps([*(row[key] / 2**20 for key in keys), *costs]))
"""


def longer(snapshot: Any, times: int) -> Any:
    """The history over and over."""
    traces = snapshot["device_traces"]
    return snapshot | {"device_traces": [[dict(e) for e in trace * times] for trace in traces]}


def wider(snapshot: Any, times: int) -> Any:
    """That many programs in step, so that as many times the blocks are alive."""

    def moved(entry: Any, key: str, copy: int) -> Any:
        return entry | {key: entry[key] + copy * APART}

    copies = range(times)
    return {
        "device_traces": [
            [moved(event, "addr", copy) for event in trace if "addr" in event for copy in copies]
            for trace in snapshot["device_traces"]
        ],
        "segments": [
            moved(segment, "address", copy)
            | {"blocks": [moved(block, "address", copy) for block in segment["blocks"]]}
            for segment in snapshot["segments"]
            for copy in copies
        ],
    }


def figures(snapshot: Any) -> list[float | str]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(snapshot))
        printed = subprocess.check_output([sys.executable, "-c", MEASURE, file.name])
    return [sum(map(len, snapshot["device_traces"])), *json.loads(printed)]


def main() -> None:
    if not (files := sorted(Path(os.environ.get("SNAPSHOTS", "snapshots")).glob("*.pickle"))):
        raise SystemExit("set SNAPSHOTS to a folder of torch's snapshots, named *.pickle")
    snapshots = [pickle.loads(file.read_bytes()) for file in files]
    rows = [[f"`{file.stem}`", *figures(it)] for file, it in zip(files, snapshots, strict=True)]
    for grow in (longer, wider):
        events, _, _, _, *costs = figures(grow(snapshots[0], 40))
        rows.append([f"The first, 40 times {grow.__name__}", events, "", "", "", *costs])
    sizes = ["Peak live (MiB)", "torch reserved", "pinhold would, simulated"]
    print_table(["Snapshot", "Events", *sizes, "Time to replay (ms)", "Memory for it (MiB)"], rows)


if __name__ == "__main__":
    main()
