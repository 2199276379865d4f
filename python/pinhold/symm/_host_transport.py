"""The steps of dispatch and combine on the cpu backend."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pinhold import _native
from pinhold.symm._transport import BAD_SPLITS, Params, Plan, Transport


class HostTransport(Transport):
    takes_tensors = False

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._areas: list[Any] = []

    def attach(self, areas: list[_native.SymmetricBuffer]) -> None:
        self._areas = [np.asarray(memoryview(area)) for area in areas]

    def new_plan(self, experts: int) -> Plan:
        shapes = [(self._size * experts, 4), (experts, 4), (experts, self._size), experts + 1, 6]
        send, recv, counts, offsets, faults = (np.zeros(shape, np.int64) for shape in shapes)
        return Plan(send, recv, counts, offsets, faults)

    def write_header(self, params: Params, splits: Any) -> None:
        header = self._header(self._rank, params)
        header[:2], header[2:] = (params.rows, params.capacity), splits

    def fill_plan(self, plan: Plan, params: Params) -> None:
        headers = np.stack([self._header(member, params) for member in range(self._size)])
        rows, capacities, flat = headers[:, 0], headers[:, 1], headers[:, 2:]
        is_bad = (flat.min(1) < 0) | (flat.max(1) > rows) | (flat.sum(1) != rows)
        if is_bad.any():
            plan.faults[:3] = is_bad.argmax() + 1, BAD_SPLITS, 0
            return
        # By sender, receiver and expert.
        splits = flat.reshape(self._size, self._size, params.experts)
        totals = splits.sum(0)
        padded = -(-totals // params.align) * params.align
        ends = padded.cumsum(1)
        if (is_over := ends[:, -1] > capacities).any():
            member = is_over.argmax()
            plan.faults[:3] = member + 1, ends[member, -1], capacities[member]
            return
        me, starts = self._rank, ends - padded
        sent_ends = flat[me].cumsum()
        shifts = (starts + splits[:me].sum(0)).ravel() - (sent_ends - flat[me])
        members = np.arange(self._size).repeat(params.experts)
        plan.send_table[:] = np.stack([sent_ends, sent_ends, shifts, members], 1)
        recv = plan.recv_table
        recv[:, 0], recv[:, 1], recv[:, 3] = ends[me], starts[me] + totals[me], me
        plan.counts[:], plan.offsets[1:] = splits[:, me].T, ends[me]

    def push(self, rows: Any, table: Any, start: int) -> None:
        for local, staged in self._runs(rows, table, start):
            staged[:] = local

    def pull(self, rows: Any, table: Any, start: int) -> None:
        rows[:] = 0
        for local, staged in self._runs(rows, table, start):
            local[:] = staged

    def take_fault(self, plan: Plan, check: Callable[[], None]) -> list[int]:
        check()
        return list(map(int, plan.faults[:3]))

    def _header(self, member: int, params: Params) -> Any:
        return self._areas[member][: 8 * (2 + self._size * params.experts)].view(np.int64)

    def _runs(self, rows: Any, table: Any, start: int) -> Iterator[tuple[Any, Any]]:
        first = 0
        for end, stop, shift, member in table.tolist():
            if first < stop:
                local, at = rows[first:stop].ravel(), start + (first + shift) * rows.shape[1]
                yield local, self._areas[member][at : at + local.size]
            first = end
