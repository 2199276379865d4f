"""Telling the device allocator of streams that may never allocate, such as one for copies.

Its fences cover only the streams that it knows, and torch has no call that lists them.
"""

import ctypes
from typing import Any


def report_new_streams(bridge: ctypes.CDLL) -> None:
    import torch

    report = bridge.pinhold_include_stream
    report.argtypes, report.restype = [ctypes.c_int64, ctypes.c_int], None

    def __init__(self: torch.cuda.Stream, *_: Any, **options: Any) -> None:
        # With an id, the object stands for a stream that exists already.
        if "stream_id" not in options:
            report(self.stream_id, self.device_index)

    torch.cuda.Stream.__init__ = __init__  # type: ignore[method-assign,assignment]
