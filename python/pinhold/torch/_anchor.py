"""Keeping a storage's memory where it is. If it moved, the GPU would go on using the old pages."""

import os
import weakref

import torch

from pinhold._errors import PinholdError
from pinhold.torch import _compat, _patches

_anchors: "weakref.WeakValueDictionary[int, Anchor]" = weakref.WeakValueDictionary()
# A forked child has pinned nothing.
os.register_at_fork(after_in_child=_anchors.clear)


class Anchor:
    """While it lives, its storage is neither freed nor moved."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def forbid_resizing(self) -> None:
        """This is the only way from Python, and cannot be undone."""
        _bytes_of(self._storage).numpy()

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> "Anchor":
        _patches.patch_storage_sharing(_check_sharing)
        return _anchors.setdefault(id(storage), cls(storage))


def plain_tensor(obj: torch.Tensor | torch.UntypedStorage) -> torch.Tensor:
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
    if id(storage) in _anchors and _compat.sharing_method(storage) != method:
        raise PinholdError(
            "this tensor is pinned in place, so it cannot move to shared memory: call "
            "share_memory_() before host.register, with the same sharing strategy, or send a clone"
        )
