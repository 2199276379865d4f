"""Memory for GPU programs, reused only when nothing holds it and as soon as nothing does."""

from typing import TYPE_CHECKING

from pinhold._capture import ending_capture
from pinhold._diagnostics import start_diagnostics as _start_diagnostics
from pinhold._errors import (
    CaptureError,
    DriverError,
    NotInitializedError,
    OutOfMemoryError,
    PinholdError,
    StaleHandleError,
    TeamError,
)
from pinhold._lazy import on_first_use as _on_first_use
from pinhold._native import VERSION as _VERSION
from pinhold._native import Buffer

if TYPE_CHECKING:
    from pinhold._dump import dump_snapshot, record_history
    from pinhold._host import HostAllocator, host
    from pinhold._pools import Pool
    from pinhold._registry import PoolInfo, pools, snapshot
    from pinhold._stats import Stats
    from pinhold._work import Work, hold
else:
    __getattr__, __dir__ = _on_first_use(
        __name__,
        {
            "._dump": ["dump_snapshot", "record_history"],
            "._host": ["HostAllocator", "host"],
            "._pools": ["Pool"],
            "._registry": ["PoolInfo", "pools", "snapshot"],
            "._stats": ["Stats"],
            "._work": ["Work", "hold"],
            ".testing": ["testing"],
            ".torch": ["torch"],
        },
    )

__version__ = _VERSION

__all__ = [
    "Buffer",
    "CaptureError",
    "DriverError",
    "HostAllocator",
    "NotInitializedError",
    "OutOfMemoryError",
    "PinholdError",
    "Pool",
    "PoolInfo",
    "StaleHandleError",
    "Stats",
    "TeamError",
    "Work",
    "dump_snapshot",
    "ending_capture",
    "hold",
    "host",
    "pools",
    "record_history",
    "snapshot",
]

_start_diagnostics()
