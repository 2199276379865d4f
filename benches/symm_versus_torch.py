"""Symmetric memory beside torch's CUDA backend, with the ranks sharing one GPU."""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import pinhold.torch
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from pinhold import symm
from tables import print_table
from torch._C._distributed_c10d import TCPStore

Figures = dict[str, float]

PEERS = ("torch", "pinhold as torch's backend", "pinhold.symm")
ROWS = {
    "pair_us": "Allocate 1 KiB and rendezvous (µs)",
    "cached_us": "Rendezvous again (µs)",
    "memory_mib": "GPU memory for 1,000 buffers of 1 KiB, a rank (MiB)",
    "barrier_us": "Stream barrier (µs)",
    "replayed_us": "Stream barrier in a graph (µs)",
    "round_trip_us": "Dispatch and combine 4,096 rows of 8 KiB (µs)",
    "replayed_trip_us": "Dispatch and combine in a graph (µs)",
    "copies_us": "For scale: four `clone()` of those rows, in a graph (µs)",
}
BUFFERS = 1000


def settle() -> None:
    torch.cuda.synchronize()
    dist.barrier()


def micros(step: Callable[[], object], count: int) -> float:
    """The median of five batches' means. Each batch ends when the GPU is done."""
    means = []
    for _ in range(6):
        settle()
        started = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        means.append((time.perf_counter() - started) / count * 1e6)
    return statistics.median(means[1:])


def replayed(step: Callable[[], object], count: int) -> float:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(count):
            step()
    return micros(graph.replay, 1) / count


def free_bytes() -> int:
    settle()
    free, _ = torch.cuda.mem_get_info()
    dist.barrier()
    return free


def measure(peer: str, size: int, port: int, rank: int) -> Figures:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    if peer == PEERS[1]:
        pinhold.torch.install(symmetric=True)
    dist.init_process_group("gloo", store=TCPStore("localhost", port), rank=rank, world_size=size)
    group: Any = dist.group.WORLD
    torch.zeros(1, device="cuda")
    allocate: Callable[[], Any]
    rendezvous: Callable[[Any], Any]

    free = free_bytes()
    if world := symm.init(group) if peer == PEERS[2] else None:
        allocate, rendezvous = partial(world.empty, 1024, torch.uint8), world.rendezvous
    else:
        allocate = partial(symm_mem.empty, 1024, dtype=torch.uint8, device=torch.device("cuda:0"))
        rendezvous = partial(symm_mem.rendezvous, group=group)
    live: list[tuple[Any, Any]] = []

    def pair() -> None:
        tensor = allocate()
        live.append((tensor, rendezvous(tensor)))

    figures = {"pair_us": micros(pair, BUFFERS // 6)}
    while len(live) < BUFFERS:
        pair()
    figures["memory_mib"] = (free - free_bytes()) / size / 2**20
    tensor, handle = live[0]
    figures["cached_us"] = micros(lambda: rendezvous(tensor), 2000)

    barrier = (lambda: world.barrier(torch.cuda.current_stream())) if world else handle.barrier
    figures |= {"barrier_us": micros(barrier, 50), "replayed_us": replayed(barrier, 50)}
    if world:
        figures |= round_trips(world)
    settle()
    return figures


def round_trips(world: symm.World) -> Figures:
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    splits = torch.full([world.size * 8], len(x) // world.size // 8, device="cuda")

    def trip() -> Any:
        return world.combine(*world.dispatch(x, splits, capacity=len(x), check=False))

    if not torch.equal(trip(), x):
        raise SystemExit("the rows did not come back")
    return {
        "round_trip_us": micros(trip, 20),
        "replayed_trip_us": replayed(trip, 20),
        "copies_us": replayed(lambda: x.clone().clone().clone().clone(), 20),
    }


def slowest(peer: str, size: int) -> Figures:
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch.distributed._symmetric_memory"])
    with ProcessPoolExecutor(size, context) as ranks:
        figures = list(ranks.map(partial(measure, peer, size, store.port), range(size)))
    return {key: max(each[key] for each in figures) for key in figures[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    sizes = parser.parse_args().ranks
    # A lone rank shows what dispatch costs when no other shares the GPU.
    results = {
        size: [slowest(peer, size) if size > 1 or peer == PEERS[2] else {} for peer in PEERS]
        for size in sizes
    }
    print_table(
        ["Measure", "Ranks", *PEERS],
        (
            [label, size, *(figures.get(key, "") for figures in peers)]
            for key, label in ROWS.items()
            for size, peers in results.items()
        ),
    )


if __name__ == "__main__":
    main()
