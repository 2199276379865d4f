"""Other libraries' arrays: their shapes and element types, and where they keep their bytes."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from pinhold._native import Allocator, BaseBuffer, Endpoint

Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


class View(NamedTuple):
    address: int
    nbytes: int
    contiguous: bool


def lengths_of(shape: Shape) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape cannot have a negative length, but is {lengths}")
    return lengths


def element_type(dtype: npt.DTypeLike) -> np.dtype[Any]:
    # An empty array settles the types that have no size of their own, like `str`.
    kind = np.dtype(dtype)
    kind = kind if kind.itemsize else np.empty(0, kind).dtype
    if kind.hasobject:
        raise TypeError(f"this memory cannot hold Python objects, as dtype {kind} does")
    return kind


def locate(view: Any) -> View:
    """Finds a Buffer, a torch tensor, a numpy or CuPy array, or any other buffer."""
    if isinstance(view, BaseBuffer):
        return View(view.ptr, view.nbytes, True)
    if hasattr(view, "data_ptr") and hasattr(view, "is_contiguous"):
        return View(view.data_ptr(), view.numel() * view.element_size(), view.is_contiguous())
    if hasattr(view, "__cuda_array_interface__"):
        return _locate_by_interface(view)
    if not isinstance(view, np.ndarray):
        try:
            view = np.asarray(memoryview(view))
        except TypeError:
            raise TypeError(
                f"expected a Buffer, an array, a tensor or a memoryview, not {type(view).__name__}"
            ) from None
    return View(view.__array_interface__["data"][0], view.nbytes, view.flags.c_contiguous)


def _locate_by_interface(view: Any) -> View:
    """The interface is all that such an object is sure to have."""
    interface = view.__cuda_array_interface__
    try:
        address, shape = interface["data"][0], tuple(interface["shape"])
        itemsize, strides = np.dtype(interface["typestr"]).itemsize, interface.get("strides")
        nbytes = math.prod(shape) * itemsize
        if strides is None or not nbytes:
            return View(address, nbytes, True)
        dense = (math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
        axes = zip(shape, strides, dense, strict=True)
        return View(address, nbytes, all(n == 1 or step == wanted for n, step, wanted in axes))
    except (LookupError, TypeError, ValueError) as error:
        raise TypeError(
            f"the __cuda_array_interface__ of the {type(view).__name__} is malformed ({error!r}): "
            "it needs data, shape, typestr, and strides for every axis or none"
        ) from None


def record_view(owner: Allocator | Endpoint, view: object, stream: object, memory: str) -> None:
    """Records `stream` on the view's block. The error calls the owner's blocks `memory`."""
    address, nbytes, _ = locate(view)
    # An empty view has no block, but its stream is still checked.
    if not owner.record_stream(address if nbytes else 0, stream) and nbytes:
        raise ValueError(
            f"the {type(view).__name__} at {address:#x} is not in {memory}. Pass a view of its "
            "memory, not a copy"
        )


def block_address(view: Any) -> int:
    """The address by which an allocator finds the view's block, or 0 if it has none."""
    if not is_torch(view, "Tensor"):
        address, nbytes, _ = locate(view)
        return address if nbytes else 0
    if hasattr(view, "__tensor_flatten__"):
        raise TypeError(f"a {type(view).__name__} has no memory of its own: pass its local tensor")
    storage = view.untyped_storage()
    return int(storage.data_ptr()) if storage.nbytes() else 0


def is_torch(value: object, name: str) -> bool:
    """Whether `value` is a `torch.<name>`, such as `distributed.Work`, without importing torch."""
    module, _, kind = f"torch.{name}".rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))
