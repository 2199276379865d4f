"""torch's MemPool, with and without another library's allocator."""

import ctypes
import threading

import pinhold
import pinhold.torch
import pytest
import torch
from gpu_support import on_gpu, pool_of
from pinhold.torch._compat import pool_segments
from support import MIB


class Supplier:
    """Another library's allocator, which gets its memory from the C entry points."""

    def __init__(self, refuses=False):
        word, library = ctypes.c_void_p, ctypes.CDLL(pinhold.torch.library_path())
        malloc = ctypes.CFUNCTYPE(word, ctypes.c_ssize_t, ctypes.c_int, word)
        free = ctypes.CFUNCTYPE(None, word, ctypes.c_ssize_t, ctypes.c_int, word)
        self.live = {}

        def allocate(size, *rest):
            if not refuses:
                address = malloc(("pinhold_malloc", library))(size, *rest)
                self.live[address] = size
                return address

        def release(address, *rest):
            del self.live[address]
            free(("pinhold_free", library))(address, *rest)

        self.functions = malloc(allocate), free(release)

    def pool(self):
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in self.functions]
        return torch.cuda.MemPool(torch._C._cuda_customAllocator(*addresses))


def test_a_pool_serves_its_own_thread_and_keeps_its_memory():
    before, pool, elsewhere = torch.cuda.memory_reserved(), torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        tensor = on_gpu(4 * MIB)
        thread = threading.Thread(target=lambda: elsewhere.append(on_gpu(4 * MIB)))
        thread.start()
        thread.join()
        assert pool.use_count() == 2
    assert (pool_of(tensor), pool_of(elsewhere.pop()), pool.use_count()) == (pool.id, (0, 0), 1)

    address = tensor.data_ptr()
    del tensor
    torch.cuda.empty_cache()
    assert [(s["address"], s["total_size"]) for s in pool_segments(pool)] == [(address, 20 * MIB)]
    del pool
    assert torch.cuda.memory_reserved() == before


def test_segments_come_from_the_pools_allocator_and_go_back_to_it():
    supplier = Supplier()
    pool = supplier.pool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [on_gpu(size) for size in (8, 8, 31 * MIB)]
    assert supplier.live == {tensors[0].data_ptr(): 2 * MIB, tensors[2].data_ptr(): 32 * MIB}
    del tensors[:2], pool
    assert list(supplier.live.values()) == [32 * MIB]
    del tensors
    torch.cuda.empty_cache()
    assert not supplier.live


def test_an_allocator_that_returns_null_is_out_of_memory():
    supplier = Supplier(refuses=True)
    pool = supplier.pool()
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        on_gpu(8)
    assert on_gpu(8).data_ptr()


def test_a_pool_that_may_not_split_gives_each_block_a_segment():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensors = [on_gpu(4 * MIB) for _ in range(3)]
        del tensors[0]
        tensors.append(on_gpu(3 * MIB))
    assert {s["address"] for s in pool_segments(pool)} == {tensor.data_ptr() for tensor in tensors}


def test_a_use_on_oom_pool_serves_others_when_memory_is_short():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        on_gpu(100 * MIB)
    fraction = (torch.cuda.memory_reserved() + MIB) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        assert pool_of(on_gpu(80 * MIB)) == pool.id
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_checkpoint_brings_its_blocks_back():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first = on_gpu(4 * MIB)
    address, state = first.data_ptr(), torch._C._cuda_getCheckpointState(0, pool.id)
    del first
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, set())
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, {address})
    with torch.cuda.use_mem_pool(pool):
        assert on_gpu(4 * MIB).data_ptr() != address
    torch.cuda.caching_allocator_delete(address)


@pytest.mark.bridge
def test_the_registry_lists_only_pools_of_pinholds_own_memory():
    supplier = Supplier()
    own, foreign = torch.cuda.MemPool(), supplier.pool()
    listed = {pool.id: pool.name for pool in pinhold.pools() if pool.kind == "device"}
    assert listed[own.id] == f"MemPool {own.id}"
    assert foreign.id not in listed
