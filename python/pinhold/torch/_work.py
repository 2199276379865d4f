"""Holds for torch's streams and collectives.

A tensor from torch's own allocator has no such hold. It is kept, and then recorded on the stream
that waits, which comes to the same unless its storage is resized.
"""

import _thread
import os
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from pinhold import _native
from pinhold._errors import PinholdError
from pinhold._views import block_address
from pinhold._work import not_ours

_LONGEST_PAUSE = 0.05


class _WorkHolds:
    """Some holds, and torch's work that they are for, if any."""

    def __init__(self, work: Any, device: torch.device | None) -> None:
        self.native, self.work, self.device = _native.Collective(), work, device
        self.kept: list[tuple[Any, int]] = []

    def current_stream(self) -> Any:
        return self.device and torch.cuda.current_stream(self.device)

    def future(self) -> Any:
        """gloo's sends and receives have none, and can be waited for only once."""
        with suppress(RuntimeError, AttributeError):
            return self.work.get_future()

    def wait(self, stream: Any) -> None:
        if self.work is not None and (self.future() or not self.work.is_completed()):
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                self.work.wait()
        self.end(stream)

    def end(self, stream: Any) -> None:
        self.native.wait(stream)
        for tensor, _ in self.kept:
            if stream is not None and getattr(tensor, "is_cuda", False):
                tensor.record_stream(stream)
        self.kept = []

    def try_to_end(self) -> bool:
        """For work that was dropped. If it has failed, the holds stay."""
        with suppress(RuntimeError):
            if future := self.future():
                if not future.done():
                    return False
                future.value()
                # torch calls this at once, on a stream that it has ordered behind the work.
                future.add_done_callback(lambda _: self.end(self.current_stream()))
            elif self.work.is_completed():
                self.end(None)
            elif sys.getrefcount(self.work) > 2:
                # Whoever else has it may still wait.
                return False
            else:
                _thread.start_new_thread(self._wait_on_side_stream, ())
        return True

    def poll(self) -> None:
        pause = _LONGEST_PAUSE / 64
        while not self.try_to_end():
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _wait_on_side_stream(self) -> None:
        with suppress(RuntimeError):
            self.wait(self.device and torch.cuda.Stream(self.device))  # type: ignore[no-untyped-call]


class TorchHolds:
    def __init__(self, buffers: Iterable[object], until: Any) -> None:
        self._has_ended = True
        buffers, self._process = list(buffers), os.getpid()
        addresses = [block_address(buffer) for buffer in buffers]
        self._side: Any = until if isinstance(until, torch.Stream) else None
        work, device = (None, until.device) if self._side else (until, _device_of(buffers))
        self._held = held = _WorkHolds(work, device)
        self._is_captured = device is not None and torch.cuda.is_current_stream_capturing()
        if self._side or self._is_captured:
            held.native.run_on("auto", self._side or held.current_stream())
        self._has_ended = False
        for buffer, address in zip(buffers, addresses, strict=True):
            if not address or held.native.hold(address):
                continue
            if self._side and not getattr(buffer, "is_cuda", False):
                raise not_ours(buffer)
            alias = buffer.detach() if isinstance(buffer, torch.Tensor) else buffer
            held.kept.append((alias, address))

    def wait(self, stream: Any) -> None:
        if stream is not None and not isinstance(stream, torch.Stream):
            raise TypeError(f"torch's work needs a torch stream, not {type(stream).__name__}")
        was_resized = any(block_address(kept) != address for kept, address in self._held.kept)
        self._held.wait(stream or self._held.current_stream())
        self._has_ended = True
        if was_resized:
            raise PinholdError(
                "a tensor's storage was resized while the work was using it, so the work may have "
                "read or overwritten other data. Only pinhold's own memory is held through that: "
                "use pinhold.torch.install(device=True), or resize it after the wait"
            )

    def __del__(self) -> None:
        if self._has_ended or sys is None or sys.is_finalizing() or self._process != os.getpid():
            return
        if self._is_captured and torch.cuda.is_current_stream_capturing():
            # A capture cannot end until the work has joined it again.
            self._held.wait(self._held.current_stream())
        elif self._side or self._is_captured:
            self._held.end(self._side or self._held.current_stream())
        elif not self._held.try_to_end():
            # A callback on gloo's thread could abort the exit, and `threading` takes locks.
            _thread.start_new_thread(self._held.poll, ())


def _device_of(buffers: list[object]) -> torch.device | None:
    for buffer in buffers:
        if isinstance(buffer, torch.Tensor) and buffer.is_cuda:
            return buffer.device
    is_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.device("cuda", torch.cuda.current_device()) if is_started else None
