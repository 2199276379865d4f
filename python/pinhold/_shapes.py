"""Shapes and element types as users write them."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def lengths_of(shape: Shape) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape cannot have a negative length, but is {lengths}")
    return lengths


def element_type(dtype: npt.DTypeLike) -> np.dtype[Any]:
    # An empty array settles the types that have no size of their own, like `str`.
    kind = np.dtype(dtype)
    kind = kind if kind.itemsize else np.empty(0, kind).dtype
    if kind.hasobject:
        raise TypeError(f"this memory cannot hold Python objects, as dtype {kind} does")
    return kind
