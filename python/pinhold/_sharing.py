"""Shared buffers in `multiprocessing`'s messages.

Plain `pickle` still refuses them, because it would store a ticket where the bytes were meant.
"""

import functools
from collections.abc import Callable

from pinhold import _native


@functools.cache
def teach_multiprocessing() -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(_native.Buffer, _reduce)


def _reduce(buffer: _native.Buffer) -> tuple[Callable[..., _native.Buffer], tuple[list[int]]]:
    return _open, (_native.send_buffer(buffer),)


def _open(ticket: list[int]) -> _native.Buffer:
    teach_multiprocessing()
    return _native.open_buffer(ticket)
