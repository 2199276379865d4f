"""Which sent tensors have a message on its way, and so must stay awake.

Only torch's counter of each message knows. A receiver that has the tensor open already takes a
later message from its cache, and the allocator hears of nothing.

`Queue.put` makes its message on another thread, which may be during a sleep or a wake. Each side
lists itself before it looks for the other, so with no lock at least one of them sees the other.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pinhold._native import AwaitedBlocks

T = TypeVar("T")

# Looking at a counter takes about a microsecond, and this many take little memory.
_LEAST_KEPT = 1024


@contextmanager
def _listed(item: T, items: list[T]) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        items.remove(item)


class SentMessages:
    def __init__(self) -> None:
        # The block's address, and the file and index of the counter.
        self._all: list[tuple[int, bytes, int]] = []
        self._most, self._lock = _LEAST_KEPT, threading.RLock()
        self._bridge: ctypes.CDLL | None = None
        self._being_sent: list[int] = []
        self._in_use: list[AwaitedBlocks] = []

    @contextmanager
    def sending(self, address: int) -> Iterator[None]:
        """From before a block's message is made until it has been added."""
        with _listed(address, self._being_sent):
            for awaited in self._in_use.copy():
                awaited.add([address])
            yield

    def add(self, bridge: ctypes.CDLL, address: int, file: bytes, index: int) -> None:
        self._bridge = bridge
        self._all.append((address, file, index))
        if len(self._all) > self._most:
            self._counted_blocks()

    @contextmanager
    def awaited_blocks(self) -> Iterator[AwaitedBlocks]:
        """Those that have a message on its way now, and each that gets one meanwhile."""
        with _listed(awaited := AwaitedBlocks(), self._in_use):
            awaited.add(self._being_sent.copy())
            awaited.add(self._counted_blocks())
            yield awaited

    def _counted_blocks(self) -> list[int]:
        """It forgets the other messages."""
        if self._bridge is None:
            return []
        is_counted = self._bridge.pinhold_is_counted
        with self._lock:
            # Other threads may append meanwhile.
            seen = self._all.copy()
            left = [it for it in seen if is_counted(it[1], ctypes.c_uint64(it[2]))]
            self._all[: len(seen)] = left
            self._most = max(_LEAST_KEPT, 2 * len(left))
        return [address for address, _, _ in left]


sent_messages = SentMessages()
