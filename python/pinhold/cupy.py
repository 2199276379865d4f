"""pinhold as CuPy's allocator of pinned memory."""

import functools
from typing import Any

from pinhold import _native
from pinhold._errors import OutOfMemoryError, PinholdError
from pinhold._process import process_allocator

__all__ = ["install"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2


class _Memory:
    """What a `PinnedMemoryPointer` keeps."""

    __slots__ = ("_buffer", "ptr", "size")

    def __init__(self, buffer: _native.Buffer) -> None:
        self._buffer, self.ptr, self.size = buffer, buffer.ptr, buffer.nbytes

    def __int__(self) -> int:
        return self.ptr


def install() -> None:
    """Makes `pinhold.host()` CuPy's pinned allocator, without starting CUDA.

    It shares that allocator's memory and limit with torch. A second call is harmless.
    """
    try:
        import cupy
    except ImportError as error:
        raise PinholdError(
            f"CuPy cannot be imported ({error}): install the build for your CUDA, such as "
            "cupy-cuda13x"
        ) from error
    allocate, pointer = process_allocator().allocate, cupy.cuda.PinnedMemoryPointer

    def malloc(size: int) -> Any:
        try:
            return pointer(_Memory(allocate(size, shared=False)), 0)
        except OutOfMemoryError as error:
            raise _shortage()(str(error)) from None

    cupy.cuda.set_pinned_memory_allocator(malloc)
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@functools.cache
def _shortage() -> type[OutOfMemoryError]:
    """CuPy copies from pageable memory instead, but only after an error of its own kind."""
    from cupy.cuda.runtime import CUDARuntimeError

    class Shortage(OutOfMemoryError, CUDARuntimeError):  # type: ignore[misc]
        status = _CUDA_ERROR_MEMORY_ALLOCATION

        def __init__(self, message: str) -> None:
            self.args = (message,)

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args

    Shortage.__module__, Shortage.__qualname__ = "pinhold", "OutOfMemoryError"
    return Shortage
