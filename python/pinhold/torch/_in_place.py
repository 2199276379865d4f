"""Keeping a storage's memory where it is. If it moved, the GPU would go on using the old pages."""

import os
import weakref
from typing import Any

import torch

from pinhold import _native
from pinhold._errors import PinholdError
from pinhold._in_place import check_dense
from pinhold.torch import _compat, _patches

_keep_alives: "weakref.WeakValueDictionary[int, KeepAlive]" = weakref.WeakValueDictionary()
# A forked child has pinned nothing.
os.register_at_fork(after_in_child=_keep_alives.clear)


class KeepAlive:
    """While it lives, its storage is neither freed nor moved."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> "KeepAlive":
        _patches.patch_storage_sharing(_check_sharing)
        return _keep_alives.setdefault(id(storage), cls(storage))


def register_tensor(allocator: _native.Allocator, obj: Any) -> _native.Buffer:
    tensor = _plain_tensor(obj)
    check_dense(obj, tensor.shape, tensor.stride(), 1)
    if not tensor.nbytes:
        return allocator.register(0, 0, None, False)
    # torch asks the storage whether a tensor is pinned, and its other views must stay copyable.
    storage = tensor.untyped_storage()
    keep_alive = KeepAlive.of(storage)
    with allocator.register(storage.data_ptr(), storage.nbytes(), (obj, keep_alive), False):
        # This is the only way from Python to forbid resizing, and cannot be undone.
        _bytes_of(storage).numpy()
        return allocator.register(tensor.data_ptr(), tensor.nbytes, (obj, keep_alive), False)


def _plain_tensor(obj: torch.Tensor | torch.UntypedStorage) -> torch.Tensor:
    if obj.device.type != "cpu":
        raise ValueError(f"register pins host memory, but this is on {obj.device}")
    if isinstance(obj, torch.UntypedStorage):
        return _bytes_of(obj)
    if hasattr(obj, "__tensor_flatten__") or obj.layout != torch.strided or obj.is_nested:
        raise TypeError(
            f"this {type(obj).__name__} is made of other tensors: register each of them, such as "
            "its local tensor or its values"
        )
    return obj


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _check_sharing(storage: torch.UntypedStorage, method: str) -> None:
    if id(storage) in _keep_alives and _compat.sharing_method(storage) != method:
        raise PinholdError(
            "this tensor is pinned in place, so it cannot move to shared memory: call "
            "share_memory_() before host.register, with the same sharing strategy, or send a clone"
        )
