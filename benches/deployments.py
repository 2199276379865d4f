"""Pinning in place, shared buffers, the idle ceiling and start-up. Needs a GPU and 30 GiB.

Each figure comes from a process of its own, on stock torch unless it names pinhold.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pinhold
import pinhold.torch
import torch
from measures import GIB, MIB, Figures, footprint, launching, medians, pinned, seconds
from tables import print_table

# The matrices and norms of a layer of Llama-3-8B, in bf16. One more tensor makes it 8 GiB.
LAYER = [2 * 4096 * width for width in (4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1)]
SIZES = LAYER * 19 + [8 * GIB - 19 * sum(LAYER)]


def state_dict(device: str) -> list[torch.Tensor]:
    return [
        torch.full((n,), i % 251, dtype=torch.uint8, device=device) for i, n in enumerate(SIZES)
    ]


def copy_rate(to: list[torch.Tensor], sources: list[torch.Tensor]) -> float:
    def copy_all() -> None:
        for destination, source in zip(to, sources, strict=True):
            destination.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return sum(SIZES) / 1e9 / seconds(copy_all)


def pin_state_dict(name: str, pin: Callable[[torch.Tensor], Any]) -> Figures:
    weights, on_gpu = state_dict("cpu"), state_dict("cuda")
    kept: list[Any] = []
    before = footprint()[0]
    spent = seconds(lambda: kept.extend(map(pin, weights)))
    added = footprint()[0] - before
    sources = kept if isinstance(kept[0], torch.Tensor) else weights
    if not all(tensor.is_pinned() for tensor in sources):
        raise RuntimeError("a tensor is not pinned")
    return {
        f"{name}: time (s)": spent,
        f"{name}: resident memory added (% of 8 GiB)": 100 * added / sum(SIZES),
        f"{name}: copy to the GPU (GB/s)": max(copy_rate(on_gpu, sources) for _ in range(5)),
    }


def stock_pin_memory() -> Figures:
    return pin_state_dict("`pin_memory()`, stock", torch.Tensor.pin_memory)


def pinhold_pin_memory() -> Figures:
    pinhold.torch.install()
    return pin_state_dict("`pin_memory()`, pinhold", torch.Tensor.pin_memory)


def register() -> Figures:
    pinhold.torch.install()
    return pin_state_dict("`host.register`", pinhold.host().register)


def checksums(buffers: list[Any]) -> list[int]:
    return [zlib.adler32(memoryview(buffer)[-MIB:]) for buffer in buffers]


def staging() -> Figures:
    """The two kinds of buffer take turns, in one process."""
    on_gpu, stock = state_dict("cuda"), [pinned(size) for size in SIZES]
    pinhold.torch.install()
    buffers = [pinhold.host().allocate(size, shared=True) for size in SIZES]
    shared = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
    rates = [(copy_rate(stock, on_gpu), copy_rate(shared, on_gpu)) for _ in range(15)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        if writer.submit(checksums, buffers).result() != checksums([t.numpy() for t in stock]):
            raise RuntimeError("the writer read other bytes")
        handing = [seconds(lambda: writer.submit(len, buffers).result()) for _ in range(5)]
    return {
        "Staging into torch's pinned tensors (GB/s)": statistics.median(r[0] for r in rates),
        "Staging into shared buffers (GB/s)": statistics.median(r[1] for r in rates),
        f"Handing the {len(SIZES)} buffers to a writer (ms)": 1000 * statistics.median(handing),
    }


def unload(name: str, host: pinhold.HostAllocator, release: Callable[[], object]) -> Figures:
    """Frees the state dict while kernels of 0.25 s keep the GPU busy."""
    busy, gpu_before = torch.Stream("cuda"), footprint()[2]
    with launching() as loading:
        model = [host.allocate(size) for size in SIZES]
    (loaded, _, gpu_loaded), start = footprint(), time.perf_counter()
    with launching() as unloading, busy:
        model.clear()
        while footprint()[0] > loaded - 0.99 * sum(SIZES):
            torch.cuda._sleep(500_000_000)  # type: ignore[no-untyped-call]
            release()
            busy.synchronize()
    return {
        f"{name}: longest launch stall while loading (ms)": 1000 * loading(),
        f"{name}: longest launch stall while unloading (ms)": 1000 * unloading(),
        f"{name}: until the memory is back (s)": time.perf_counter() - start,
        f"{name}: GPU memory taken (MiB)": (gpu_loaded - gpu_before) / MIB,
    }


def trim() -> Figures:
    return unload("`trim()`", pinhold.host(), pinhold.host().trim)


def ceiling() -> Figures:
    return unload("`max_idle=0`", pinhold.HostAllocator(max_idle=0), lambda: None)


def start_up() -> Figures:
    """What `pinhold run` adds to each process. The rest of a start is too noisy to subtract."""
    hook = str(pinhold.__path__[0] + "/_startup")
    clock = "import time; {}; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    install = "from pinhold.torch import install; install(device={})"
    cases = {
        "any Python process": (
            "import os, sys",
            f"sys.path[:0] = [{hook!r}]; import sitecustomize",
        ),
        "one that imports torch": ("import torch", install.format(False)),
        "the same with `--device`": ("import torch", install.format(True)),
    }

    def milliseconds(before: str, timed: str) -> float:
        code = clock.format(f"import sys; sys.modules.pop('sitecustomize', 0); {before}", timed)
        return 1000 * float(subprocess.check_output([sys.executable, "-c", code]))

    return {
        f"Start-up added to {name} (ms)": statistics.median(milliseconds(*case) for _ in range(3))
        for name, case in cases.items()
    }


MEASURES = {
    measure.__name__: measure
    for measure in (
        stock_pin_memory,
        pinhold_pin_memory,
        register,
        staging,
        trim,
        ceiling,
        start_up,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--inside", choices=MEASURES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        torch.zeros(1, device="cuda")
        print(json.dumps(MEASURES[options.inside]()))
        return
    figures: Figures = {}
    for name in options.only:
        command = [sys.executable, __file__, "--inside", name]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(options.repeats)]
        figures |= medians(runs)
    print_table(["Measure", "Figure"], figures.items())


if __name__ == "__main__":
    main()
