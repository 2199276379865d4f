"""Pinned host memory that is reused only when nothing holds it, and as soon as nothing does."""

from pinhold._errors import (
    CaptureError,
    DriverError,
    OutOfMemoryError,
    PinholdError,
    StaleHandleError,
)
from pinhold._host import HostAllocator, Stats, host
from pinhold._native import VERSION as _VERSION
from pinhold._native import Buffer

__version__ = _VERSION

__all__ = [
    "Buffer",
    "CaptureError",
    "DriverError",
    "HostAllocator",
    "OutOfMemoryError",
    "PinholdError",
    "StaleHandleError",
    "Stats",
    "host",
]
