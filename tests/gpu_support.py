"""Pinned tensors and busy streams."""

import time

import torch


def pinned(size, value):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(value)


def on_gpu(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def values(tensor):
    """The distinct values, once all work is done."""
    torch.cuda.synchronize()
    return set(tensor.cpu().numpy().tobytes())


def stall():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(1_000_000_000)


def scribble(size):
    """Overwrites blocks of `size` that are free."""
    return [pinned(size, 0xEE) for _ in range(8)]


def eventually(condition):
    """Waits for something that a driver thread does in its own time."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()
