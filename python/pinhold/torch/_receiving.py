"""Opening a CUDA storage that another pinhold process has sent.

torch gives its allocator only the handle. The rest of the message says which device is meant,
which of torch's counters keeps the block, and when the sender's stream has written it.
"""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pinhold import _native

# torch ignores a counter whose file is gone.
_NO_COUNTER = b"/pinhold-released", 0
# A sender's stream may be waiting for something that the receiver will do next.
_LONGEST_WAIT = 2.0
_LONGEST_SLEEP = 0.001


class Receiver:
    def __init__(self, device_bridge: ctypes.CDLL, torchs_open: Callable[..., Any]) -> None:
        text, size, number = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64
        device_bridge.pinhold_choose_device.argtypes = [text, size, ctypes.POINTER(number)]
        device_bridge.pinhold_open_ahead.argtypes = [text, size, number, size, text, number]
        device_bridge.pinhold_choose_device.restype = text
        device_bridge.pinhold_open_ahead.restype = text
        device_bridge.pinhold_has_lost_sender.restype = ctypes.c_bool
        device_bridge.pinhold_close_ahead.restype = None
        device_bridge.pinhold_release_counter.argtypes = [text, number]
        device_bridge.pinhold_release_counter.restype = ctypes.c_bool
        self._bridge, self._torchs_open = device_bridge, torchs_open
        # The counters of the messages that have failed to open. A program may try one again.
        self._released: set[tuple[bytes, int]] = set()
        # Those of them that are still to be released, which takes a descriptor.
        self._unreleased: set[tuple[bytes, int]] = set()
        # Whether the last wait for a sender's stream ran out.
        self._is_sender_behind = False

    def open(self, *message: Any) -> Any:
        """Takes the 8 items of `_share_cuda_`, and leaves all other messages to torch."""
        match message:
            case int(), bytes(handle), int(), int(), bytes(), int(), bytes(), bool():
                if handle.startswith(_native.HANDLE_PREFIX):
                    return self._open_own(message)
        return self._torchs_open(*message)

    def _open_own(self, message: tuple[Any, ...]) -> Any:
        named, handle, size, offset, file, index, event, must_wait = message
        if min(size, offset) < 0 or size + offset >= 2**63:
            raise ValueError(f"a CUDA tensor's message has {size} bytes at the offset {offset}")
        bridge, device = self._bridge, ctypes.c_int64(named)
        _check(bridge.pinhold_choose_device(handle, len(handle), device))
        counter = _NO_COUNTER if (file, index) in self._released else (file, index)
        try:
            _check(bridge.pinhold_open_ahead(handle, len(handle), device, offset + size, *counter))
            must_wait = must_wait and not self._wait_for_sender(device.value, event)
        except BaseException:
            bridge.pinhold_close_ahead()
            self._released.add(counter)
            self._unreleased.add(counter)
            raise
        finally:
            if self._unreleased:
                self._release_counters()
        try:
            return self._torchs_open(device.value, handle, size, offset, *counter, event, must_wait)
        except BaseException:
            bridge.pinhold_close_ahead()
            raise

    def _release_counters(self) -> None:
        with suppress(KeyError):
            while self._bridge.pinhold_release_counter(*(counter := self._unreleased.pop())):
                pass
            self._unreleased.add(counter)

    def _wait_for_sender(self, device: int, handle: bytes) -> bool:
        """False if the wait is left to the current stream, which is all that torch does.

        If the sender ends first its event never completes, and nothing can end that stream's wait.
        """
        import torch

        event = torch.cuda.Event.from_ipc_handle(torch.device("cuda", device), handle)  # type: ignore[no-untyped-call]
        started = time.monotonic()
        while not event.query():
            if self._bridge.pinhold_has_lost_sender() and not event.query():
                raise RuntimeError(
                    "pinhold: a CUDA tensor cannot be opened: its sender has exited before its "
                    "stream had written it. Keep the sender alive until the tensor is opened"
                )
            waited = time.monotonic() - started
            if self._is_sender_behind or waited > _LONGEST_WAIT:
                self._is_sender_behind = True
                return False
            time.sleep(min(waited / 16, _LONGEST_SLEEP))
        self._is_sender_behind = False
        return True


def _check(failure: bytes | None) -> None:
    if failure is not None:
        raise RuntimeError(failure.decode())
