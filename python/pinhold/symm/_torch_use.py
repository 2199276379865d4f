"""Following torch's streams and captures, once a program has imported it.

torch tells only its own allocator which streams use a tensor, so a free waits for them all. The
symmetric bridge has the same probe in C++: it runs without the GIL, and this needs no compiler.
"""

import functools
import sys
from contextlib import suppress
from typing import Any

from pinhold import _adapters, _native

_PRIORITIES = (0, -1, -2, -3)
_STREAMS_IN_A_POOL = 32
_FIRST_POOLED_STREAM = 3


def patch_torch_if_imported(endpoint: _native.Endpoint) -> None:
    """Makes torch's graphs hold symmetric memory."""
    if sys.modules.get("torch") and endpoint.backend == "cuda":
        _adapters.patch_graphs()


def torch_streams(index: int) -> list[Any]:
    """All of torch's side streams on a device, or none if it has yet to make them.

    It makes them together on first need, for about 70 MiB, and until then their handles are null.
    The extension calls this before each free on a GPU, until it has given some.
    """
    if not sys.modules.get("torch"):
        return []
    import torch

    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    with suppress(RuntimeError):
        if not _first_pooled_stream(index).native_handle:
            return []
    # Each priority's are handed out in a cycle, which a whole round leaves where it was.
    device = torch.device("cuda", index)
    return [
        torch.Stream(device, priority=p) for p in _PRIORITIES for _ in range(_STREAMS_IN_A_POOL)
    ]


@functools.cache
def _first_pooled_stream(index: int) -> Any:
    import torch

    kind = torch.cuda.current_stream(index).device_type
    return torch.Stream(stream_id=_FIRST_POOLED_STREAM, device_index=index, device_type=kind)
