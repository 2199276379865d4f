"""Measures sending CUDA tensors to another process, with whichever device allocator torch has."""

import multiprocessing
import os
import pickle
import resource
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch

# The elements of Llama-3-8B's tensors, less its last norm.
LAYER = [4096 * rows for rows in (4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1)]
MODEL = [128256 * 4096, *LAYER * 32, 128256 * 4096]


def _usage() -> list[float]:
    """Descriptors, mappings, and resident MiB."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return [len(os.listdir("/proc/self/fd")), mappings, resident / 2**20]


def _receive(sender: Connection) -> None:
    sender.send(torch.ones(1, device="cuda").item())
    while message := sender.recv_bytes():
        try:
            tensors = pickle.loads(message)
        except RuntimeError:
            sender.send(None)
            continue
        answer = tensors[-1][-1].item() if tensors else _usage()
        del tensors
        sender.send(answer)


@contextmanager
def _receiver() -> Iterator[Connection]:
    """CUDA must not have started."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_receive, args=(theirs,))
    process.start()
    theirs.close()
    ours.recv()
    try:
        yield ours
    finally:
        ours.send_bytes(b"")
        process.join()


def _send(receiver: Connection, tensors: list[torch.Tensor], last: float) -> float:
    """The seconds until they have been opened, read and closed."""
    start = time.perf_counter()
    receiver.send_bytes(ForkingPickler.dumps(tensors))
    if receiver.recv() != last:
        raise RuntimeError("the tensors have not arrived")
    return time.perf_counter() - start


def _full(count: int, value: float) -> torch.Tensor:
    return torch.full((count,), value, dtype=torch.bfloat16, device="cuda")


def model() -> list[float]:
    """The milliseconds of the first time, and of a later one."""
    with _receiver() as receiver:
        tensors = [_full(count, 1) for count in MODEL]
        torch.cuda.synchronize()
        first, *later = (1e3 * _send(receiver, tensors, 1) for _ in range(4))
    return [first, statistics.median(later)]


def buckets(steps: int) -> list[float]:
    """The microseconds of a step, and then how much each figure of usage has grown."""

    def usage() -> list[float]:
        receiver.send([])
        return [*_usage(), torch.cuda.memory_reserved() / 2**20, *receiver.recv()]

    with _receiver() as receiver:
        times = []
        for step in range(steps):
            if step == steps // 10:
                before = usage()
            bucket = [_full((1 + step * 7 % 16) << 21, step % 100)]
            times.append(_send(receiver, bucket, step % 100))
        gains = [late - early for early, late in zip(before, usage(), strict=True)]
    return [1e6 * statistics.median(times), *gains]


def few_descriptors() -> list[float | None]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with _receiver() as receiver:
        tensors = [_full(1 << 29, 1) for _ in range(40)]
        torch.cuda.synchronize()
        try:
            return [1e3 * _send(receiver, tensors, 1)]
        except RuntimeError:
            return [None]
