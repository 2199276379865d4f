"""Where other libraries' arrays keep their bytes."""

import sys
from typing import Any, NamedTuple

import numpy as np

from pinhold._native import Allocator, BaseBuffer, Endpoint


class View(NamedTuple):
    address: int
    nbytes: int
    contiguous: bool


def locate(view: Any) -> View:
    """Finds a Buffer, a torch tensor, a numpy or CuPy array, or any other buffer."""
    if isinstance(view, BaseBuffer):
        return View(view.ptr, view.nbytes, True)
    if hasattr(view, "data_ptr") and hasattr(view, "is_contiguous"):
        return View(view.data_ptr(), view.numel() * view.element_size(), view.is_contiguous())
    if hasattr(view, "__cuda_array_interface__"):
        address = view.__cuda_array_interface__["data"][0]
        return View(address, view.nbytes, view.flags.c_contiguous)
    if not isinstance(view, np.ndarray):
        try:
            view = np.asarray(memoryview(view))
        except TypeError:
            raise TypeError(
                f"expected a Buffer, an array, a tensor or a memoryview, not {type(view).__name__}"
            ) from None
    return View(view.__array_interface__["data"][0], view.nbytes, view.flags.c_contiguous)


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
