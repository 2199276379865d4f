"""pinhold as PyTorch's pinned host allocator."""

from pinhold.torch._install import Status, install, status

__all__ = ["Status", "install", "status"]
