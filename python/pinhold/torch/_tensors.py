"""Tensors over symmetric buffers, and hearing of the work that torch may queue on them."""

from typing import Any

import numpy as np
import torch

from pinhold import _native
from pinhold.torch._graphs import wrap_capture_ends

_PRIORITIES = (0, -1, -2, -3)
_STREAMS_IN_A_POOL = 32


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


def follow_torch(endpoint: _native.Endpoint) -> None:
    """torch tells only its own allocator of a tensor's streams, so frees wait for all of them.

    It hands out the streams of each priority in a cycle, which a whole round leaves where it was.
    """
    if not torch.cuda.is_available():
        return
    wrap_capture_ends()
    device = torch.device("cuda", endpoint.device)
    for priority in _PRIORITIES:
        for _ in range(_STREAMS_IN_A_POOL):
            endpoint.include_stream(torch.Stream(device, priority=priority))
