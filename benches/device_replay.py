"""Gives a trace's requests to whichever device allocator torch has."""

import ctypes
import time
from contextlib import ExitStack
from typing import Any

import torch

# What each call costs, in microseconds for each page, as measured on a GPU with driver 580.
PRICES = {
    "cuMemCreate": 9,
    "cuMemMap": 1,
    "cuMemSetAccess": 26,
    "cuMemUnmap": 16,
    "cuMemRelease": 18,
    "cuMemAddressReserve": 30,
    "cuMemAddressFree": 18,
    "cuMemAlloc": 53,
    "cuMemFree": 55,
}


def simulated_seconds() -> float | None:
    """The price of the stand-in's calls so far, or None on a GPU."""
    calls = getattr(ctypes.CDLL("libcuda.so.1"), "standin_calls", None)
    return calls and 1e-6 * sum(price * calls(name.encode()) for name, price in PRICES.items())


def play(lines: list[str], scale: float, in_mem_pool: bool = False) -> list[int]:
    """Returns the nanoseconds of each allocation. No kernel runs, so every stream is idle."""
    blocks: list[torch.Tensor | None] = []
    times, graphs, mem_pool = [], [], torch.cuda.MemPool() if in_mem_pool else None
    pool: Any = mem_pool.id if mem_pool else torch.cuda.graph_pool_handle()
    streams, device = {"0": torch.cuda.default_stream()}, torch.device("cuda")
    with ExitStack() as scope, ExitStack() as capture:
        # torch lets only one of a scope and a capture have a pool at a time.
        if mem_pool and "begin_capture" not in lines:
            scope.enter_context(torch.cuda.use_mem_pool(mem_pool))
        for action, *numbers in map(str.split, lines):
            if action == "allocate":
                if numbers[1] not in streams:
                    streams[numbers[1]] = torch.cuda.Stream()  # type: ignore[no-untyped-call]
                if not torch.cuda.is_current_stream_capturing():
                    torch.cuda.set_stream(streams[numbers[1]])
                size, start = max(1, int(scale * int(numbers[0]))), time.perf_counter_ns()
                blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
                times.append(time.perf_counter_ns() - start)
            elif action == "free":
                blocks[-int(numbers[0])] = None
            elif action == "empty_cache":
                torch.cuda.empty_cache()
            elif action == "begin_capture":
                graphs.append(torch.cuda.CUDAGraph())
                capture.enter_context(torch.cuda.graph(graphs[-1], pool=pool))
            elif action == "end_capture":
                capture.close()
    return times
