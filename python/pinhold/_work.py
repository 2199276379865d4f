"""Holding buffers for asynchronous work until it is waited for."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from pinhold import _adapters, _native
from pinhold._errors import StaleHandleError
from pinhold._views import block_address, is_torch
from pinhold.testing import SimulatedStream

Result = TypeVar("Result")


class Holds:
    """One collective's holds, where it is not torch's. With no stream it is done already."""

    def __init__(self, buffers: Iterable[object], stream: object) -> None:
        self._native, self._is_done = _native.Collective(), stream is None
        if isinstance(stream, SimulatedStream):
            self._native.run_on(stream._native.gpu(), stream)
        elif stream is not None:
            self._native.run_on("auto", stream)
        for buffer in buffers:
            address = block_address(buffer)
            if address and not self._native.hold(address) and stream is not None:
                raise not_ours(buffer)

    def wait(self, stream: object) -> None:
        self._native.wait(stream)

    def __del__(self) -> None:
        if self._is_done:
            # In a forked child there is nothing to end.
            with suppress(StaleHandleError):
                self._native.wait(None)


def not_ours(buffer: object) -> ValueError:
    return ValueError(
        f"the {type(buffer).__name__} at {block_address(buffer):#x} is not in a live allocation "
        "of pinhold's, so it cannot be held for this stream. Pass a view of one, not a copy"
    )


class Work(Generic[Result]):
    """Asynchronous work whose buffers are held. Dropping it without a wait is safe."""

    def __init__(self, end: Callable[[object], None], finish: Callable[[], Result]) -> None:
        self._end, self._finish = end, finish

    def wait(self, stream: object = None) -> Result:
        """Orders `stream` behind the work, ends the holds, and returns the result, if any.

        With no `stream`, torch's work is waited for by its current stream, and other work by
        the host.
        """
        self._end(stream)
        return self._finish()


def hold(*buffers: object, until: object) -> Work[None]:
    """Keeps the memory of `buffers` from reuse until `wait()`, whatever their owners do.

    `until` is a torch.distributed `Work`, or a stream, and then means the work queued on it so far.
    """
    if until is None:
        raise TypeError("until must be a stream or a torch Work. A collective needs async_op=True")
    return Work(begin_holds(buffers, until), lambda: None)


def begin_holds(buffers: Iterable[object], until: object) -> Callable[[object], None]:
    """Takes the holds, and returns what waits and ends them."""
    is_torchs = is_torch(until, "Stream") or is_torch(until, "distributed.Work")
    holds = _adapters.TorchHolds(buffers, until) if is_torchs else Holds(buffers, until)
    return holds.wait
