"""Teams, and the handles that their rendezvous give."""

from datetime import timedelta
from numbers import Real
from typing import Any, Self, SupportsIndex, TypeAlias
from weakref import WeakValueDictionary

from pinhold import _native, _settings
from pinhold._sizes import whole
from pinhold._work import Work
from pinhold.symm import _dispatch
from pinhold.symm._arrays import Layout, lay_out
from pinhold.symm._dispatch import Route
from pinhold.symm._exchange import Exchange
from pinhold.symm._torch_use import patch_torch_if_imported

Timeout: TypeAlias = float | timedelta | None

_LAST_CHANNEL = 2**16 - 1


class Handle:
    """Names one rendezvous. It keeps no memory alive, and goes stale with its buffer."""

    def __init__(self, team: "Team", number: int, offset: int, layout: Layout | None) -> None:
        self._team, self._number, self._offset, self._layout = team, number, offset, layout

    def peer(self, rank: SupportsIndex) -> Any:
        """The buffer of the member with this rank in the team, as the same kind of view that the
        rendezvous was given. It stays valid for as long as it lives, whatever its owner does."""
        buffer = self._team._native.view(self._number, self._team._member(rank))
        return buffer if self._layout is None else self._layout.over(buffer, self._offset)

    def __repr__(self) -> str:
        return f"<pinhold.symm.Handle in the team of ranks {list(self._team.ranks)}>"


class Team:
    """Some ranks of one node, from `World.team`. It never waits for a rank outside it.

    Every member makes the same collective calls in the same order. Each `timeout` defaults to the
    team's, and a wait that outlasts it raises TeamError.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._native, self._timeout = exchange, exchange.native, exchange.timeout
        self._handles: WeakValueDictionary[object, Handle] = WeakValueDictionary()

    @property
    def rank(self) -> int:
        """This member's rank in the team."""
        return self._exchange.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._exchange.ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """Each member's rank in the world, in rising order. Errors name ranks by these."""
        return self._exchange.ranks

    @property
    def gpus(self) -> tuple[str, ...]:
        """The UUID of each member's GPU, as nvidia-smi writes it."""
        return tuple(self._native.gpus())

    def rendezvous(self, buffer: object, *, timeout: Timeout = None) -> Handle:
        """Pairs a buffer, array or tensor from the world with one of each other member.

        The allocations must have one size. The first call for an allocation is collective, and
        later ones are local.
        """
        patch_torch_if_imported(self._endpoint)
        address, layout = lay_out(buffer)
        number, start = self._native.rendezvous(address, seconds(timeout, self._timeout))
        key = (number, address - start, layout)
        return self._handles.get(key) or self._handles.setdefault(key, Handle(self, *key))

    def barrier(
        self, stream: object = None, *, channel: SupportsIndex = 0, timeout: Timeout = None
    ) -> None:
        """Waits for every member's barrier of the same form on this channel.

        With a `stream`, that stream waits after its earlier work, and the call can be captured.
        With none, the host waits, and GPU work is not waited for.
        """
        limit = seconds(timeout, self._timeout)
        self._native.signal(("barrier", 0), _channel(channel), stream, limit)

    def put_signal(
        self,
        rank: SupportsIndex,
        stream: object = None,
        *,
        channel: SupportsIndex = 0,
        timeout: Timeout = None,
    ) -> None:
        """Signals a member, once it has taken the previous signal. `stream` is as in `barrier`."""
        limit = seconds(timeout, self._timeout)
        self._native.signal(("put", self._member(rank)), _channel(channel), stream, limit)

    def wait_signal(
        self,
        rank: SupportsIndex,
        stream: object = None,
        *,
        channel: SupportsIndex = 0,
        timeout: Timeout = None,
    ) -> None:
        """Waits for a member's signal, of either form, and takes it."""
        limit = seconds(timeout, self._timeout)
        self._native.signal(("take", self._member(rank)), _channel(channel), stream, limit)

    def dispatch(
        self,
        x: Any,
        splits: Any,
        *,
        capacity: SupportsIndex,
        align: SupportsIndex = 1,
        check: bool = True,
    ) -> tuple[Any, Route]:
        """Sends the rows of `x` to their experts, and returns `capacity` rows and their route.

        With E experts on each member, `splits[r * E + e]` rows go to expert `e` of member `r`, and
        `x` has them in that order. The result has them by expert and then by sender. Each
        expert's rows start at a multiple of `align`, and all other rows are zero.

        Outside a capture this calls `route.check()`, which waits for the GPU, unless `check` is
        false.
        """
        return _checked(*_dispatch.dispatch(self._exchange, x, splits, capacity, align), check)

    def combine(self, out: Any, route: Route) -> Any:
        """Sends rows back along a route, to where `dispatch` took them from."""
        return _dispatch.combine(self._exchange, out, route)

    def dispatch_async(
        self,
        x: Any,
        splits: Any,
        *,
        capacity: SupportsIndex,
        align: SupportsIndex = 1,
        check: bool = True,
    ) -> Work[tuple[Any, Route]]:
        """`dispatch` on a stream of the team's own. `wait()` checks and returns its result.

        The memory of `x` is held until then, so it may be dropped at once, but not written.
        """
        waits: _dispatch.Waits = []
        out, route = _dispatch.dispatch(self._exchange, x, splits, capacity, align, waits)
        return Work(waits[0], lambda: _checked(out, route, check))

    def combine_async(self, out: Any, route: Route) -> Work[Any]:
        """`combine`, in the manner of `dispatch_async`."""
        waits: _dispatch.Waits = []
        result = _dispatch.combine(self._exchange, out, route, waits)
        return Work(waits[0], lambda: result)

    def check(self) -> None:
        """Raises TeamError if a stream of any member has been released from a wait. It is local."""
        self._native.check()

    def close(self) -> None:
        """Leaves the team, once queued work and graphs are done with it. It waits for nobody."""
        self._native.close()
        self._exchange.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pinhold.symm.{type(self).__name__}: member {self.rank} of {list(self.ranks)}>"

    def __reduce__(self) -> Any:
        raise TypeError("a team cannot be pickled: each process forms its own")

    def __deepcopy__(self, _: object) -> Self:
        """A module that keeps its team can still be copied."""
        return self

    @property
    def _endpoint(self) -> _native.Endpoint:
        return self._exchange.endpoint

    def _member(self, rank: SupportsIndex) -> int:
        return whole(rank, "the rank in the team", 0, len(self._exchange.ranks) - 1)


def seconds(timeout: Timeout, default: float) -> float:
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, Real | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    return _settings.check_timeout(float(timeout), "timeout")


def _checked(out: Any, route: Route, check: bool) -> tuple[Any, Route]:
    if check and not route._plan.is_captured:
        route.check()
    return out, route


def _channel(channel: SupportsIndex) -> int:
    return whole(channel, "channel", 0, _LAST_CHANNEL)
