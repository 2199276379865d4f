"""The symmetric bridge, and how it hears of the tensors in torch's symmetric `MemPool`.

The pool caches its segments, so a new tensor may lie in one that has had its rendezvous, with a
segment that another rank has not chosen. Only a trace tracker hears of the tensor. That needs
CUDA's headers, so it is in the device bridge, and it slows every request, so it waits for the pool.
"""

import ctypes
import functools
import warnings
from typing import Any

from pinhold._errors import PinholdError
from pinhold.torch._bridges import DEVICE, SYMMETRIC, load_bridge


class SymmetricBridge:
    def __init__(self) -> None:
        """Does all that can fail, and changes nothing in torch."""
        self.library = load_bridge(SYMMETRIC)
        import torch.distributed._symmetric_memory as symm_mem

        self._symm_mem: Any = symm_mem
        self._tracker: ctypes.CDLL | PinholdError
        try:
            self._tracker = load_bridge(DEVICE)
        except PinholdError as error:
            # It matters only to a program that uses the pool.
            self._tracker = error

    def watch_pool(self) -> None:
        handle_type = self._symm_mem._SymmetricMemory
        get_allocator, attach_once = (
            handle_type.get_mempool_allocator,
            functools.cache(self._attach),
        )

        def get_mempool_allocator(*arguments: Any, **options: Any) -> Any:
            attach_once()
            return get_allocator(*arguments, **options)

        handle_type.get_mempool_allocator = staticmethod(get_mempool_allocator)
        # `empty()` would enter the pool, though it takes its memory from the backend.
        self._symm_mem._use_implicit_mempool = False

    def _attach(self) -> None:
        import torch

        if isinstance(self._tracker, PinholdError):
            warnings.warn(
                "pinhold: as on stock torch, every rank must free the tensors of a symmetric "
                f"MemPool in the same order, because {self._tracker}",
                RuntimeWarning,
                stacklevel=4,
            )
            return
        attach = functools.partial(
            self._tracker.pinhold_watch_pools, self.library.pinhold_note_pooled
        )
        # torch's allocator takes no tracker before CUDA has started.
        torch.cuda._lazy_call(attach)  # type: ignore[no-untyped-call]
