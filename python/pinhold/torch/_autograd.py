"""Dispatch and combine on tensors. Each is the other's backward."""

import math
from contextlib import nullcontext
from typing import Any

import torch

from pinhold import _work
from pinhold._errors import CaptureError
from pinhold.symm._dispatch import Route, Waits


def all_to_all(
    source: torch.Tensor, route: Route, to_experts: bool, splits: Any, waits: Waits | None = None
) -> Any:
    if source.layout != torch.strided or source.is_quantized or source.is_nested:
        raise TypeError("only plain, dense tensors can be dispatched and combined")
    if splits is not None:
        if route._plan.is_captured and getattr(splits, "device", None) != source.device:
            raise CaptureError(f"in a capture, splits must be a tensor on {source.device}")
        splits = torch.as_tensor(splits).to(source.device, torch.int64).contiguous()
    add_wait = None if waits is None else waits.append
    return _AllToAll.apply(source, route, to_experts, splits, add_wait)  # type: ignore[no-untyped-call]


class _AllToAll(torch.autograd.Function):
    """The backward of an asynchronous call is an ordinary one."""

    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, route: Route, to_experts: bool, splits: Any, add_wait: Any
    ) -> Any:
        ctx.route, ctx.to_experts = route, to_experts
        params, plan, exchange = route._params, route._plan, route._exchange
        result = source.new_empty(params.capacity if to_experts else params.rows, *source.shape[1:])
        arrays = [_rows(source), _rows(result), splits]
        if not exchange.transport.takes_tensors:
            arrays = [None if array is None else array.numpy() for array in arrays]
        rows, into, splits = arrays
        dtype = str(source.dtype).removeprefix("torch.")
        side = add_wait and exchange.transport.side_stream()
        try:
            with torch.cuda.stream(side) if side else nullcontext():
                exchange.all_to_all(params, plan, rows, into, dtype, to_experts, splits)
        finally:
            if add_wait:
                used = [*arrays, *plan.arrays()]
                add_wait(_work.begin_holds([array for array in used if array is not None], side))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return all_to_all(gradients[0], ctx.route, not ctx.to_experts, None), None, None, None, None


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    count, width = dense.shape[0], math.prod(dense.shape[1:])
    if not width:
        return dense.new_empty((count, 0), dtype=torch.uint8)
    return dense.as_strided((count, width), (width, 1)).view(torch.uint8)
