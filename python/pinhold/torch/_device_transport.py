"""The steps of dispatch and combine on a stream. None of them waits for the GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pinhold import _native
from pinhold._errors import CaptureError, PinholdError
from pinhold.symm._transport import Params, Plan, Transport
from pinhold.torch._tensors import bytes_of

try:
    from pinhold.torch import _kernels
except ImportError as error:
    raise PinholdError(f"dispatch on a GPU needs Triton ({error}): pip install triton") from error

_TILE_BYTES = 8192
_WIDEST_TILE = 2048
_TALLEST_TILE = 128


class DeviceTransport(Transport):
    """On the cpu backend it runs too, in Triton's interpreter."""

    takes_tensors = True

    def __init__(self, endpoint: _native.Endpoint, rank: int, size: int, timeout: float) -> None:
        self._endpoint, self._rank, self._size, self._timeout = endpoint, rank, size, timeout
        self._on_gpu = endpoint.backend == "cuda"
        self._device = torch.device("cuda", endpoint.device) if self._on_gpu else "cpu"
        # torch takes a number faster than a device.
        self._index = endpoint.device
        self._last_stream: torch.cuda.Stream | None = None
        self._side: torch.cuda.Stream | None = None
        self._area = self._distances = torch.empty(0)

    def attach(self, areas: list[_native.SymmetricBuffer]) -> None:
        # A view of one member's area keeps them all mapped.
        own = areas[self._rank]
        self._distances = self._constant([(area.ptr - own.ptr) // 256 for area in areas])
        self._area = bytes_of(own)

    def new_plan(self, experts: int) -> Plan:
        shapes = [(self._size * experts, 4), (experts, 4), (experts, self._size), (experts + 1,)]
        send, recv, counts, offsets = map(self._empty, shapes)
        stream = self._stream()
        is_captured = self._is_capturing()
        # A replay must not clear the faults of earlier ones, so they start outside the graph.
        faults = self._constant([0] * 6) if is_captured else self._empty((6,))
        return Plan(send, recv, counts, offsets, faults, stream, is_captured)

    @contextmanager
    def on_stream(self, plan: Plan) -> Iterator[object]:
        if (stream := self._stream()) is None:
            yield None
            return
        # All calls share the staging area. Between a graph and eager work, the user keeps order.
        last, self._last_stream = self._last_stream or stream, stream
        if last != stream and _is_capturing(last) == self._is_capturing():
            stream.wait_stream(last)
        if plan.stream != stream:
            plan.send_table.record_stream(stream)
            plan.recv_table.record_stream(stream)
        try:
            with torch.cuda.device(self._index):
                yield stream
            if plan.filled is None and not plan.is_captured:
                plan.filled = stream.record_event()
        finally:
            for tensor in (self._area, self._distances):
                self._endpoint.record_stream(tensor.data_ptr(), stream)

    def side_stream(self) -> torch.cuda.Stream | None:
        if (current := self._stream()) is None:
            return None
        # It has a high priority, so that the work which it overlaps does not hold up the team.
        self._side = self._side or torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        self._side.wait_stream(current)
        return self._side

    def write_header(self, params: Params, splits: Any) -> None:
        count = splits.shape[0]
        _kernels.write_header[(1,)](
            self._area, splits, params.rows, params.capacity, count, _ceil_pow2(count)
        )

    def fill_plan(self, plan: Plan, params: Params) -> None:
        _kernels.fill_plan[(1,)](
            self._area,
            self._distances,
            *plan.arrays(),
            *(int(plan.is_captured), self._rank, params.align, params.largest_capacity),
            *(self._size, params.experts, _ceil_pow2(self._size), _ceil_pow2(params.experts)),
        )

    def push(self, rows: Any, table: Any, start: int) -> None:
        self._copy(rows, table, start, True)

    def pull(self, rows: Any, table: Any, start: int) -> None:
        self._copy(rows, table, start, False)

    def take_fault(self, plan: Plan, check: Callable[[], None]) -> list[int]:
        stream = self._stream()
        if self._is_capturing():
            raise CaptureError("route.check() waits for the GPU: call it after a replay")
        if stream is not None:
            # Polling lets Ctrl-C in. The stream's own waits have deadlines.
            done = plan.filled or stream.record_event()
            while not done.query():
                check()
        check()
        faults: list[int] = plan.faults.tolist()
        if faults[3]:
            plan.faults[3:].zero_()
        return faults[:3] if faults[0] else faults[3:]

    def _copy(self, rows: torch.Tensor, table: torch.Tensor, start: int, is_push: bool) -> None:
        (count, width), runs = rows.shape, table.shape[0]
        if count and width:
            columns = min(_ceil_pow2(width), _WIDEST_TILE)
            height = min(_TILE_BYTES // columns, _TALLEST_TILE)
            tiles = -(-count // height) * -(-width // columns)
            _kernels.copy_rows[(tiles,)](
                *(rows, self._area, self._distances, table, count, runs, start),
                *((runs - 1).bit_length(), width, height, columns, is_push),
            )

    def _stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._index) if self._on_gpu else None

    def _is_capturing(self) -> bool:
        if not self._on_gpu:
            return False
        with torch.cuda.device(self._index):
            return torch.cuda.is_current_stream_capturing()

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int64, device=self._device)

    def _constant(self, words: list[int]) -> torch.Tensor:
        return bytes_of(self._endpoint.constant(words, self._timeout)).view(torch.int64)


def _ceil_pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
