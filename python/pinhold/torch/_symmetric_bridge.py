"""The symmetric bridge, and how it learns of the tensors in torch's symmetric `MemPool`.

The pool caches its segments, so a new tensor may lie in one that has had its rendezvous, with a
segment that another rank has not chosen. Only a trace tracker sees the tensor. That needs
CUDA's headers, so it is in the device bridge.
"""

import ctypes
import functools
import warnings

from pinhold._errors import PinholdError
from pinhold.torch import _compat
from pinhold.torch._bridges import DEVICE, SYMMETRIC, load_bridge


class SymmetricBridge:
    def __init__(self) -> None:
        """Does all that can fail, and changes nothing in torch."""
        self.library = load_bridge(SYMMETRIC)
        _compat.symmetric_memory()
        self._tracker: ctypes.CDLL | PinholdError
        try:
            self._tracker = load_bridge(DEVICE)
        except PinholdError as error:
            # It matters only to a program that uses the pool.
            self._tracker = error

    def attach_tracker(self) -> None:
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
        _compat.call_once_cuda_has_started(attach)
