"""How the time and memory of `pinhold replay` grow with a snapshot. It loads it: give your own."""

import argparse
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

APART = 2**44
# The figures leave out starting Python.
MEASURE = """
import pathlib, sys, time
from pinhold import _native
def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
before, started = peak(), time.perf_counter()
_native.replay(open(sys.argv[1], "rb"))
print(f"{(time.perf_counter() - started) * 1e3:.0f} | {peak() - before:.0f}")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    snapshot = pickle.loads(parser.parse_args().file.read_bytes())
    print("| Snapshot | Events | Time (ms) | Memory (MiB) |\n|---|--:|--:|--:|")
    for grow, times in [(longer, 1), (longer, 10), (longer, 40), (wider, 10), (wider, 40)]:
        grown = grow(snapshot, times)
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps(grown))
            figures = subprocess.check_output([sys.executable, "-c", MEASURE, file.name], text=True)
        events = sum(map(len, grown["device_traces"]))
        print(f"| {times} times {grow.__name__} | {events:,} | {figures.strip()} |")


if __name__ == "__main__":
    main()
