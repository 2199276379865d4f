"""Memory for GPU programs, reused only when nothing holds it and as soon as nothing does."""

from pinhold._capture import ending_capture
from pinhold._diagnostics import start_diagnostics as _start_diagnostics
from pinhold._dump import dump_snapshot, record_history
from pinhold._errors import (
    CaptureError,
    DriverError,
    NotInitializedError,
    OutOfMemoryError,
    PinholdError,
    StaleHandleError,
    TeamError,
)
from pinhold._host import HostAllocator, host
from pinhold._native import VERSION as _VERSION
from pinhold._native import Buffer
from pinhold._pools import Pool
from pinhold._registry import PoolInfo, pools, snapshot
from pinhold._stats import Stats
from pinhold._work import Work, hold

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
