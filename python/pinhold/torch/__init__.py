"""pinhold as PyTorch's allocator of pinned host memory and of device memory."""

from pinhold.torch._install import Status, install, status
from pinhold.torch._mem_pool import library_path, mem_pool
from pinhold.torch._registration import deregister_pool, register_pool

__all__ = [
    "Status",
    "deregister_pool",
    "install",
    "library_path",
    "mem_pool",
    "register_pool",
    "status",
]
