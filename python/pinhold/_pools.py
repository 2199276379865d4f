"""Named pools."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pinhold import _native
from pinhold._sizes import Size, describe_limit, parse_limit
from pinhold._stats import Stats


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be text, not {type(name).__name__}")
    if not name.strip():
        raise ValueError("a pool's name cannot be empty")


class Pool:
    """A share of an allocator's memory with its own stats and limit, from `create_pool`.

    Blocks that are freed in it are kept for its own requests. Dropping it closes it.
    """

    def __init__(self, native: _native.Pool, allocator: _native.Allocator) -> None:
        self._native = native
        # The native pool does not keep its allocator, and so its memory, alive.
        self._allocator = allocator

    @property
    def name(self) -> str:
        """Unique among its allocator's open pools."""
        return self._native.name()

    @property
    def id(self) -> tuple[int, int]:
        """In the form of torch's pool ids, and equal to none that torch makes."""
        return self._native.id()

    @property
    def limit(self) -> int | None:
        """The most bytes that the pool may have. Lowering it trims the pool."""
        return self._native.limit()

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        self._native.set_limit(parse_limit(limit, "limit"))

    @contextmanager
    def use(self) -> Iterator[Self]:
        """Sends what this thread asks of the allocator to the pool. The innermost scope wins."""
        scope = self._native.enter()
        try:
            yield self
        finally:
            scope.exit()

    def stats(self) -> Stats:
        """The pool's share of its allocator's stats, with finished work reclaimed first."""
        return Stats(**self._native.stats())

    def trim(self) -> int:
        """Gives up the pool's idle memory, and returns the bytes.

        What that leaves wholly idle goes back to the OS, which waits for running kernels. The rest
        goes to the default pool.
        """
        return self._native.trim()

    def close(self) -> None:
        """Trims the pool, and makes it refuse requests. Its buffers stay valid."""
        self._native.close()

    def __repr__(self) -> str:
        state = "closed" if self._native.is_closed() else describe_limit(self.limit)
        return f"<pinhold.Pool {self.name!r}: {state}>"
