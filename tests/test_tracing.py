"""What torch's tools and callbacks hear from the device allocator, on a GPU or the stand-in."""

import ctypes
from contextlib import suppress

import torch
from gpu_support import on_gpu
from pinhold.torch._bridges import load_library
from support import MIB, ROOT, needs_device_mode, under
from torch.cuda import _gpu_trace

pytestmark = needs_device_mode
ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_ALLOC, SEGMENT_FREE = range(5)
SEGMENT_MAP, SEGMENT_UNMAP, SNAPSHOT, OOM = range(5, 9)
Tracker = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_size_t] * 4)
# torch calls them until the process ends.
trackers = []


def probe():
    torch.cuda.init()
    return load_library(ROOT / "tests/trace_probe.cpp", cuda=True)


def tracked():
    """A list that gets each event: its action, address, size, stream and pool."""
    events = []
    trackers.append(Tracker(lambda *event: events.append(event)))
    probe().track(trackers[-1])
    return events


@under("stock", "device")
def test_a_tracker_hears_of_a_pools_segment_and_block_in_order():
    events, pool, stream = tracked(), torch.cuda.MemPool(), torch.cuda.Stream()
    with stream, torch.cuda.use_mem_pool(pool):
        address = on_gpu(3 * MIB + 1).data_ptr()
    place = (stream.cuda_stream, pool.id[1])
    block, segment = (address, 3 * MIB + 1, *place), (address, 20 * MIB, *place)
    del pool
    assert events == [
        (SEGMENT_ALLOC, *segment),
        *((action, *block) for action in (ALLOC, FREE_REQUESTED, FREE_COMPLETED)),
        (SEGMENT_FREE, *segment),
    ]


@under("stock", "device")
def test_a_tracker_hears_of_the_end_of_each_segment_of_a_pool_that_reuses_memory():
    events, pool = tracked(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [on_gpu(32 * MIB) for _ in range(3)]
        del tensors[::2]
        tensors += [on_gpu(size) for size in (64 * MIB, 100 * MIB)]
    del tensors, pool
    ranges = {kind: sorted(e[1:3] for e in events if e[0] == kind) for kind in range(SNAPSHOT)}
    assert len(ranges[SEGMENT_ALLOC]) >= 3
    assert ranges[SEGMENT_ALLOC] == ranges[SEGMENT_FREE]
    assert ranges[SEGMENT_MAP] == ranges[SEGMENT_UNMAP]


@under("stock", "device")
def test_a_tracker_can_follow_the_allocated_and_reserved_bytes():
    events = tracked()

    def total(*actions):
        return sum(size for action, _, size, *_ in events if action in actions)

    def agrees():
        stats = torch.cuda.memory_stats()
        reserved = total(SEGMENT_ALLOC, SEGMENT_MAP) - total(SEGMENT_FREE, SEGMENT_UNMAP)
        requested = total(ALLOC) - total(FREE_REQUESTED)
        figures = stats["reserved_bytes.all.current"], stats["requested_bytes.all.current"]
        return (reserved, requested) == figures

    tensors = [on_gpu(size) for size in [8, *[32 * MIB] * 4]]
    del tensors[1::2]
    tensors.append(on_gpu(64 * MIB))
    assert agrees()
    torch.cuda.empty_cache()
    assert agrees()
    torch.cuda.memory_snapshot()
    assert (SNAPSHOT, 0, 128 * MIB + 512) in [event[:3] for event in events]
    torch.cuda.set_per_process_memory_fraction(0.01)
    with suppress(RuntimeError):
        on_gpu(2**35)
    assert total(OOM) == 2**35


@under("stock", "device")
def test_the_gpu_trace_hears_of_each_allocation_and_free():
    events = []
    _gpu_trace.register_callback_for_memory_allocation(lambda at: events.append(("new", at)))
    _gpu_trace.register_callback_for_memory_deallocation(lambda at: events.append(("free", at)))
    torch._C._activate_gpu_trace()
    addresses = [on_gpu(size).data_ptr() for size in (8, 8 * MIB)]
    assert events == [(what, address) for address in addresses for what in ("new", "free")]


@under("stock", "device")
def test_a_librarys_callback_frees_memory_for_a_request():
    library, total = probe(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(150 * MIB / total)
    library.cache(ctypes.c_size_t(100 * MIB))
    kept = on_gpu(100 * MIB)
    assert torch.cuda.memory_allocated() == len(kept)
