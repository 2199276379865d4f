"""Tensors over symmetric buffers."""

from typing import Any

import numpy as np
import torch

from pinhold import _native


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def bytes_of(buffer: _native.SymmetricBuffer) -> torch.Tensor:
    # Given the capsule and not the buffer, torch asks for no stream, which takes longer.
    return torch.utils.dlpack.from_dlpack(buffer.__dlpack__())


def tensor_over(
    buffer: _native.SymmetricBuffer,
    offset: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
) -> torch.Tensor:
    if offset % dtype.itemsize:
        raise ValueError(f"the tensor starts {offset} bytes in, which is not aligned for {dtype}")
    whole = bytes_of(buffer)
    tensor = whole.new_empty(0, dtype=dtype)
    return tensor.set_(whole.untyped_storage(), offset // dtype.itemsize, shape, strides or ())
