"""Following torch's streams and captures, once a program has imported it."""

import sys
from typing import Any

from pinhold import _adapters, _native
from pinhold.symm._stream_pool import pooled_streams


def patch_torch_if_imported(endpoint: _native.Endpoint) -> None:
    """Makes torch's graphs hold symmetric memory, once the program has imported it."""
    if sys.modules.get("torch") and endpoint.backend == "cuda":
        _adapters.patch_graphs()


def torch_streams(device: int) -> list[Any]:
    """The extension calls this before each free on a GPU, until it has given some."""
    return pooled_streams(device) if sys.modules.get("torch") else []
