"""Memory for GPU programs, reused only when nothing holds it and as soon as nothing does."""

from pinhold._capture import ending_capture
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
    "ending_capture",
    "host",
    "pools",
    "snapshot",
]
