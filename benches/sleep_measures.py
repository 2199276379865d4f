"""Measures sleep and wake with one of the peers, and prints the figures as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import pinhold.torch
import torch
from sending_measures import MODEL

ROUNDS = 6
DISCARDED = [1 << 30] * 40


class Peer(NamedTuple):
    """Each call takes whether it is for memory that has a backup."""

    scope: Callable[[bool], AbstractContextManager[object]]
    sleep: Callable[[bool], object]
    wake: Callable[[bool], object]


def saver(retains_backup: bool) -> Peer:
    from torch_memory_saver import torch_memory_saver

    torch_memory_saver.retain_cpu_backup = retains_backup
    return Peer(
        lambda keeps: torch_memory_saver.region(str(keeps), enable_cpu_backup=keeps),
        lambda keeps: torch_memory_saver.pause(str(keeps)),
        lambda keeps: torch_memory_saver.resume(str(keeps)),
    )


def pools() -> Peer:
    both = [pinhold.torch.mem_pool(name) for name in ("discarded", "kept")]
    return Peer(
        lambda keeps: torch.cuda.use_mem_pool(both[keeps]),
        lambda keeps: pinhold.torch.sleep(both[keeps], discard=not keeps),
        lambda keeps: pinhold.torch.wake(both[keeps]),
    )


def everything() -> Peer:
    pinhold.torch.install(device=True)
    return Peer(
        lambda _: nullcontext(),
        lambda keeps: pinhold.torch.sleep(discard=not keeps),
        lambda _: pinhold.torch.wake(),
    )


PEERS: dict[str, Callable[[], Peer]] = {
    "torch_memory_saver": lambda: saver(False),
    "torch_memory_saver, retaining its backup": lambda: saver(True),
    "pinhold, `mem_pool`": pools,
    "pinhold, `--device`": everything,
}


def seconds(call: Callable[..., object], *arguments: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def sums(tensors: list[torch.Tensor]) -> list[float]:
    return [tensor.view(torch.int16).sum(dtype=torch.int16).item() for tensor in tensors]


def plain_copies(tensors: list[torch.Tensor]) -> list[float]:
    """The seconds to copy them all out, and in, with one pinned buffer."""
    largest = max(tensors, key=len)
    staging = torch.empty_like(largest, device="cpu", pin_memory=True)
    pairs = [(staging[: len(tensor)], tensor) for tensor in tensors]

    def copy(order: int) -> None:
        for to, source in (pair[::order] for pair in pairs):
            to.copy_(source, non_blocking=True)

    return [min(seconds(copy, order) for _ in range(2)) for order in (1, -1)]


def measure(peer: Peer, rounds: int) -> dict[str, float]:
    sums([torch.randn(8, dtype=torch.bfloat16, device="cuda")])
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    with peer.scope(True):
        model = [torch.randn(count, dtype=torch.bfloat16, device="cuda") for count in MODEL]
    expected, sleeps, wakes = sums(model), [], []
    torch.cuda.empty_cache()
    for _ in range(rounds):
        sleeps.append(seconds(peer.sleep, True))
        left = free - torch.cuda.mem_get_info()[0]
        wakes.append(seconds(peer.wake, True))
    if sums(model) != expected:
        raise SystemExit("the weights have changed")
    out, back = plain_copies(model)
    del model
    with peer.scope(False):
        _cache = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in DISCARDED]
    cycles = [(seconds(peer.sleep, False), seconds(peer.wake, False)) for _ in range(3)]
    return {
        "first sleep": sleeps[0],
        "later sleep": statistics.median(sleeps[1:]),
        "copy out": out,
        "first wake": wakes[0],
        "later wake": statistics.median(wakes[1:]),
        "copy in": back,
        "discard": max(sleep for sleep, _ in cycles),
        "wake discarded": max(wake for _, wake in cycles),
        "left": left / 2**20,
    }


if __name__ == "__main__":
    name = sys.argv[1]
    # With no backup retained, each round is like the first and takes 10 s.
    print(json.dumps(measure(PEERS[name](), 2 if name == "torch_memory_saver" else ROUNDS)))
