"""Routes: where one dispatch's rows went."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pinhold._errors import TeamError

if TYPE_CHECKING:
    from pinhold.symm._exchange import Exchange

BAD_SPLITS = -1
"""A fault's number of needed rows, where the splits were the trouble."""


@dataclass
class Plan:
    """What a mover works out from every member's splits. The arrays are of int64, and its own kind.

    A table has a row `[end, stop, shift, member]` for each run of local rows. The run starts at the
    previous one's `end`. Its rows below `stop` are real, and row `i` belongs at `i + shift` in the
    staging area of `member`. After a fault no row is real.
    """

    sent: Any
    """The table of the sender's rows, with a run for each expert of the team."""
    held: Any
    """The table of the experts' rows, with a run for each expert of this member."""
    counts: Any
    offsets: Any
    faults: Any
    """Two of `[member + 1, needed rows, capacity]`: the latest run's, and one not yet reported."""
    stream: Any = None
    """The one that the arrays were allocated on."""
    is_captured: bool = False
    filled: Any = None
    """An event at the end of an eager dispatch."""


@dataclass
class Terms:
    """What a dispatch was called with."""

    rows: int
    capacity: int
    experts: int
    align: int
    # The members agree on these.
    serial: int = 0
    largest_capacity: int = 0


class Route:
    """From `Team.dispatch`. Its arrays are where the rows are, and a graph's replay renews them."""

    def __init__(
        self, exchange: "Exchange", terms: Terms, plan: Plan, present: Callable[[Any], Any]
    ) -> None:
        self._exchange, self._terms, self._plan, self._present = exchange, terms, plan, present

    @property
    def counts(self) -> Any:
        """`counts[e, r]` rows came from member `r` for this member's expert `e`."""
        return self._present(self._plan.counts)

    @property
    def offsets(self) -> Any:
        """Expert `e` has the rows from `offsets[e]` to `offsets[e + 1]`, with its padding."""
        return self._present(self._plan.offsets)

    def check(self) -> None:
        """Waits for the dispatch, and raises on every member if it could not be carried out.

        For a captured one, call this on the stream of the replay. It reports the latest replay,
        and any that failed since the last check.
        """
        exchange = self._exchange
        member, needed, capacity = exchange.mover.take_fault(self._plan, exchange.native.check)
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
                f"splits cannot be negative, and must add up to the {self._terms.rows} rows of x"
            )
        raise TeamError(
            f"dispatch sent nothing, because the splits of rank {rank} are negative or do not add "
            "up to its rows"
        )
