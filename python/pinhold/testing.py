"""A simulated GPU, to test staging code on a machine that has none.

Queued copies run only when something waits for them, so a buffer that is refilled or reused too
early always shows in the data.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pinhold import _native
from pinhold._capture import ending_capture
from pinhold._errors import CaptureError
from pinhold._sizes import Size, parse_size
from pinhold._views import locate

__all__ = ["SimulatedBuffer", "SimulatedGpu", "SimulatedGraph", "SimulatedStream"]


class SimulatedBuffer:
    """Device memory, from `SimulatedGpu.buffer`."""

    def __init__(self, native: _native.GpuBuffer) -> None:
        self._native = native

    def read(self) -> bytes:
        """The contents now, without the copies that are still queued."""
        return self._native.read()


class SimulatedGraph:
    """Captured copies, from `SimulatedStream.capture`."""

    def __init__(self, native: _native.GpuGraph) -> None:
        self._native: _native.GpuGraph | None = native

    def replay(self) -> None:
        """Runs the copies to the end, after the work queued on their stream."""
        self._alive().replay()

    def destroy(self) -> None:
        """Ends the graph's holds, as dropping it does."""
        self._native = None

    def _alive(self) -> _native.GpuGraph:
        if self._native is None:
            raise CaptureError("the graph has been destroyed: capture another")
        return self._native


class SimulatedStream:
    """A queue of copies, from `SimulatedGpu.stream`. It can be given to `record_stream`."""

    def __init__(self, native: _native.GpuStream) -> None:
        self._native = native

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._native.handle()

    def copy(self, destination: object, source: object) -> None:
        """Queues a copy between a device buffer and pinned memory, and records the stream on it.

        The pinned side is a Buffer or a contiguous view, and sets the length.
        """
        to_device = isinstance(destination, SimulatedBuffer)
        device, view = (destination, source) if to_device else (source, destination)
        if not isinstance(device, SimulatedBuffer) or isinstance(view, SimulatedBuffer):
            raise TypeError("exactly one side of a copy must be from SimulatedGpu.buffer()")
        address, nbytes, contiguous = locate(view)
        if not contiguous:
            raise ValueError("the host side of a copy must be contiguous")
        if nbytes:
            self._native.copy(device._native, address, nbytes, to_device)
            self._native.record(address)

    def synchronize(self) -> None:
        """Runs every queued copy."""
        self._native.synchronize()

    @contextmanager
    def capture(self) -> Iterator[SimulatedGraph]:
        """Puts the copies made inside into a graph. If the body raises, the graph is destroyed."""
        graph = SimulatedGraph(self._native.begin_capture())
        with ExitStack() as on_failure:
            on_failure.callback(graph.destroy)
            yield graph
            with ending_capture(self):
                graph._alive().end_capture()
                on_failure.pop_all()


class SimulatedGpu:
    """A backend for `HostAllocator`."""

    def __init__(self) -> None:
        self._native = _native.Gpu()

    def stream(self) -> SimulatedStream:
        """A new stream."""
        return SimulatedStream(self._native.stream())

    def buffer(self, nbytes: Size) -> SimulatedBuffer:
        """Zeroed device memory."""
        return SimulatedBuffer(_native.GpuBuffer(parse_size(nbytes, "nbytes")))
