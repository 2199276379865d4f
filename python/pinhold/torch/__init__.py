"""pinhold as PyTorch's allocator of pinned, device and symmetric memory, and an estimator."""

from pinhold.torch._estimate import MemoryEstimate, estimate_memory
from pinhold.torch._install import Status, install, status
from pinhold.torch._mem_pool import library_path, mem_pool
from pinhold.torch._registration import deregister_pool, register_pool

__all__ = [
    "MemoryEstimate",
    "Status",
    "deregister_pool",
    "estimate_memory",
    "install",
    "library_path",
    "mem_pool",
    "register_pool",
    "status",
]
