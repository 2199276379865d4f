"""What is installed."""

from dataclasses import dataclass

from pinhold._process import process_allocator
from pinhold.torch import _install


@dataclass(frozen=True, kw_only=True)
class Status:
    """What is installed in this process."""

    installed: bool
    """Whether torch takes its pinned memory from `pinhold.host()`."""
    backend: str | None = None
    """'cuda' or 'cpu', once the allocator has been used."""
    reason: str | None = None
    """Why pinhold is not installed."""
    device: bool = False
    """Whether torch takes its device memory from pinhold too."""
    symmetric: bool = False
    """Whether pinhold is the backend of torch's symmetric memory."""


def status() -> Status:
    """What is installed in this process. Starts neither torch nor CUDA."""
    installed = _install.reason is None
    return Status(
        installed=installed,
        backend=process_allocator().connected_backend() if installed else None,
        reason=_install.reason,
        device=_install.has_device,
        symmetric=_install.has_symmetric,
    )
