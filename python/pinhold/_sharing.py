"""Shared buffers in `multiprocessing`'s messages.

Plain `pickle` still refuses them, because it would store an IPC handle where the bytes were meant.
"""

import functools
from collections.abc import Callable

from pinhold import _native
from pinhold._errors import StaleHandleError


@functools.cache
def register_reducer() -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(_native.Buffer, _reduce)


def _reduce(buffer: _native.Buffer) -> tuple[Callable[..., _native.Buffer], tuple[list[int]]]:
    try:
        return _open, (_native.send_buffer(buffer),)
    except StaleHandleError:
        raise StaleHandleError(
            "this buffer was freed before it was sent. A queue or a pool sends on a thread of its "
            "own, so drop the buffer afterwards, with no free() and no `with`"
        ) from None


def _open(handle: list[int]) -> _native.Buffer:
    register_reducer()
    return _native.open_buffer(handle)
