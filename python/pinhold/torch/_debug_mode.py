"""torch's debug mode for graphs, in which it never destroys a captured graph.

Such a graph would keep its holds for ever, though nobody can reach it to launch it again. So it
gives them up when its capture ends, and they last as long as its executable does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinhold import _native
from pinhold.torch import _compat

_keeps_every_graph = False


def detect() -> None:
    """torch is asked, because a wrong yes would name a destroyed graph to the driver."""
    global _keeps_every_graph
    if not _keeps_every_graph:
        _keeps_every_graph = _compat.keeps_every_graph()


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
