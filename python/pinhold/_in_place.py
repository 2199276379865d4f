"""Finding the bytes of an object, and what keeps them in place while they are pinned."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pinhold import _adapters, _native
from pinhold._views import is_torch


def register(allocator: _native.Allocator, obj: Any) -> _native.Buffer:
    if is_torch(obj, "UntypedStorage") or is_torch(obj, "Tensor"):
        buffer: _native.Buffer = _adapters.register_tensor(allocator, obj)
        return buffer
    array = _as_array(obj)
    if array.dtype.hasobject:
        raise TypeError(f"an array of dtype {array.dtype} has Python objects, which no GPU can use")
    check_dense(obj, array.shape, map(abs, array.strides), array.itemsize)
    backward = sum((n - 1) * min(s, 0) for n, s in zip(array.shape, array.strides, strict=True))
    address = array.__array_interface__["data"][0] + (backward if array.size else 0)
    keep_alive = (obj, array, _keep_alive_for(array))
    return allocator.register(address, array.nbytes, keep_alive, not array.flags.writeable)


def _keep_alive_for(view: Any) -> object:
    """An array keeps the owner of its memory alive, but may not stop it from closing or moving."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if is_torch(view, "Tensor"):
        return _adapters.KeepAlive.of(view.untyped_storage())
    try:
        return memoryview(view)
    except (TypeError, ValueError):
        return None


def _as_array(obj: Any) -> np.ndarray[Any, Any]:
    if isinstance(obj, np.ndarray):
        return obj
    # A SharedMemory is no buffer itself.
    is_shared_memory = isinstance(getattr(obj, "buf", None), memoryview)
    try:
        return np.asarray(memoryview(obj.buf if is_shared_memory else obj))
    except TypeError:
        raise TypeError(
            "register takes one numpy array, CPU tensor, SharedMemory, mmap or other buffer in "
            f"host memory, not {type(obj).__name__}"
        ) from None


def check_dense(obj: object, shape: Iterable[int], strides: Iterable[int], unit: int) -> None:
    axes = sorted((stride, n) for stride, n in zip(strides, shape, strict=True) if n != 1)
    if any(n == 0 for _, n in axes):
        return
    for stride, length in axes:
        if stride != unit:
            raise ValueError(
                f"the {type(obj).__name__} is not contiguous in any order of its axes: register "
                "the whole that it is a view of"
            )
        unit *= length
