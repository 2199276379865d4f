"""Measures whichever pinned allocator torch has in this process, and prints JSON."""

import argparse
import ctypes
import json
import os
import random
import statistics
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pinhold.torch._bridges import load_library

MIB, GIB = 2**20, 2**30
Figures = dict[str, float]
# Layers, the hidden, key and MLP widths, the vocabulary, and its matrices.
MODELS = {
    "qwen": (28, 3584, 512, 18944, 152064, 2),
    "llama": (32, 4096, 1024, 14336, 128256, 2),
    "small": (24, 896, 128, 4864, 151936, 1),
}
# The values of `Recording` in hot_loop.cpp.
UNRECORDED, ON_ONE_STREAM, ON_A_STREAM_EACH = range(3)


def pinned(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


def start_empty() -> None:
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    if left := torch.cuda.host_memory_stats()["allocated_bytes.current"]:
        raise RuntimeError(f"{left} bytes are still pinned, which would skew the next figure")


def peak_pinned() -> int:
    return int(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _result = work()
    return time.perf_counter() - start


def medians(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def hot_loop(
    size: int, threads: int, rounds: int, recording: int, in_pairs: bool = False, sizes: int = 1
) -> float:
    loop = load_library(Path(__file__).with_name("hot_loop.cpp")).hot_loop
    loop.argtypes = [ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_bool, ctypes.c_int]
    loop.restype = ctypes.c_double
    times: list[float] = [loop(size, threads, rounds, recording, in_pairs, sizes) for _ in range(5)]
    return statistics.median(times)


def hot_paths(_: int) -> Figures:
    return {
        "hit_ns": hot_loop(4096, 1, 500_000, UNRECORDED),
        "hit_8_ns": hot_loop(4096, 8, 30_000, UNRECORDED),
        "record_ns": hot_loop(4096, 1, 50_000, ON_ONE_STREAM),
        "large_ns": hot_loop(4 * MIB, 1, 200_000, UNRECORDED),
        "large_record_ns": hot_loop(4 * MIB, 1, 50_000, ON_ONE_STREAM),
    }


def weight_sizes(model: str) -> list[int]:
    layers, h, kv, m, vocabulary, embeddings = MODELS[model]
    elements = [h * h, kv * h, kv * h, h * h, h * m, h * m, h * m] * layers
    return [2 * count for count in elements + [vocabulary * h] * embeddings]


def weights(_: int) -> Figures:
    def pin(model: str) -> Figures:
        sizes = weight_sizes(model)
        start_empty()
        spent = seconds(lambda: [pinned(size) for size in sizes])
        return {f"{model}_s": spent, f"{model}_ratio": peak_pinned() / sum(sizes)}

    return {key: value for model in MODELS for key, value in pin(model).items()}


def ragged(rng: random.Random) -> Iterator[int]:
    return (int(MIB * 360 ** rng.random()) for _ in range(2000))


def drifting(rng: random.Random) -> Iterator[int]:
    return (int(MIB * (16 + 112 * i / 2000) * rng.uniform(0.9, 1.1)) for i in range(2000))


def keeping(count: int, sizes: Iterable[int]) -> Iterator[tuple[deque[torch.Tensor], float]]:
    """Pins each size, first in first out. Yields what is alive, and the seconds it took."""
    alive: deque[torch.Tensor] = deque()
    for size in sizes:
        if len(alive) == count:
            alive.popleft()
        start = time.perf_counter()
        alive.append(pinned(size))
        yield alive, time.perf_counter() - start


def first_in_first_out(sizes: Iterator[int]) -> Figures:
    """Keeps 8 buffers alive, and writes to each so that it counts as resident."""
    start_empty()
    before = footprint()
    peak_live, spent = 0, 0.0
    for alive, pinning in keeping(8, sizes):
        spent += pinning
        alive[-1][:: 2 * MIB] = 1
        peak_live = max(peak_live, sum(map(len, alive)))
    resident, kernel, device = (now - then for now, then in zip(footprint(), before, strict=True))
    return {
        "ratio": peak_pinned() / peak_live,
        "s": spent,
        "resident": resident / peak_live,
        "kernel_mib": kernel / MIB,
        "device_mib": device / MIB,
    }


def footprint() -> tuple[int, int, int]:
    """Bytes that are resident, in the kernel's own structures, and taken on the GPU."""

    def total(file: str, *fields: str) -> int:
        lines = (line.split() for line in Path(file).read_text().splitlines())
        return sum(int(words[1]) * 1024 for words in lines if words[0][:-1] in fields)

    free, capacity = torch.cuda.mem_get_info()
    resident = total("/proc/self/status", "RssShmem", "RssAnon")
    return resident, total("/proc/meminfo", "VmallocUsed", "Slab", "PageTables"), capacity - free


def packing(seeds: int) -> Figures:
    figures: Figures = {}
    for sizes in (ragged, drifting):
        runs = [first_in_first_out(sizes(random.Random(seed))) for seed in range(seeds)]
        figures |= {f"{sizes.__name__}_{key}": value for key, value in medians(runs).items()}
    return figures


def counts(seeds: int) -> Figures:
    """The figures that are no times, and so are the same on the tests' stand-in as on a GPU."""

    def count(sizes: Iterable[int], kept: int) -> Figures:
        start_empty()
        torch.cuda.reset_accumulated_host_memory_stats()
        peak_live = max(sum(map(len, alive)) for alive, _ in keeping(kept, sizes))
        pins = torch.cuda.host_memory_stats()["num_host_alloc"]
        return {"ratio": peak_pinned() / peak_live, "pins": pins}

    found = {model: count(weight_sizes(model), sys.maxsize) for model in MODELS}
    for shape in (ragged, drifting):
        found[shape.__name__] = medians([count(shape(random.Random(s)), 8) for s in range(seeds)])
    return {f"{name}_{key}": value for name in found for key, value in found[name].items()}


@contextmanager
def launching() -> Iterator[Callable[[], float]]:
    """Launches small kernels on another thread. Yields what gives their longest gap, in seconds."""
    counter, done, longest = torch.zeros(1, device="cuda"), threading.Event(), [0.0]
    counter.add_(1)

    def launch() -> None:
        last = time.perf_counter()
        while not done.is_set():
            counter.add_(1)
            now = time.perf_counter()
            longest[0], last = max(longest[0], now - last), now

    launcher = threading.Thread(target=launch)
    launcher.start()
    time.sleep(0.05)
    try:
        yield lambda: longest[0]
    finally:
        done.set()
        launcher.join()


def stall_while_pinning() -> Figures:
    start_empty()
    with launching() as longest_gap:
        spent = seconds(lambda: pinned(4 * GIB))
    return {"stall_ms": longest_gap() * 1000, "pin_4gib_s": spent}


def stall(_: int) -> Figures:
    return medians([stall_while_pinning() for _ in range(3)])


def behind_a_busy_stream(_: int) -> Figures:
    """The bytes pinned for 100 finished 4 MiB copies, while one more waits on another stream."""
    out = torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")
    busy, quick = torch.Stream("cuda"), torch.Stream("cuda")
    with busy:
        torch.cuda._sleep(3_000_000_000)  # type: ignore[no-untyped-call]
        out.copy_(pinned(4 * MIB), non_blocking=True)
    for _ in range(100):
        with quick:
            out.copy_(pinned(4 * MIB), non_blocking=True)
        quick.synchronize()
    if busy.query():
        raise RuntimeError("the busy stream finished too soon to hide anything")
    return {"behind_busy_mib": peak_pinned() / MIB}


def bandwidth_and_fork(_: int) -> Figures:
    host, device = pinned(GIB).random_(), torch.empty(GIB, dtype=torch.uint8, device="cuda")

    def rate(to: torch.Tensor, source: torch.Tensor) -> float:
        return GIB / 1e9 / statistics.median(seconds(lambda: to.copy_(source)) for _ in range(41))

    def fork() -> None:
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)

    figures = {"to_device_gbs": rate(device, host), "to_host_gbs": rate(host, device)}
    return figures | {"fork_ms": 1000 * statistics.median(seconds(fork) for _ in range(25))}


def capture(_: int) -> Figures:
    """Graphs of 1,000 copies of 4 KiB, from buffers made before the capture and during it.

    A machine's speed drifts by more than the allocators differ, so each capture is also compared
    with one just before it that copies within the GPU.
    """
    outs, controls = (
        torch.empty(1000, 4096, dtype=torch.uint8, device="cuda").unbind() for _ in range(2)
    )
    early = [pinned(4096) for _ in outs]

    def cycle(source: Callable[[int], torch.Tensor]) -> tuple[float, float]:
        graph = torch.cuda.CUDAGraph()

        def record() -> None:
            with torch.cuda.graph(graph):
                for index, out in enumerate(outs):
                    out.copy_(source(index), non_blocking=True)

        def replay() -> None:
            graph.replay()
            torch.cuda.synchronize()

        return seconds(record), statistics.median(seconds(replay) for _ in range(3))

    def pair(name: str, source: Callable[[int], torch.Tensor]) -> Figures:
        (control, _), (spent, replay) = cycle(controls.__getitem__), cycle(source)
        return {
            f"capture_{name}_ms": 1000 * spent,
            f"capture_{name}_ratio": spent / control,
            f"replay_{name}_ms": 1000 * replay,
        }

    figures = medians([pair("early", early.__getitem__) for _ in range(61)])
    figures |= medians([pair("fresh", lambda _: pinned(4096)) for _ in range(21)])
    early.clear()
    time.sleep(0.1)
    torch._C._host_emptyCache()
    left = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    return figures | {"after_graphs_mib": left / MIB}


# `capture` is last, because torch's allocator may keep what its graphs copied.
MEASURES = (
    hot_paths,
    bandwidth_and_fork,
    behind_a_busy_stream,
    stall,
    weights,
    packing,
    counts,
    capture,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*use of fork")
    torch.zeros(1, device="cuda")
    figures: Figures = {}
    for measure in MEASURES:
        if measure.__name__ in options.names:
            start_empty()
            figures |= measure(options.seeds)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
