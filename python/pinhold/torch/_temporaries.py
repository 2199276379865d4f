"""Seeing the operators inside one node of a graph, and the most that they have alive at once."""

from collections.abc import Container
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pinhold.torch import _compat
from pinhold.torch._compat import TorchDispatchMode, is_wait, storage_key, tree_leaves


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class PeakTracker(TorchDispatchMode):
    """Raises `peaks` to the bytes that are alive in storages other than the `known`."""

    supports_higher_order_operators = True

    def __init__(self, known: Container[int], peaks: dict[torch.device, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known, self._peaks = known, peaks
        self._alive: dict[Any, tuple[torch.device, int]] = {}

    def call(self, target: Any, arguments: Any, options: Any) -> Any:
        if target is torch.ops.higher_order.cond:
            _, first, second, operands = arguments
            self.call(first, operands, {})
            return self.call(second, operands, {})
        # Autograd would take composite operators apart before this mode sees them.
        with _compat.below_autograd():
            return target(*arguments, **options)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        self._alive = {ref: size for ref, size in self._alive.items() if not ref.expired()}
        for tensor in tensors_in(result):
            if storage_key(tensor) not in self._known:
                storage = tensor.untyped_storage()
                self._alive[StorageWeakRef(storage)] = (tensor.device, storage.nbytes())  # type: ignore[no-untyped-call]
        for device in {device for device, _ in self._alive.values()}:
            now = sum(size for where, size in self._alive.values() if where == device)
            self._peaks[device] = max(self._peaks.get(device, 0), now)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_wait(func):
            return args[0]
        if func is torch.ops.aten.scaled_dot_product_attention.default and _is_fused(*args[:3]):
            query, _, value = args[:3]
            if query.shape[-1] == value.shape[-1]:
                return torch.empty_like(query)
            return query.new_empty(*query.shape[:-1], value.shape[-1])
        if decompose := _compat.composite_kernel(func):
            with self:
                return decompose(*args, **kwargs)
        return func(*args, **kwargs)


def _is_fused(query: torch.Tensor, *_: torch.Tensor) -> bool:
    """With no GPU to ask, torch would choose the kernel that stores every score."""
    return query.device.type != "cpu" and query.dim() == 4 and query.dtype != torch.float64
