"""Measures whichever device allocator torch has in this process, as standard input tells it to."""

import ctypes
import gc
import json
import random
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from device_workloads import WORKLOADS, Steps
from pinhold.torch._bridges import load_library


class Measures:
    def __init__(self) -> None:
        self._steps: Steps = iter(())
        self._losses: list[float] = []

    def backend(self) -> str:
        return torch.cuda.get_allocator_backend()

    def start(self, workload: str) -> None:
        """Builds the model. The allocator keeps what it has cached."""
        self._drop_model()
        torch.manual_seed(0)
        make, count = WORKLOADS[workload]
        self._steps, self._losses = make(count), []
        torch.cuda.synchronize()

    def step(self, count: int) -> float:
        start = time.perf_counter()
        self._losses += [loss.item() for loss in islice(self._steps, count)]
        return time.perf_counter() - start

    def results(self) -> tuple[int, int, list[float]]:
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), self._losses

    def clear(self) -> None:
        self._drop_model()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def hot_paths(self) -> dict[str, float]:
        loop = load_library(Path(__file__).with_name("device_loop.cpp")).device_loop
        loop.restype = ctypes.c_double
        torch.cuda.init()  # type: ignore[no-untyped-call]
        rng = random.Random(0)
        mixed = [int(2 ** rng.uniform(9, 25)) for _ in range(1000)]
        cases = {"small": ([4096], 0), "large": ([4 << 20], 0), "mixed": (mixed, 100)}
        return {
            f"{name}_ns": loop((ctypes.c_size_t * len(sizes))(*sizes), len(sizes), alive, 20_000)
            for name, (sizes, alive) in cases.items()
        }

    def regrow(self) -> float:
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

    def _drop_model(self) -> None:
        self._steps = iter(())
        gc.collect()


def main() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    measures = Measures()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(measures, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
