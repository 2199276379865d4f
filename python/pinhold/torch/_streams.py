"""Telling the device allocator of streams that torch has not made, and that may never allocate.

The bridge lists torch's own streams itself. Nothing lists external ones, or green contexts.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

Report = Callable[[int, int], None]


def report_external_streams(bridge: ctypes.CDLL) -> None:
    import torch
    from torch.cuda.green_contexts import GreenContext

    report = bridge.pinhold_include_stream
    report.argtypes, report.restype = [ctypes.c_int64, ctypes.c_int], None
    _wrap_constructor(torch.cuda.Stream, functools.lru_cache(report))
    # Which class has the method that runs depends on the release.
    for kind in GreenContext.__mro__:
        if "set_context" in vars(kind):
            _wrap_set_context(kind, report)


def _wrap_constructor(kind: Any, report: Report) -> None:
    construct = kind.__new__

    @functools.wraps(construct)
    def new_stream(*arguments: Any, **options: Any) -> Any:
        stream = construct(*arguments, **options)
        # The ids of torch's own streams are 0 or odd.
        if (stream_id := stream.stream_id) and not stream_id & 1:
            report(stream_id, stream.device_index)
        return stream

    kind.__new__ = staticmethod(new_stream)


def _wrap_set_context(kind: Any, report: Report) -> None:
    import torch

    enter = kind.set_context

    @functools.wraps(enter)
    def set_context(self: object) -> None:
        enter(self)
        # The allocator asks for the context of the thread that reports.
        report(0, torch.cuda.current_device())

    kind.set_context = set_context
