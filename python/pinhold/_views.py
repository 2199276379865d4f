"""Where other libraries' arrays keep their bytes."""

from typing import Any, NamedTuple

import numpy as np

from pinhold._native import Buffer


class View(NamedTuple):
    address: int
    nbytes: int
    contiguous: bool


def locate(view: Any) -> View:
    """Finds a Buffer, a torch tensor, a numpy or CuPy array, or any other buffer."""
    if isinstance(view, Buffer):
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
