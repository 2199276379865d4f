"""pinhold beside torch's three device allocators, each in a process of its own. Needs 40 GiB."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from device_workloads import WORKLOADS
from tables import print_table

# The words after `python`, the allocator's configuration, and the name that torch then gives it.
PEERS = {
    "native": ([], "", "native"),
    "expandable": ([], "expandable_segments:True", "native"),
    "cudaMallocAsync": ([], "backend:cudaMallocAsync", "cudaMallocAsync"),
    "pinhold": (["-m", "pinhold", "run", "--device", "--backend", "cuda"], "", "pinhold"),
}
# The steps that a peer runs in one turn, so that drift in the machine's speed falls on all.
TURNS = {"ragged": 4, "generation": 8, "resnet": 5}
# What four ragged models need. On a smaller card they run one after the other.
ROOM_FOR_ALL = 90 * 2**30
HOT_ROWS = {
    "small_ns": "Allocate and free 4 KiB (ns)",
    "large_ns": "Allocate and free 4 MiB (ns)",
    "mixed_ns": "The same for mixed sizes, 100 alive (ns)",
}


class Peer:
    def __init__(self, name: str) -> None:
        words, configuration, backend = PEERS[name]
        variables = {"PYTORCH_CUDA_ALLOC_CONF": configuration, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        # Idle OpenMP threads would spin on the cores that the peers share.
        variables["OMP_NUM_THREADS"] = "1"
        self.name = name
        self.figures: dict[str, list[float]] = defaultdict(list)
        self.process = subprocess.Popen(
            [sys.executable, *words, str(Path(__file__).with_name("device_measures.py"))],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self.ask("backend") != backend:
            raise SystemExit(f"the process for {name} has another allocator")

    def ask(self, *command: object) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def note(self, label: str, value: float) -> None:
        self.figures[label].append(value)
        print(f"{self.name}, {label}: {value:.5g}", file=sys.stderr, flush=True)

    def share_cores(self, cores: set[int]) -> None:
        for thread in os.listdir(f"/proc/{self.process.pid}/task"):
            os.sched_setaffinity(int(thread), cores)


def one_pass(peers: list[Peer], workload: str, label: str) -> None:
    steps = WORKLOADS[workload][1]
    turn, seconds = TURNS[workload], dict.fromkeys(peers, 0.0)
    for peer in peers:
        peer.ask("start", workload)
    for at in range(-(-steps // turn)):
        for peer in peers[at % len(peers) :] + peers[: at % len(peers)]:
            seconds[peer] += peer.ask("step", turn)
    for peer in peers:
        peer.note(f"{workload}: {label} (ms)", 1e3 * seconds[peer] / steps)


def run_workload(peers: list[Peer], workload: str, passes: int) -> None:
    """A warm-up and some timed passes, with no emptying between them. The peaks cover them all."""
    losses, card = [], torch.cuda.get_device_properties().total_memory
    together = workload != "ragged" or card >= ROOM_FOR_ALL
    for group in [peers] if together else [[peer] for peer in peers]:
        for label in ["step of the warm-up"] + ["step"] * passes:
            one_pass(group, workload, label)
        for peer in group:
            allocated, reserved, its_losses = peer.ask("results")
            peer.ask("clear")
            losses.append(its_losses)
            peer.note(f"{workload}: peak reserved (MiB)", reserved / 2**20)
            peer.note(f"{workload}: peak allocated over that (%)", 100 * allocated / reserved)
    if any(other != losses[0] for other in losses):
        raise SystemExit(f"the allocators' losses differ on {workload}: {losses}")


def run_all(peers: list[Peer], only: list[str], passes: int) -> None:
    for workload in filter(WORKLOADS.__contains__, only):
        run_workload(peers, workload, passes)
    for peer in peers * 5 if "hot_paths" in only else []:
        for key, value in peer.ask("hot_paths").items():
            peer.note(HOT_ROWS[key], value)
        peer.ask("clear")
    for peer in peers if "regrow" in only else []:
        peer.note("Taking 75% of the card after 60% (ms)", 1e3 * peer.ask("regrow"))
        peer.ask("clear")


def main() -> None:
    names = [*WORKLOADS, "hot_paths", "regrow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--passes", type=int, default=1, help="timed ones, of each workload")
    options = parser.parse_args()

    with ThreadPoolExecutor(len(PEERS)) as starters:
        peers = list(starters.map(Peer, PEERS))
    try:
        for peer in peers:
            # Cores differ in speed, and only one peer runs at a time.
            peer.share_cores(set(sorted(os.sched_getaffinity(0))[-2:]))
        run_all(peers, options.only, options.passes)
    finally:
        for peer in peers:
            peer.process.communicate()
        print_table(
            ["Measure", *PEERS],
            (
                [label, *(statistics.median(peer.figures[label]) for peer in peers)]
                for label in peers[-1].figures
            ),
        )


if __name__ == "__main__":
    main()
