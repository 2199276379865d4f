"""pinhold beside torch and its settings, each in a process of its own. Needs a GPU and 40 GiB."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from measures import MEASURES, Figures, medians
from pinhold.torch._compat import series
from tables import print_table

HERE = Path(__file__).parent
# Each setting of torch's, and the first release that has it.
SETTINGS = {
    "stock": ("", "2.0"),
    "tuned": ("pinned_use_cuda_host_register:True,pinned_num_register_threads:8", "2.0"),
    "unrounded": ("pinned_max_round_threshold_mb:1", "2.13"),
    "uncached": ("pinned_max_cached_size_mb:1", "2.13"),
}
PEERS = {
    name: ([sys.executable], setting)
    for name, (setting, since) in SETTINGS.items()
    if series(version("torch")) >= series(since)
} | {"pinhold": ([sys.executable, "-m", "pinhold", "run", "--backend", "cuda"], "")}
ROWS = {
    "hit_ns": "Allocate and free 4 KiB, 1 thread (ns)",
    "hit_8_ns": "The same on each of 8 threads (ns)",
    "record_ns": "4 KiB with `record_event`, 1 thread (ns)",
    "large_ns": "Allocate and free 4 MiB, 1 thread (ns)",
    "large_record_ns": "4 MiB with `record_event`, 1 thread (ns)",
    "qwen_ratio": "Qwen2.5-7B weights: pinned over requested",
    "llama_ratio": "Llama-3-8B weights: pinned over requested",
    "small_ratio": "Qwen2.5-0.5B weights: pinned over requested",
    "qwen_s": "Qwen2.5-7B weights: time to pin (s)",
    "llama_s": "Llama-3-8B weights: time to pin (s)",
    "small_s": "Qwen2.5-0.5B weights: time to pin (s)",
    "ragged_ratio": "Ragged buffers: peak pinned over peak live",
    "drifting_ratio": "Drifting batches: peak pinned over peak live",
    "ragged_pins": "Ragged buffers: requests that pin memory, of 2,000",
    "drifting_pins": "Drifting batches: requests that pin memory, of 2,000",
    "ragged_resident": "Ragged buffers: resident over peak live",
    "drifting_resident": "Drifting batches: resident over peak live",
    "ragged_s": "Ragged buffers: time allocating (s)",
    "drifting_s": "Drifting batches: time allocating (s)",
    "ragged_kernel_mib": "Ragged buffers: kernel memory taken (MiB)",
    "drifting_kernel_mib": "Drifting batches: kernel memory taken (MiB)",
    "ragged_device_mib": "Ragged buffers: GPU memory taken (MiB)",
    "drifting_device_mib": "Drifting batches: GPU memory taken (MiB)",
    "pin_4gib_s": "Pinning 4 GiB at once (s)",
    "stall_ms": "Longest launch stall meanwhile (ms)",
    "behind_busy_mib": "Pinned for 100 finished copies behind a busy stream (MiB)",
    "to_device_gbs": "Copy to the GPU (GB/s)",
    "to_host_gbs": "Copy from the GPU (GB/s)",
    "fork_ms": "Fork and reap, with 1 GiB pinned (ms)",
    "capture_fresh_ms": "Capture, from buffers pinned during it (ms)",
    "capture_fresh_ratio": "That capture over the control",
    "capture_early_ms": "Capture, from buffers pinned before it (ms)",
    "capture_early_ratio": "This capture over the control",
    "replay_fresh_ms": "Replay of the first (ms)",
    "replay_early_ms": "Replay of the second (ms)",
    "after_graphs_mib": "Still pinned once the graphs are gone (MiB)",
    "step_ms": "ResNet-50 training step (ms)",
    "training_mib": "ResNet-50 training: peak pinned (MiB)",
}


def run(peer: str, script: Path, *arguments: str) -> Any:
    command, configuration = PEERS[peer]
    environment = os.environ | {"PYTORCH_ALLOC_CONF": configuration}
    output = subprocess.check_output([*command, str(script), *arguments], env=environment)
    return json.loads(output)


def measured(peers: list[str], names: list[str], seeds: int, repeats: int) -> dict[str, Figures]:
    """The medians over `repeats` processes, with the peers in turn."""
    runs: dict[str, list[Figures]] = {peer: [] for peer in peers}
    for peer in peers * repeats:
        runs[peer].append(run(peer, HERE / "measures.py", str(seeds), *names))
        print(peer, runs[peer][-1], file=sys.stderr, flush=True)
    return {peer: medians(runs[peer]) for peer in peers}


def training(peers: list[str], rounds: int) -> dict[str, Figures]:
    """Takes the peers in turn, so that drift in the machine's speed falls on all."""
    script = HERE.parent / "examples" / "train.py"
    runs = [{peer: run(peer, script) for peer in peers} for _ in range(rounds)]
    if any(each[peer]["losses"] != each["stock"]["losses"] for each in runs for peer in peers):
        raise SystemExit("the allocators' losses differ")
    return {
        peer: {
            "step_ms": statistics.median(each[peer]["step_ms"] for each in runs),
            "training_mib": max(each[peer]["peak_pinned_bytes"] for each in runs) / 2**20,
        }
        for peer in peers
    }


def main() -> None:
    names = [measure.__name__ for measure in MEASURES] + ["training"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=20, help="for the packing workloads")
    parser.add_argument("--rounds", type=int, default=2, help="of training")
    parser.add_argument("--repeats", type=int, default=1, help="of the other measures")
    parser.add_argument("--without", nargs="+", choices=list(SETTINGS)[1:], default=[])
    options = parser.parse_args()
    peers = [peer for peer in PEERS if peer not in options.without]

    figures = measured(peers, options.only, options.seeds, options.repeats)
    if "training" in options.only:
        for peer, more in training(peers, options.rounds).items():
            figures[peer] |= more

    keys = [key for key in ROWS if key in figures["stock"]]
    print_table(["Measure", *peers], ([ROWS[k], *(figures[p][k] for p in peers)] for k in keys))


if __name__ == "__main__":
    main()
