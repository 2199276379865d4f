"""Giving device memory back for a while, and getting it again at the same addresses."""

import os
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

from pinhold import _native
from pinhold._errors import CaptureError, NotInitializedError, OutOfMemoryError
from pinhold._process import process_allocator
from pinhold.torch import _compat, _install, _mem_pool, _patches, _pool_scopes
from pinhold.torch._sent_messages import sent_messages
from pinhold.torch._sleep_report import SleepReport, describe

if TYPE_CHECKING:
    from torch.cuda import MemPool

# None stands for all pools.
PoolIds = set[tuple[int, int]] | None


def sleep(*pools: "MemPool", discard: bool = False) -> SleepReport:
    """Gives the pools' device memory back until `wake`. With no pool, all of pinhold's.

    It waits for all queued work, and copies live tensors to pinned memory. With `discard` it copies
    nothing, and they wake as zeros. No kernel may use them meanwhile. After an error nothing sleeps
    that was awake.
    """
    if not isinstance(discard, bool):
        raise TypeError(f"discard must be True or False, not {type(discard).__name__}")
    ids = _ids(pools)
    if not (_install.has_device or _mem_pool.has_been_used):
        raise NotInitializedError(
            "pinhold has no device memory to put to sleep. Call install(device=True) before CUDA "
            "starts, or allocate in a pool from pinhold.torch.mem_pool"
        )
    return sleep_pools(ids, discarded_pools=None if discard else set())


def wake(*pools: "MemPool") -> None:
    """Gives sleeping pools memory again, at the same addresses. With no pool, all that sleep.

    With too little room it raises OutOfMemoryError, and they still sleep. With no pool it also
    brings spilled tensors to the device, as far as there is room. No other thread may queue work on
    those meanwhile.
    """
    wake_pools(_ids(pools))
    if not pools and _install.has_device and _has_started():
        with sent_messages.awaited_blocks() as awaited:
            _native.end_spills(awaited)


def sleep_pools(
    ids: PoolIds, discarded_pools: PoolIds, discarded_blocks: Collection[int] = ()
) -> SleepReport:
    import torch

    if not _has_started():
        return SleepReport(released_bytes=0, copied_bytes=0, kept_bytes=0)
    if torch.cuda.is_current_stream_capturing():
        raise CaptureError("device memory cannot sleep during a capture: sleep before or after it")
    _patches.patch_for_sleep()
    groups = _compat.nccl_groups()
    if any(it.size() > 1 for it in groups) and os.environ.get("NCCL_GRAPH_REGISTER") != "0":
        warnings.warn(
            "pinhold: NCCL registers the tensors of collectives that a graph captures, and would "
            "use their old pages after a wake. If there are any, start with NCCL_GRAPH_REGISTER=0",
            RuntimeWarning,
            stacklevel=3,
        )
    with _pool_scopes.kept_out(ids) as live, sent_messages.awaited_blocks() as awaited:
        released, copied, kept = _native.sleep(
            process_allocator(),
            ids,
            discarded_pools,
            set(discarded_blocks),
            live,
            awaited,
            are_registered=bool(groups) and _compat.nccl_registers_every_pool(),
        )
    return describe(released, copied, kept, is_everything=ids is None)


def wake_pools(ids: PoolIds) -> None:
    import torch

    if not _has_started():
        return
    try:
        return _native.wake(ids)
    except OutOfMemoryError:
        # pinhold's own allocators have released their idle memory already.
        if _install.has_device:
            raise
    torch.cuda.empty_cache()
    _native.wake(ids)


def _has_started() -> bool:
    import torch

    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _ids(pools: tuple["MemPool", ...]) -> PoolIds:
    import torch

    for pool in pools:
        if not isinstance(pool, torch.cuda.MemPool):
            raise TypeError(f"each pool must be a torch.cuda.MemPool, not {type(pool).__name__}")
        if not (_install.has_device or _mem_pool.native_pool(pool)):
            raise ValueError(
                f"the pool {pool.id} has no memory of pinhold's. Make it with "
                "pinhold.torch.mem_pool, or call install(device=True) before CUDA starts"
            )
    return {pool.id for pool in pools} or None
