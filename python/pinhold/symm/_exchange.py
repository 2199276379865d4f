"""The protocol of dispatch and combine. A transport does its steps, on the host or on a stream.

Rows pass through a staging area that each member has. To dispatch, members push rows into the
experts' areas; to combine, they pull them out again. Each has two barriers, so a call finds every
area unused. The hosts first agree on the call, so no step can run past the end of an area.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from pinhold import _adapters, _native
from pinhold._errors import NotInitializedError, OutOfMemoryError, TeamError
from pinhold.symm._host_transport import HostTransport
from pinhold.symm._transport import Params, Plan, Transport

_CALLS = ("dispatch", "combine", "the backward of combine")
_DISPATCH, _COMBINE, _BACKWARD_OF_COMBINE = range(len(_CALLS))
_ALIGNMENT = 256


def make_transport(endpoint: _native.Endpoint, rank: int, size: int, timeout: float) -> Transport:
    if endpoint.backend == "cpu":
        return HostTransport(rank, size)
    return cast(Transport, _adapters.DeviceTransport(endpoint, rank, size, timeout))


class Exchange:
    """A team's staging area, which one call uses at a time."""

    def __init__(
        self,
        native: _native.Team,
        endpoint: _native.Endpoint,
        ranks: tuple[int, ...],
        rank: int,
        timeout: float,
    ) -> None:
        self.native, self.ranks, self.rank, self.timeout = native, ranks, rank, timeout
        self._open_endpoint: _native.Endpoint | None = endpoint
        self._transport: Transport | None = None
        self._lock = threading.Lock()
        self._serial = 0
        self._area: _native.SymmetricBuffer | None = None

    @property
    def endpoint(self) -> _native.Endpoint:
        if (endpoint := self._open_endpoint) is None:
            raise NotInitializedError("this team, or its world, has been closed: form another")
        return endpoint

    @property
    def transport(self) -> Transport:
        if (transport := self._transport) is None:
            transport = make_transport(self.endpoint, self.rank, len(self.ranks), self.timeout)
            self._transport = transport
        return transport

    def close(self) -> None:
        self._open_endpoint = self._transport = self._area = None

    def all_to_all(
        self,
        params: Params,
        plan: Plan,
        source: Any,
        result: Any,
        dtype: str,
        to_experts: bool,
        splits: Any,
    ) -> None:
        """Moves rows to the experts, or back. With `splits` it fills in the plan on the way."""
        transport, call = self.transport, _COMBINE
        if to_experts:
            call = _BACKWARD_OF_COMBINE if splits is None else _DISPATCH
        start = -(-8 * (2 + len(self.ranks) * params.experts) // _ALIGNMENT) * _ALIGNMENT
        with self._locked(), transport.on_stream(plan) as stream:
            # Until the members have agreed, these leave them in step.
            harmless: tuple[type[Exception], ...] = (TeamError, OutOfMemoryError)
            try:
                areas = self._agree(call, params, source.shape[1], dtype, start)
                harmless = ()
                if areas:
                    transport.attach(areas)
                if splits is not None:
                    transport.write_header(params, splits)
                if not to_experts:
                    transport.push(source, plan.recv_table, start)
                self.native.signal(("barrier", 0), None, stream, self.timeout)
                if splits is not None:
                    transport.fill_plan(plan, params)
                if to_experts:
                    transport.push(source, plan.send_table, start)
                else:
                    transport.pull(result, plan.send_table, start)
                self.native.signal(("barrier", 0), None, stream, self.timeout)
                if to_experts:
                    transport.pull(result, plan.recv_table, start)
            except BaseException as error:
                # The others may have gone on, and later calls would pair wrongly.
                if not isinstance(error, harmless):
                    self.native.abort()
                raise

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.native.check()
        if not self._lock.acquire(timeout=self.timeout):
            raise TeamError("timed out, waiting for another thread's dispatch or combine")
        try:
            yield
        finally:
            self._lock.release()

    def _agree(
        self, call: int, params: Params, width: int, dtype: str, start: int
    ) -> list[_native.SymmetricBuffer]:
        """Returns every member's area if they are new.

        It raises on every member or on none, so all have the same serial and size of area.
        """
        alike = {
            "call": call,
            "route": params.serial,
            "number of bytes in a row": width,
            "dtype": zlib.crc32(dtype.encode()),
            "number of experts": params.experts,
            "alignment": params.align,
        }
        by_rank = self.native.gather(_CALLS[call], [*alike.values(), params.capacity], self.timeout)
        *columns, capacities = zip(*by_rank, strict=True)
        for name, values in zip(alike, columns, strict=True):
            if len(set(values)) > 1:
                raise TeamError(self._disagreement(call, name, values))
        self._serial += 1
        params.serial, params.largest_capacity = params.serial or self._serial, max(capacities)
        needed = start + params.largest_capacity * width
        return [] if needed <= len(self._area or ()) else self._grow(_CALLS[call], needed)

    def _disagreement(self, call: int, name: str, values: tuple[int, ...]) -> str:
        pairs = list(zip(self.ranks, values, strict=True))
        if name == "call":
            found = ", ".join(f"rank {rank} is in {_CALLS[value % 3]}" for rank, value in pairs)
        elif name in ("route", "dtype"):
            others = [rank for rank, value in pairs if value != values[self.rank]]
            found = f"ranks {others} have another than rank {self.ranks[self.rank]}"
        else:
            found = ", ".join(f"rank {rank} has {value}" for rank, value in pairs)
        return f"{_CALLS[call]} needs the same {name} on every member, but {found}"

    def _grow(self, call: str, needed: int) -> list[_native.SymmetricBuffer]:
        # Steps of an eighth keep a slowly rising capacity from mapping memory every time.
        step = 1 << max(needed.bit_length() - 4, 0)
        size, area = min(-(-needed // step) * step, 2**63), None
        try:
            area = self.endpoint.allocate_internal(size)
        finally:
            # A member that is short still comes, so that none waits for it.
            by_rank = self.native.gather(call, [area is not None], self.timeout)
        if short := [rank for rank, row in zip(self.ranks, by_rank, strict=True) if not row[0]]:
            raise TeamError(f"{call} needs {size} bytes for staging, which ranks {short} lack")
        handle, _ = self.native.rendezvous(area.ptr, self.timeout)
        areas = [self.native.view(handle, member) for member in range(len(self.ranks))]
        self._area = area
        return areas
