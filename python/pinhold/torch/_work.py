"""Holds for torch's streams and collectives.

A tensor from torch's own allocator has no such hold. It is kept, and then recorded on the stream
that waits, which comes to the same.
"""

import _thread
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from pinhold import _native
from pinhold._views import locate
from pinhold._work import not_ours


class _Held:
    def __init__(self) -> None:
        self.native = _native.Collective()
        self.kept: list[Any] = []

    def end(self, stream: torch.Stream | None) -> None:
        self.native.wait(stream)
        for tensor in self.kept:
            if stream is not None and getattr(tensor, "is_cuda", False):
                tensor.record_stream(stream)
        self.kept.clear()


class TorchHolds:
    def __init__(self, buffers: Iterable[object], until: Any) -> None:
        self._needs_no_care = True
        buffers, self._held, self._process = list(buffers), _Held(), os.getpid()
        places = [_place(buffer) for buffer in buffers]
        self._side: Any = until if isinstance(until, torch.Stream) else None
        self._work: Any = None if self._side else until
        self._device = until.device if self._side else _device_of(buffers)
        self._is_captured = self._device is not None and _is_capturing()
        if self._side or self._is_captured:
            self._held.native.run_on("auto", self._side or self._current())
        self._needs_no_care = False
        for buffer, address in zip(buffers, places, strict=True):
            if not address or self._held.native.hold(address):
                continue
            if self._side and not getattr(buffer, "is_cuda", False):
                raise not_ours(buffer)
            self._held.kept.append(buffer.detach() if isinstance(buffer, torch.Tensor) else buffer)

    def wait(self, stream: Any) -> None:
        if stream is not None and not isinstance(stream, torch.Stream):
            raise TypeError(f"torch's work needs a torch stream, not {type(stream).__name__}")
        stream = stream or self._current()
        if self._work is not None:
            with _on(stream):
                self._work.wait()
        self._held.end(stream)
        self._needs_no_care = True

    def _current(self) -> Any:
        return self._device and torch.cuda.current_stream(self._device)

    def __del__(self) -> None:
        if self._needs_no_care or sys is None or sys.is_finalizing():
            return
        if self._process != os.getpid():
            return
        if self._side:
            self._held.end(self._side)
        elif self._is_captured:
            # No other stream may wait for a captured collective.
            if _is_capturing():
                self._work.wait()
            self._held.end(self._current())
        else:
            _end_when_done(self._work, self._held, self._device)


def _device_of(buffers: list[object]) -> torch.device | None:
    for buffer in buffers:
        if isinstance(buffer, torch.Tensor) and buffer.is_cuda:
            return buffer.device
    is_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.device("cuda", torch.cuda.current_device()) if is_started else None


def _place(buffer: Any) -> int:
    """The address by which its block is found, or 0 if it has none."""
    if isinstance(buffer, torch.Tensor):
        storage = buffer.untyped_storage()
        return storage.data_ptr() if storage.nbytes() else 0
    address, nbytes, _ = locate(buffer)
    return address if nbytes else 0


def _on(stream: Any) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _end_when_done(work: Any, held: _Held, device: torch.device | None) -> None:
    """Makes neither the caller nor its stream wait. If the work fails, the holds stay."""

    # torch calls this on a stream of its own, which it has ordered behind the work.
    def when_done(future: Any) -> None:
        with suppress(RuntimeError):
            future.value()
            held.end(None if device is None else torch.cuda.current_stream(device))

    def wait_aside() -> None:
        stream: Any = device and torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        with suppress(RuntimeError), _on(stream):
            work.wait()
            held.end(stream)

    try:
        work.get_future().add_done_callback(when_done)
    except (RuntimeError, AttributeError):
        # Sends and receives have no future. `threading` takes locks, which a destructor may not.
        _thread.start_new_thread(wait_aside, ())
