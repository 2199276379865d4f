"""A dispatch's arguments, and the plan of where its rows go."""

from dataclasses import dataclass
from typing import Any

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
