"""The pinned pools that a Python program can choose between. Needs a GPU and 40 GiB."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import measures
import pinhold
import torch
from measures import GIB, Figures, launching, medians, ragged, seconds, weight_sizes
from tables import print_table


@dataclass
class Pool:
    """An empty pool. What `allocate` returns is freed when it is dropped."""

    allocate: Callable[[int], object]
    peak: Callable[[], int]
    close: Callable[[], object]


def of_torch() -> Pool:
    measures.start_empty()
    allocate = partial(torch.empty, dtype=torch.uint8, pin_memory=True)
    return Pool(allocate, measures.peak_pinned, measures.start_empty)


def of_cupy() -> Pool:
    from cupy.cuda import pinned_memory

    sizes: list[int] = []

    def pin(size: int) -> Any:
        sizes.append(size)
        return pinned_memory.PinnedMemoryPointer(pinned_memory.PinnedMemory(size, 1), 0)

    pool = pinned_memory.PinnedMemoryPool(pin)
    return Pool(pool.malloc, partial(sum, sizes), pool.free_all_blocks)


def of_the_driver() -> Pool:
    """A stream-ordered pool of host memory, which is told to keep all that it has."""
    from cuda.bindings import driver as cu

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise RuntimeError(result[0])
        return result[-1]

    options, attribute = cu.CUmemPoolProps(), cu.CUmemPool_attribute
    options.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    options.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    pool, stream = checked(cu.cuMemPoolCreate(options)), checked(cu.cuStreamCreate(1))
    keep = attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**64 - 1)
    checked(cu.cuMemPoolSetAttribute(pool, *keep))
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    checked(cu.cuMemPoolSetAccess(pool, [access], 1))

    class Block:
        __slots__ = ("address",)

        def __init__(self, size: int) -> None:
            self.address = checked(cu.cuMemAllocFromPoolAsync(size, pool, stream))

        def __del__(self) -> None:
            cu.cuMemFreeAsync(self.address, stream)

    def peak() -> int:
        highest = attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
        return int(checked(cu.cuMemPoolGetAttribute(pool, highest)))

    def close() -> None:
        checked(cu.cuStreamSynchronize(stream))
        checked(cu.cuMemPoolDestroy(pool))

    return Pool(Block, peak, close)


def of_pinhold() -> Pool:
    host = pinhold.HostAllocator(backend="cuda")
    return Pool(host.allocate, lambda: host.stats().peak_reserved_bytes, host.trim)


PEERS = {"torch": of_torch, "CuPy": of_cupy, "the driver's": of_the_driver, "pinhold": of_pinhold}


def hit(pool: Pool) -> Figures:
    runs = timeit.repeat("allocate(4096)", number=50_000, globals={"allocate": pool.allocate})
    return {"Allocate and free 4 KiB, from Python (ns)": statistics.median(runs) / 50_000 * 1e9}


def weights(pool: Pool) -> Figures:
    sizes = weight_sizes("qwen")
    spent = seconds(lambda: list(map(pool.allocate, sizes)))
    return {
        "Qwen2.5-7B weights: pinned over requested": pool.peak() / sum(sizes),
        "Qwen2.5-7B weights: time to pin (s)": spent,
    }


def packing(seed: int, pool: Pool) -> Figures:
    alive: deque[tuple[int, object]] = deque()
    peak_live, started = 0, time.perf_counter()
    for size in ragged(random.Random(seed)):
        if len(alive) == 8:
            alive.popleft()
        alive.append((size, pool.allocate(size)))
        peak_live = max(peak_live, sum(size for size, _ in alive))
    return {
        "Ragged buffers: peak pinned over peak live": pool.peak() / peak_live,
        "Ragged buffers: time (s)": time.perf_counter() - started,
    }


def stall(pool: Pool) -> Figures:
    with launching() as longest_gap:
        spent = seconds(lambda: pool.allocate(4 * GIB))
    return {
        "Pinning 4 GiB at once (s)": spent,
        "Longest launch stall meanwhile (ms)": 1000 * longest_gap(),
    }


def measure(open_pool: Callable[[], Pool], seeds: int) -> Figures:
    def run(workload: Callable[[Pool], Figures]) -> Figures:
        figures = workload(pool := open_pool())
        pool.close()
        return figures

    torch.zeros(1, device="cuda")
    packed = medians([run(partial(packing, seed)) for seed in range(seeds)])
    return run(hit) | run(weights) | packed | medians([run(stall) for _ in range(3)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inside", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=10, help="for the ragged buffers")
    options = parser.parse_args()
    if options.inside:
        print(json.dumps(measure(PEERS[options.inside], options.seeds)))
        return
    command = [sys.executable, __file__, "--seeds", str(options.seeds), "--inside"]
    runs = [json.loads(subprocess.check_output([*command, peer])) for peer in options.peers]
    rows = ([row, *(run[row] for run in runs)] for row in runs[0])
    print_table(["Measure", *options.peers], rows)


if __name__ == "__main__":
    main()
