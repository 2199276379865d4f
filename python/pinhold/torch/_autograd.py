"""Dispatch and combine on tensors. Each is the other's backward."""

import math
from contextlib import nullcontext
from typing import Any

import torch

from pinhold import _work
from pinhold._errors import CaptureError
from pinhold.symm._carry import Ends, Route


def carry(
    source: torch.Tensor, route: Route, outward: bool, splits: Any, ends: Ends | None = None
) -> Any:
    if source.layout != torch.strided or source.is_quantized or source.is_nested:
        raise TypeError("only plain, dense tensors can be dispatched and combined")
    if splits is not None:
        if route._plan.is_captured and getattr(splits, "device", None) != source.device:
            raise CaptureError(f"in a capture, splits must be a tensor on {source.device}")
        splits = torch.as_tensor(splits).to(source.device, torch.int64).contiguous()
    aside = None if ends is None else ends.append
    return _Carry.apply(source, route, outward, splits, aside)  # type: ignore[no-untyped-call]


class _Carry(torch.autograd.Function):
    """The backward of an asynchronous call is an ordinary one."""

    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, route: Route, outward: bool, splits: Any, aside: Any
    ) -> Any:
        ctx.route, ctx.outward = route, outward
        terms, plan, exchange = route._terms, route._plan, route._exchange
        result = source.new_empty(terms.capacity if outward else terms.rows, *source.shape[1:])
        arrays = [_rows(source), _rows(result), splits]
        if not exchange.mover.takes_tensors:
            arrays = [None if array is None else array.numpy() for array in arrays]
        rows, into, splits = arrays
        dtype = str(source.dtype).removeprefix("torch.")
        side = aside and exchange.mover.fork()
        try:
            with torch.cuda.stream(side) if side else nullcontext():
                exchange.carry(terms, plan, rows, into, dtype, outward=outward, splits=splits)
        finally:
            if aside:
                used = [*arrays, plan.sent, plan.held, plan.counts, plan.offsets, plan.faults]
                aside(_work.start([array for array in used if array is not None], side))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return carry(gradients[0], ctx.route, not ctx.outward, None), None, None, None, None


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    count, width = dense.shape[0], math.prod(dense.shape[1:])
    if not width:
        return dense.new_empty((count, 0), dtype=torch.uint8)
    return dense.as_strided((count, width), (width, 1)).view(torch.uint8)
