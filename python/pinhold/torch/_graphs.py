"""Hearing that a torch capture is about to end.

torch calls its allocator only before a capture starts and after it has ended well. So the bridge
alone cannot watch a graph that allocates nothing, or see a failure at once. Nor can it raise for a
hazard, since torch has not finished the graph by then.
"""

import functools
from typing import Any

from pinhold import _native
from pinhold._capture import ending_capture
from pinhold.torch._debug_mode import leaving_holds_to_executable, watch_debug_mode


@functools.cache
def wrap_capture_ends() -> None:
    import torch

    end, leave = torch.cuda.CUDAGraph.capture_end, torch.cuda.graph.__exit__

    @functools.wraps(end)
    def capture_end(self: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> Any:
        stream = torch.cuda.current_stream()
        with ending_capture(stream), leaving_holds_to_executable(self, stream):
            return end(self, *arguments, **options)

    # This takes the hazards before `capture_end` can, and raises with the caller's stream restored.
    @functools.wraps(leave)
    def leave_graph(self: torch.cuda.graph, *raised: object) -> Any:
        if any(part is not None for part in raised):
            # They would hide the body's own error.
            _native.before_capture_ends(torch.cuda.current_stream())
        with ending_capture(torch.cuda.current_stream()):
            return leave(self, *raised)

    torch.cuda.CUDAGraph.capture_end = capture_end  # type: ignore[method-assign]
    torch.cuda.graph.__exit__ = leave_graph  # type: ignore[method-assign]
    watch_debug_mode()
