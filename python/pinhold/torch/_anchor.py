"""Keeping a storage's memory where it is. If it moved, the GPU would go on using the old pages."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pinhold._errors import PinholdError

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
        _guard_moves_to_shared_memory()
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


def _shared_by(storage: torch.UntypedStorage) -> str | None:
    """The one method that would leave the storage where it is."""
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return "_share_filename_cpu_"
    return "_share_fd_cpu_"


@functools.cache
def _guard_moves_to_shared_memory() -> None:
    def guarded(name: str, share: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(share)
        def share_unless_anchored(storage: torch.UntypedStorage, *more: Any, **named: Any) -> Any:
            if id(storage) in _anchors and _shared_by(storage) != name:
                raise PinholdError(
                    "this tensor is pinned in place, so it cannot move to shared memory: call "
                    "share_memory_() before host.register, with the same sharing strategy, or send "
                    "a clone"
                )
            return share(storage, *more, **named)

        return share_unless_anchored

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, guarded(name, getattr(torch.UntypedStorage, name)))
