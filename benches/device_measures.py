"""Measures whichever device allocator torch has, as standard input tells it to.

Each measure is taken in a fork, so it starts CUDA anew and is alone on the card.
"""

import ctypes
import gc
import json
import multiprocessing
import random
import runpy
import statistics
import sys
import time
import warnings
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import compare
import device_replay
import device_workloads
import sending_measures
import torch
import traces
from pinhold.torch._bridges import load_library

Figures = dict[str, Any]


def backend() -> str:
    return torch.cuda.get_allocator_backend()


def _start(cap: int | None) -> None:
    _, total = torch.cuda.mem_get_info()
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / total)


def _peaks() -> Figures:
    return {"live": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def workload(name: str, seed: int, cap: int | None) -> Figures:
    """The time is that of building the model and of every step."""
    chosen = device_workloads.WORKLOADS[name]
    torch.use_deterministic_algorithms(chosen.is_exact)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    _start(cap)
    start = time.perf_counter()
    results = [result.item() for result in chosen.start(seed)]
    return {"seconds": time.perf_counter() - start, "results": results} | _peaks()


def _peaks_of_each(steps: Iterable[object]) -> list[Figures]:
    peaks = []
    for _ in steps:
        peaks.append(_peaks())
        torch.cuda.reset_peak_memory_stats()
    return peaks


def timeline(name: str, seed: int) -> list[Figures]:
    return _peaks_of_each(it.item() for it in device_workloads.WORKLOADS[name].start(seed))


def example() -> list[Figures]:
    job = runpy.run_path(str(compare.JOB))
    return _peaks_of_each(job["train"](job["STEPS"]))


def trace(path: str, scale: float, cap: int | None, in_mem_pool: bool) -> Figures:
    """The percentile is that of a second replay, in which every shape has been seen."""
    lines = traces.load(Path(path))
    # A replay's graphs have no nodes.
    warnings.simplefilter("ignore")
    _start(cap)
    device_replay.play(lines, scale, in_mem_pool)
    figures = _peaks() | {"simulated": device_replay.simulated_seconds()}
    if figures["simulated"] is None and "empty_cache" not in lines and not in_mem_pool:
        times = device_replay.play(lines, scale)
        figures["percentile"] = statistics.quantiles(times, n=100)[-1] / 1e3
    return figures


def _loop(sizes: list[int], alive: int) -> float:
    """The nanoseconds of an allocation and a free."""
    loop = load_library(Path(__file__).with_name("device_loop.cpp")).device_loop
    loop.restype = ctypes.c_double
    array = (ctypes.c_size_t * len(sizes))(*sizes)
    return float(statistics.median([loop(array, len(sizes), alive, 20_000) for _ in range(5)]))


def hot_paths() -> dict[str, float]:
    _start(None)
    rng = random.Random(0)
    mixed = [int(2 ** rng.uniform(9, 25)) for _ in range(1000)]
    cases = {"small": ([4096], 0), "large": ([4 << 20], 0), "mixed": (mixed, 100)}
    return {name: _loop(sizes, alive) for name, (sizes, alive) in cases.items()}


def history(options: dict[str, Any]) -> dict[str, float]:
    """With a ring that is full, and about 30 Python frames, as in a model's forward pass."""

    def nested(depth: int) -> float:
        return nested(depth - 1) if depth else _loop([4096], 0)

    _start(None)
    torch.cuda.memory._record_memory_history(max_entries=100_000, **options)
    pair = nested(15)
    # The first one reads the libraries' symbols.
    torch.cuda.memory._snapshot()
    start = time.perf_counter()
    torch.cuda.memory._snapshot()
    return {"pair": pair, "snapshot": time.perf_counter() - start}


def regrow() -> float:
    """Takes 60% of the card, frees it, and times taking 75%."""
    _, total = torch.cuda.mem_get_info()
    torch.empty(int(0.6 * total), dtype=torch.uint8, device="cuda").fill_(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    block = torch.empty(int(0.75 * total), dtype=torch.uint8, device="cuda")
    spent = time.perf_counter() - start
    if block.fill_(2)[:: 1 << 20].min().item() != 2:
        raise RuntimeError("the block does not keep its bytes")
    return spent


def sending(name: str, *arguments: int) -> Any:
    return getattr(sending_measures, name)(*arguments)


def main() -> None:
    if "--preload" in sys.argv:
        device_workloads.preload()
    # A collection in a fork would otherwise copy every page of the libraries' objects.
    gc.freeze()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            try:
                answer = fork.submit(globals()[name], *arguments).result()
            except torch.OutOfMemoryError:
                answer = None
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
