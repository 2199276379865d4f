"""Tensors over symmetric buffers, and the streams on which torch may use them."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pinhold import _native

_PRIORITIES = (0, -1, -2, -3)
_STREAMS_IN_A_POOL = 32
_FIRST_POOLED_STREAM = 3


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


def pooled_streams(index: int) -> list[torch.Stream]:
    """All of torch's side streams on a device, or none if it has yet to make them.

    torch tells only its own allocator which streams use a tensor, so a free waits for them all.
    It makes them together on first need, for about 70 MiB, and until then their handles are null.
    """
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    with suppress(RuntimeError):
        if not _first_pooled_stream(index).native_handle:
            return []
    # Each priority's are handed out in a cycle, which a whole round leaves where it was.
    device = torch.device("cuda", index)
    return [
        torch.Stream(device, priority=p) for p in _PRIORITIES for _ in range(_STREAMS_IN_A_POOL)
    ]


@functools.cache
def _first_pooled_stream(index: int) -> Any:
    kind = torch.cuda.current_stream(index).device_type
    return torch.Stream(stream_id=_FIRST_POOLED_STREAM, device_index=index, device_type=kind)
