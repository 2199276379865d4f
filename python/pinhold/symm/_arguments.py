"""Checking the numbers that callers give."""

import operator
from datetime import timedelta
from numbers import Real
from typing import SupportsIndex, TypeAlias

from pinhold import _settings

Timeout: TypeAlias = float | timedelta | None


def whole(value: SupportsIndex, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"{name} is {number}, but must be from {least} to {most}")
    return number


def seconds(timeout: Timeout, default: float) -> float:
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, Real | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    return _settings.check_timeout(float(timeout), "timeout")
