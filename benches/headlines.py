"""The README's figures: each beside torch's default and its best peer. Less is better in all."""

from typing import NamedTuple

from layouts import DEVICE, stacked, with_means
from results import Row, Run
from tables import cell, markdown

EFFICIENCY = "live peak over peak reserved (%)"
WASTE = "peak reserved over peak live"


class Headline(NamedTuple):
    title: str
    parts: str
    row: Row
    ours: str = "pinhold"


HEADLINES = [
    Headline(
        f"Device: {WASTE}, geometric mean of 13 workloads",
        DEVICE.parts,
        [f"geometric mean: {EFFICIENCY}"],
    ),
    Headline(
        "The same, on the traces that pinhold was tuned on",
        "traces",
        [f"geometric mean: {EFFICIENCY}"],
    ),
    Headline(
        "Device: allocate and free 4 KiB (ns)", "device-paths", ["Allocate and free 4 KiB (ns)"]
    ),
    Headline("Device: time for 12 steps of FSDP2 (ms)", "device-streams", ["fsdp: time (ms)"]),
    Headline(
        "Device: time to capture 16 growing graphs (ms)", "device-llama", ["graphs: time (ms)"]
    ),
    Headline("Device: time from an empty cache (ms)", "device-loading", ["cold: time (ms)"]),
    Headline("Time to pin Qwen2.5-7B (s)", "pinned-paths", ["Qwen2.5-7B weights: time to pin (s)"]),
    Headline(
        "Pinned over requested, Qwen2.5-7B",
        "pinned-counts",
        ["Qwen2.5-7B weights: pinned over requested"],
    ),
    Headline(
        "Ragged buffers: peak pinned over peak live",
        "pinned-counts",
        ["Ragged buffers: peak pinned over peak live"],
    ),
    Headline(
        "Ragged buffers: requests that pin memory, of 2,000",
        "pinned-counts",
        ["Ragged buffers: requests that pin memory, of 2,000"],
    ),
    Headline(
        "Drifting batches: requests that pin memory, of 2,000",
        "pinned-counts",
        ["Drifting batches: requests that pin memory, of 2,000"],
    ),
    Headline(
        "Pinned: allocate, record and free 4 KiB on 8 threads (ns)",
        "threads",
        ["4 KiB, one stream", "8"],
    ),
    Headline(
        "Pinned: 4 MiB of varying size, between 8 pairs of threads (ns)",
        "threads",
        ["4 MiB, in pairs, 8 sizes", "16"],
    ),
    Headline("First sleep of 15 GiB (s)", "sleep", ["First sleep (s)"], "pinhold, `--device`"),
    Headline("A later sleep (s)", "sleep", ["A later sleep (s)"], "pinhold, `--device`"),
    Headline("Discarding 40 GiB (s)", "sleep", ["Discard 40 GiB (s)"], "pinhold, `--device`"),
    Headline(
        "Sending a model to another process, the first time (ms)",
        "sending",
        ["A model's 290 tensors, the first time (ms)"],
    ),
    Headline(
        "Symmetric: allocate and rendezvous, 2 ranks on a GPU (µs)",
        "symmetric",
        ["Allocate 1 KiB and rendezvous (µs)", 2],
        "pinhold as torch's backend",
    ),
]
TORCHS_DEFAULTS = {"native", "stock", "torch"}


def _row(headline: Headline, all_runs: dict[str, Run]) -> tuple[bool, Row]:
    """Whether pinhold is ahead of every peer, and the row."""
    runs, length = [all_runs[part] for part in headline.parts.split()], len(headline.row)
    title = str(headline.row[0])
    columns, rows = with_means(runs) if title.startswith("geometric mean") else stacked(runs)
    (row,) = [row for row in rows if row[:length] == headline.row]
    figures = {
        column: 100 / value if title.endswith(EFFICIENCY) else value
        for column, value in zip(columns[length:], row[length:], strict=True)
        if not isinstance(value, str)
    }
    ours = figures[headline.ours]
    peers = {name: value for name, value in figures.items() if not name.startswith("pinhold")}
    best = min(peers, key=peers.__getitem__)
    default = next((peers[name] for name in peers.keys() & TORCHS_DEFAULTS), "")
    machine = runs[0].hardware.removeprefix("NVIDIA ").split()[0].rstrip(",")
    name = "default" if best in TORCHS_DEFAULTS else best
    cells: Row = [default, f"{cell(peers[best])}, {name}", ours, f"{runs[0].torch}, {machine}"]
    return ours < peers[best], [headline.title, *cells]


def table(runs: dict[str, Run], where_ahead: bool) -> str:
    rows = [_row(headline, runs) for headline in HEADLINES]
    corner = "pinhold is ahead" if where_ahead else "A peer is ahead"
    columns = [corner, "torch's default", "The best setting or peer", "pinhold", "torch and GPU"]
    return markdown(columns, (row for is_ahead, row in rows if is_ahead == where_ahead))
