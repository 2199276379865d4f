"""Telling the device allocator of streams that torch has not made, and that may never allocate.

The bridge lists torch's own streams itself. Nothing lists the others.
"""

import ctypes
import functools
from typing import Any


def report_external_streams(bridge: ctypes.CDLL) -> None:
    import torch

    report = bridge.pinhold_include_stream
    report.argtypes, report.restype = [ctypes.c_int64, ctypes.c_int], None
    construct, convert = torch.cuda.ExternalStream.__new__, torch._C._cuda_getStreamFromExternal

    @functools.wraps(construct)
    def new_external_stream(*arguments: Any, **options: Any) -> Any:
        stream = construct(*arguments, **options)
        report(stream.stream_id, stream.device_index)
        return stream

    @functools.wraps(convert)
    def get_stream_from_external(*arguments: Any) -> Any:
        stream_id, device, _ = fields = convert(*arguments)
        report(stream_id, device)
        return fields

    torch.cuda.ExternalStream.__new__ = staticmethod(new_external_stream)  # type: ignore[method-assign]
    torch._C._cuda_getStreamFromExternal = get_stream_from_external
