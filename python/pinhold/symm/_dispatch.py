"""Dispatch and combine as they are called: their arguments, their results and their route."""

import math
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from pinhold import _adapters, _work
from pinhold._errors import TeamError
from pinhold._sizes import whole
from pinhold._views import is_torch
from pinhold.symm._exchange import Exchange
from pinhold.symm._torch_use import patch_torch_if_imported
from pinhold.symm._transport import BAD_SPLITS, Params, Plan

Waits: TypeAlias = list[Callable[[object], None]]
"""Given for an asynchronous call, which adds what waits for it."""

_MOST_EXPERTS = 4096
_MOST_ROWS = 2**40
_LARGEST_ALIGNMENT = 2**20


class Route:
    """From `Team.dispatch`. Its arrays are where the rows are, and a graph's replay renews them."""

    def __init__(
        self, exchange: Exchange, params: Params, plan: Plan, as_array: Callable[[Any], Any]
    ) -> None:
        self._exchange, self._params, self._plan, self._as_array = exchange, params, plan, as_array

    @property
    def counts(self) -> Any:
        """`counts[e, r]` rows came from member `r` for this member's expert `e`."""
        return self._as_array(self._plan.counts)

    @property
    def offsets(self) -> Any:
        """Expert `e` has the rows from `offsets[e]` to `offsets[e + 1]`, with its padding."""
        return self._as_array(self._plan.offsets)

    def check(self) -> None:
        """Waits for the dispatch, and raises on every member if it could not be done.

        For a captured one, call this on the stream of the replay. It reports the latest replay,
        and any that failed since the last check.
        """
        exchange = self._exchange
        member, needed, capacity = exchange.transport.take_fault(self._plan, exchange.native.check)
        if not member:
            return
        rank = exchange.ranks[member - 1]
        if needed != BAD_SPLITS:
            raise TeamError(
                f"dispatch needs {needed} rows on rank {rank}, padding included, but the capacity "
                f"there is {capacity}. Nothing was sent, and the result is zero: raise the capacity"
            )
        if member - 1 == exchange.rank:
            raise ValueError(
                f"splits cannot be negative, and must add up to the {self._params.rows} rows of x"
            )
        raise TeamError(
            f"dispatch sent nothing, because the splits of rank {rank} are negative or do not add "
            "up to its rows"
        )


def dispatch(
    exchange: Exchange,
    x: Any,
    splits: Any,
    capacity: SupportsIndex,
    align: SupportsIndex,
    waits: Waits | None = None,
) -> tuple[Any, Route]:
    patch_torch_if_imported(exchange.endpoint)
    _check_rows(exchange, x, "x")
    splits, experts = _read_splits(splits, len(exchange.ranks))
    params = Params(
        rows=whole(len(x), "the number of rows", 0, _MOST_ROWS),
        capacity=whole(capacity, "capacity", 0, _MOST_ROWS),
        experts=experts,
        align=whole(align, "align", 1, _LARGEST_ALIGNMENT),
    )
    as_array = np.asarray if isinstance(x, np.ndarray) else sys.modules["torch"].as_tensor
    route = Route(exchange, params, exchange.transport.new_plan(experts), as_array)
    return _all_to_all(x, route, True, splits, waits), route


def combine(exchange: Exchange, out: Any, route: Route, waits: Waits | None = None) -> Any:
    patch_torch_if_imported(exchange.endpoint)
    if not isinstance(route, Route):
        raise TypeError(f"route must be one that dispatch returned, not {type(route).__name__}")
    if route._exchange is not exchange:
        raise ValueError("the route is another team's: combine in the team that dispatched")
    _check_rows(exchange, out, "out")
    if len(out) != route._params.capacity:
        raise ValueError(
            f"out has {len(out)} rows, but must have the route's capacity, {route._params.capacity}"
        )
    return _all_to_all(out, route, False, None, waits)


def _check_rows(exchange: Exchange, rows: Any, name: str) -> None:
    endpoint = exchange.endpoint
    if not isinstance(rows, np.ndarray) and not is_torch(rows, "Tensor"):
        raise TypeError(f"{name} must be a torch tensor or numpy array, not {type(rows).__name__}")
    if isinstance(rows, np.ndarray) and rows.dtype.hasobject:
        raise TypeError(f"{name} holds Python objects, which another process cannot read")
    found = "cpu" if isinstance(rows, np.ndarray) else str(rows.device)
    wanted = "cpu" if endpoint.backend == "cpu" else f"cuda:{endpoint.device}"
    if found != wanted:
        raise ValueError(f"{name} is on {found}, but this rank's symmetric memory is on {wanted}")
    if not rows.ndim:
        raise ValueError(f"{name} is a scalar, but must have a row for each token")


def _read_splits(splits: Any, size: int) -> tuple[Any, int]:
    """Their values may be on the device, so the plan checks those."""
    if not is_torch(splits, "Tensor"):
        splits = np.asarray(splits)
    shape = tuple(splits.shape)
    count = math.prod(shape)
    if not count or count % size or shape not in [(count,), (size, count // size)]:
        raise ValueError(
            f"splits has the shape {shape}, but needs a number for each expert of each of the "
            f"{size} members: ({size} * experts,) or ({size}, experts)"
        )
    if "int" not in str(splits.dtype):
        raise TypeError(f"splits must be of integers, not {splits.dtype}")
    whole(count, "the number of experts in the team", 1, _MOST_EXPERTS)
    return splits.reshape(-1), count // size


def _all_to_all(
    source: Any, route: Route, to_experts: bool, splits: Any, waits: Waits | None
) -> Any:
    if not isinstance(source, np.ndarray):
        return _adapters.all_to_all(source, route, to_experts, splits, waits)
    params, shape = route._params, source.shape[1:]
    result = np.empty((params.capacity if to_experts else params.rows, *shape), source.dtype)
    width = math.prod(shape) * source.itemsize
    sides = [
        np.ascontiguousarray(side).reshape(-1).view(np.uint8).reshape(len(side), width)
        for side in (source, result)
    ]
    if is_torch(splits, "Tensor"):
        splits = splits.numpy(force=True)
    route._exchange.all_to_all(
        params, route._plan, sides[0], sides[1], str(source.dtype), to_experts, splits
    )
    if waits is not None:
        waits.append(_work.begin_holds([source], None))
    return result
