"""The memory of examples/ragged.py over time, on torch's allocator and on pinhold.

With no GPU, it replays that job's snapshot from stock torch, and needs no torch.
"""

import argparse
import gzip
import pickle
import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pinhold
from device_peers import started
from pinhold import _native
from pinhold._snapshot_files import open_pickle

JOB = Path(__file__).parent.parent / "examples" / "ragged.py"
SNAPSHOT = JOB.with_suffix(".pickle.gz")
BARS, WIDTH = "▁▂▃▄▅▆▇█", 48
LIVE = "live tensors"
PEERS = {"native": "torch", "expandable": "torch, expandable segments", "pinhold": "pinhold"}
Curves = dict[str, list[int]]


def measured() -> Curves:
    with started(PEERS, preload=False) as peers:
        runs = {PEERS[peer.name]: peer.ask("example") for peer in peers}
    if None in runs.values():
        raise SystemExit("The job ran out of memory: it needs a GPU with 16 GiB free.")
    live = {LIVE: [step["live"] for step in runs["pinhold"]]}
    return live | {name: [step["reserved"] for step in run] for name, run in runs.items()}


def replayed() -> Curves:
    with open_pickle(str(SNAPSHOT)) as file:
        (device,) = _native.replay(file, None)
    _, _, *curves = map(list, zip(*device["samples"], strict=True))
    return dict(zip([LIVE, "torch, as recorded", "pinhold, simulated"], curves, strict=True))


def chart(curves: Curves) -> str:
    """A line for each curve, on one scale that starts at zero."""
    highest = max(map(max, curves.values()))

    def line(name: str, curve: list[int]) -> str:
        edges = [len(curve) * column // WIDTH for column in range(WIDTH + 1)]
        peaks = [max(curve[at : max(at + 1, edges[n + 1])]) for n, at in enumerate(edges[:-1])]
        bars = "".join(BARS[round((len(BARS) - 1) * peak / highest)] for peak in peaks)
        return f"{name:<27}{bars} {max(curve) / 2**30:6.2f} GiB"

    heading = f"{'':<27}{'memory over time':<{WIDTH}} {'peak':>10}"
    return "\n".join([heading, *(line(name, curve) for name, curve in curves.items())])


def record_snapshot() -> None:
    """Stacks and times are left out, which keeps the file small."""
    import torch

    job = runpy.run_path(str(JOB))
    torch.cuda.memory._record_memory_history(context=None)
    list(job["train"](job["STEPS"]))
    snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
    keys = "action", "addr", "size", "stream"
    history = [{key: event[key] for key in keys} for event in snapshot["device_traces"][0]]
    data = pickle.dumps({"segments": snapshot["segments"], "device_traces": [history]})
    SNAPSHOT.write_bytes(gzip.compress(data, mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="write the snapshot anew, on a GPU")
    if parser.parse_args().record:
        record_snapshot()
    elif pinhold.host().backend == "cuda" and find_spec("torch"):
        print("examples/ragged.py trains a transformer on batches of varying size. It reserves:")
        print(chart(measured()))
    else:
        print("SIMULATED, for lack of a GPU or of torch: a replay of examples/ragged.py, which")
        print("trains a transformer on batches of varying size. On a GPU of 80 GiB it reserves:")
        print(chart(replayed()))
        print("torch's expandable segments come much closer. The README has all three, measured.")


if __name__ == "__main__":
    main()
