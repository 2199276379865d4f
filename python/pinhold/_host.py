"""The pinned host allocator."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from pinhold import _in_place, _native, _settings
from pinhold._pools import Pool, check_name
from pinhold._process import new_allocator, process_allocator, warn_if_oversubscribed
from pinhold._sharing import register_reducer
from pinhold._sizes import Size, describe_limit, parse_bound, parse_limit, parse_size
from pinhold._stats import Stats
from pinhold._views import Shape, element_type, lengths_of, record_view
from pinhold.testing import SimulatedGpu


def choose_backend(backend: str | SimulatedGpu | None) -> str | _native.Gpu:
    if backend is None:
        return _settings.backend()
    if isinstance(backend, str):
        return _settings.check_backend(backend, "backend")
    if isinstance(backend, SimulatedGpu):
        return backend._native
    raise TypeError(f"backend must be text or a SimulatedGpu, not {type(backend).__name__}")


class HostAllocator:
    """A caching allocator of pinned host memory, safe to share between threads.

    `backend` is 'auto', 'cuda', 'cpu' or a `SimulatedGpu`, and defaults to PINHOLD_BACKEND.
    """

    def __init__(
        self,
        limit: Size | None = None,
        *,
        backend: str | SimulatedGpu | None = None,
        max_idle: Size | None = None,
    ) -> None:
        chosen = choose_backend(backend)
        self._native = new_allocator(chosen)
        self.limit, self.max_idle = limit, max_idle
        # Otherwise the driver starts on first use, because starting it rules CUDA out in children.
        if backend is not None and chosen == "cuda":
            self._native.backend()

    @property
    def backend(self) -> str:
        """'cuda' or 'cpu'. Reading it starts the driver."""
        return self._native.backend()

    @property
    def limit(self) -> int | None:
        """The most bytes that may be pinned. Lowering it releases idle memory."""
        return self._native.limit()

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        self._native.set_limit(parse_limit(limit, "limit"))
        warn_if_oversubscribed(self.limit)

    @property
    def max_idle(self) -> int | None:
        """Idle memory above this goes back to the OS by itself. Set it before the first request."""
        return self._native.max_idle()

    @max_idle.setter
    def max_idle(self, max_idle: Size | None) -> None:
        self._native.set_max_idle(parse_bound(max_idle, "max_idle"))

    def allocate(self, nbytes: Size, *, shared: bool = False) -> _native.Buffer:
        """A buffer with arbitrary contents.

        `multiprocessing` sends a `shared` one to another process with no copy. Its bytes are then
        held until that process has let go of them, or has died.
        """
        if shared:
            register_reducer()
        return self._native.allocate(parse_size(nbytes, "nbytes"), bool(shared))

    def register(self, obj: object) -> _native.Buffer:
        """Pins an array, a CPU tensor, a `SharedMemory` or any other buffer where it lies.

        It stays pinned, and `obj` alive, until the result is freed and nothing holds it.
        Unpinning waits for running kernels. If `obj` only borrows its memory, as a tensor from
        `torch.frombuffer` does, that memory's owner must not close or move it meanwhile.
        """
        return _in_place.register(self._native, obj)

    def empty(self, shape: Shape, dtype: npt.DTypeLike = float) -> npt.NDArray[Any]:
        """A C-ordered array with arbitrary contents, freed with its last view."""
        lengths, kind = lengths_of(shape), element_type(dtype)
        buffer = self.allocate(math.prod(lengths) * kind.itemsize)
        return np.ndarray(lengths, kind, buffer=memoryview(buffer))

    def record_stream(self, view: object, stream: object) -> None:
        """`Buffer.record_stream`, for any array, tensor or view of this allocator's memory."""
        record_view(self._native, view, stream, "a live allocation of this allocator")

    def reserve(self, size: Size) -> None:
        """Pins up to `size` now, and keeps at least that through `trim`. 0 lifts the floor."""
        self._native.reserve(parse_size(size, "size"))

    def trim(self) -> int:
        """Gives idle memory above the reserve back to the OS, and returns the bytes.

        Named pools are trimmed too. Where there is any, this waits for running kernels.
        """
        return self._native.trim()

    def stats(self) -> Stats:
        """The stats of all its pools together, with finished work reclaimed first."""
        return Stats(**self._native.stats())

    def create_pool(self, name: str, limit: Size | None = None) -> Pool:
        """A named pool. Its memory counts against this allocator's limit as well as its own."""
        check_name(name)
        return Pool(self._native.create_pool(name, parse_limit(limit, "limit")), self._native)

    def __repr__(self) -> str:
        backend = self._native.connected_backend() or "not started"
        return f"<pinhold.HostAllocator: {backend}, {describe_limit(self.limit)}>"


_process_wide: dict[None, HostAllocator] = {}


def host() -> HostAllocator:
    """The process-wide allocator: the one that torch uses, set up by PINHOLD_* variables."""
    if not _process_wide:
        allocator = HostAllocator.__new__(HostAllocator)
        allocator._native = process_allocator()
        # As in `process_allocator`, racing threads agree on one with no lock.
        _process_wide.setdefault(None, allocator)
    return _process_wide[None]
