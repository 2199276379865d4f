"""Arrays and tensors over symmetric buffers."""

import math
from typing import Any, NamedTuple

import numpy as np

from pinhold import _adapters, _native
from pinhold._sizes import parse_size
from pinhold._views import Shape, element_type, is_torch, lengths_of
from pinhold.symm._torch_use import patch_torch_if_imported


class Layout(NamedTuple):
    """An array or a tensor, less its address. The strides are in its library's unit."""

    is_tensor: bool
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def over(self, buffer: _native.SymmetricBuffer, offset: int = 0) -> Any:
        if not self.is_tensor:
            return np.ndarray(self.shape, self.dtype, memoryview(buffer), offset, self.strides)
        return _adapters.tensor_over(buffer, offset, self.dtype, self.shape, self.strides)


def lay_out(view: Any) -> tuple[int, Layout | None]:
    """An address in the view's allocation, and its layout unless it is a whole buffer."""
    if isinstance(view, _native.SymmetricBuffer):
        return view.ptr, None
    if is_torch(view, "Tensor"):
        address = view.data_ptr() or view.untyped_storage().data_ptr()
        return address, Layout(True, view.dtype, view.shape, view.stride())
    if isinstance(view, np.ndarray):
        address = view.__array_interface__["data"][0]
        return address, Layout(False, view.dtype, view.shape, view.strides)
    raise TypeError(
        "expected a buffer from world.allocate(), or a numpy array or torch tensor on one, "
        f"not {type(view).__module__}.{type(view).__name__}"
    )


def empty(endpoint: _native.Endpoint, shape: Shape, dtype: Any) -> Any:
    is_tensor = is_torch(dtype, "dtype")
    if not is_tensor:
        dtype = element_type(dtype)
        if is_tensor := endpoint.backend == "cuda":
            dtype = _adapters.torch_type(dtype)
    layout = Layout(is_tensor, dtype, lengths_of(shape))
    nbytes = parse_size(math.prod(layout.shape) * dtype.itemsize, "the size")
    patch_torch_if_imported(endpoint)
    return layout.over(endpoint.allocate(nbytes))
