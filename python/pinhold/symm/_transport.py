"""What a transport does for dispatch and combine, and its plan of where their rows go."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from pinhold import _native

BAD_SPLITS = -1
"""A fault's number of needed rows, where the splits were the trouble."""


@dataclass
class Plan:
    """What a transport works out from every member's splits, in int64 arrays of its own kind.

    A table has a row `[end, stop, shift, member]` for each run of local rows. The run starts at the
    previous one's `end`. Its rows below `stop` are real, and row `i` belongs at `i + shift` in the
    staging area of `member`. After a fault no row is real.
    """

    send_table: Any
    """The sender's rows, with a run for each expert of the team."""
    recv_table: Any
    """The experts' rows, with a run for each expert of this member."""
    counts: Any
    offsets: Any
    faults: Any
    """Two of `[member + 1, needed rows, capacity]`: the latest run's, and one not yet reported."""
    stream: Any = None
    """The one that the arrays were allocated on."""
    is_captured: bool = False
    filled: Any = None
    """An event at the end of an eager dispatch."""

    def arrays(self) -> tuple[Any, ...]:
        return self.send_table, self.recv_table, self.counts, self.offsets, self.faults


@dataclass
class Params:
    """What a dispatch was called with."""

    rows: int
    capacity: int
    experts: int
    align: int
    # The members agree on these.
    serial: int = 0
    largest_capacity: int = 0


class Transport(Protocol):
    """Rows are two-dimensional, contiguous and of bytes. An area starts with a header of int64:
    the member's number of rows, its capacity, and its splits."""

    takes_tensors: bool

    def attach(self, areas: list[_native.SymmetricBuffer]) -> None: ...
    def new_plan(self, experts: int) -> Plan: ...
    def on_stream(self, plan: Plan) -> AbstractContextManager[object]:
        """Goes around a call's steps, and gives their stream, or None for the host."""
        return nullcontext()

    def side_stream(self) -> Any:
        """The stream for an asynchronous call, behind the current one. None for the host."""
        return None

    def write_header(self, params: Params, splits: Any) -> None: ...
    def fill_plan(self, plan: Plan, params: Params) -> None: ...
    def push(self, rows: Any, table: Any, start: int) -> None: ...
    def pull(self, rows: Any, table: Any, start: int) -> None:
        """Also zeroes the rows that are not real."""

    def take_fault(self, plan: Plan, check: Callable[[], None]) -> list[int]: ...
