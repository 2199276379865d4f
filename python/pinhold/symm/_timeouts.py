"""Timeouts as callers give them."""

from datetime import timedelta
from numbers import Real
from typing import TypeAlias

from pinhold import _settings

Timeout: TypeAlias = float | timedelta | None


def seconds(timeout: Timeout, default: float) -> float:
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, Real | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    return _settings.check_timeout(float(timeout), "timeout")
