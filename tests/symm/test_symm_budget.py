"""The kinds of memory on one GPU take each other's idle memory before a request fails."""

import ctypes

import pinhold.torch
import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem
from ranks import gloo, on_ranks
from support import needs_device_mode, under

pytestmark = [needs_device_mode, pytest.mark.alone]


def most_of_the_gpu():
    return torch.cuda.mem_get_info()[0] * 3 // 5


def plain(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def symmetric(size):
    return symm_mem.empty(size, dtype=torch.uint8, device="cuda:0")


def from_the_entry_points(size):
    library = ctypes.CDLL(pinhold.torch.library_path())
    malloc, free = library.pinhold_malloc, library.pinhold_free
    arguments = [ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p]
    malloc.restype, malloc.argtypes = ctypes.c_void_p, arguments
    free.argtypes = [ctypes.c_void_p, *arguments]
    address = malloc(size, 0, None)
    assert address
    free(address, size, 0, None)


@under("stock")
def test_each_kind_gets_the_others_idle_memory():
    pinhold.torch.install(device=True, symmetric=True)
    size, kinds = most_of_the_gpu(), [plain, symmetric, from_the_entry_points]
    for allocate in [*kinds, *kinds[1::-1], kinds[2], kinds[0]]:
        allocate(size)
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@under("stock")
def test_torchs_own_allocator_gets_idle_symmetric_memory():
    pinhold.torch.install(symmetric=True)
    size = most_of_the_gpu()
    symmetric(size)
    assert plain(size).nbytes == size


@on_ranks(2, variables="torch_gpus")
def test_torchs_own_allocator_waits_for_a_peer_to_unmap(rank, size, folder):
    pinhold.torch.install(symmetric=True)
    group, free = gloo(rank, size, folder), torch.cuda.mem_get_info()[0]
    sizes = [free]
    torch.distributed.broadcast_object_list(sizes, src=0)
    tensor = symmetric(sizes[0] // 4)
    symm_mem.rendezvous(tensor, group)
    torch.distributed.barrier()
    free = torch.cuda.mem_get_info()[0]
    del tensor
    torch.distributed.barrier()
    if rank == 0:
        assert plain(free + sizes[0] // 8).nbytes > free
    torch.distributed.barrier()
