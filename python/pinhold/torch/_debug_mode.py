"""torch's debug mode for graphs, in which it never destroys a captured graph.

Such a graph would keep its holds for ever, though nobody can reach it to launch it again. So it
gives them up when its capture ends, and they last as long as its executable does.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pinhold import _native

_keeps_every_graph = False


def watch_debug_mode() -> None:
    import torch

    enable = torch.cuda.CUDAGraph.enable_debug_mode

    @functools.wraps(enable)
    def enable_debug_mode(graph: torch.cuda.CUDAGraph) -> None:
        enable(graph)
        _ask_torch()

    torch.cuda.CUDAGraph.enable_debug_mode = enable_debug_mode  # type: ignore[method-assign,assignment]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _ask_torch()


def _ask_torch() -> None:
    """Whether the mode is one graph's or the whole process's depends on the release. A wrong yes
    would name a destroyed graph to the driver, and only a new graph's warning tells."""
    import torch

    global _keeps_every_graph
    if not _keeps_every_graph:
        with warnings.catch_warnings(record=True) as seen, suppress(RuntimeError):
            warnings.simplefilter("always")
            torch.cuda.CUDAGraph().debug_dump(os.devnull)
        _keeps_every_graph = any("calling debug_dump" in str(each.message) for each in seen)


@contextmanager
def leaving_holds_to_executable(graph: Any, stream: object) -> Iterator[None]:
    """Goes around the end of `graph`'s capture."""
    capture = _native.capture_id(stream) if _keeps_every_graph else None
    yield
    if capture is not None:
        try:
            # With `keep_graph` its user may instantiate it again, and torch does destroy it.
            graph.raw_cuda_graph()
        except RuntimeError:
            _native.release_from_graph(capture)
