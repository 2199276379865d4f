"""One of two ranks that share a GPU. Arguments: the rank, a file for the store, the allocator."""

import os
import sys

import pinhold
import pytest
import torch
import torch.distributed as dist
from pinhold.torch import deregister_pool, install, mem_pool, register_pool

RANK, STORE, ALLOCATOR = int(sys.argv[1]), sys.argv[2], sys.argv[3]
COUNT = 4 * 2**20


def start(name, **options):
    store = f"file://{STORE}-{name}"
    dist.init_process_group("nccl", init_method=store, rank=RANK, world_size=2, **options)


def tensor_in(pool, count=COUNT):
    with torch.cuda.use_mem_pool(pool):
        return torch.empty(count, device="cuda")


def check_all_reduce(tensor, base=1, reduce=dist.all_reduce):
    tensor.fill_(base + RANK)
    reduce(tensor)
    assert tensor.min().item() == tensor.max().item() == 2 * base + 1


def holds(name):
    (pool,) = [pool for pool in pinhold.snapshot() if pool["name"] == name]
    return {hold for block in pool["blocks"] for hold in block["holds"]}


def nccl_registrations():
    """How many buffers NCCL's own log says that it has been given."""
    with open(os.environ["NCCL_DEBUG_FILE"]) as log:
        return sum("register comm" in line for line in log)


def a_lazy_group_is_refused_until_it_has_a_communicator():
    pool = mem_pool("lazy")
    tensor = tensor_in(pool)
    with pytest.raises(pinhold.NotInitializedError, match="init_process_group"):
        register_pool(pool)
    start("lazy")
    with pytest.raises(pinhold.NotInitializedError, match="device_id="):
        register_pool(pool, dist.group.WORLD)
    assert not dist.group.WORLD._get_backend(torch.device("cuda"))._is_initialized()
    assert (holds("lazy"), deregister_pool(pool)) == ({"owner"}, False)
    check_all_reduce(tensor)
    register_pool(pool, dist.group.WORLD)
    check_all_reduce(tensor, 2)

    group = dist.group.WORLD
    dist.destroy_process_group()
    assert (holds("lazy"), deregister_pool(pool, group)) == ({"owner"}, False)
    with pytest.raises(pinhold.StaleHandleError, match="destroyed"):
        register_pool(pool, group)
    assert tensor_in(pool, 2 * COUNT).fill_(1).sum().item() == 2 * COUNT


def a_registered_pool_grows_and_is_captured():
    pool = mem_pool("plain")
    first, before = tensor_in(pool), nccl_registrations()
    register_pool(pool)
    register_pool(pool)
    assert (holds("plain"), nccl_registrations()) == ({"owner", "registration"}, before + 1)
    with pytest.raises(ValueError, match="deregister it first"):
        register_pool(pool, symmetric=True)
    later = tensor_in(pool, 2 * COUNT)
    assert nccl_registrations() == before + 2
    check_all_reduce(first)
    check_all_reduce(later)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(later)
        with pytest.raises(pinhold.CaptureError):
            deregister_pool(pool)
    for base in range(3):
        check_all_reduce(later, base, lambda _: graph.replay())
    graph.reset()
    assert [deregister_pool(pool), deregister_pool(pool), holds("plain")] == [
        True,
        False,
        {"owner"},
    ]
    check_all_reduce(first)


def a_registration_keeps_a_dropped_pool():
    pool = mem_pool("dropped")
    tensor_in(pool)
    register_pool(pool)
    del pool
    torch.cuda.empty_cache()
    assert holds("dropped") == {"owner", "registration"}


def a_symmetric_pool_is_filled_first():
    pool, uneven = mem_pool("symmetric"), mem_pool("uneven")
    with pytest.raises(ValueError, match="must first allocate"):
        register_pool(pool, symmetric=True)
    _kept = [tensor_in(uneven, COUNT * times) for times in (1 + RANK, 2 - RANK)]
    with pytest.raises(ValueError, match=r"\[\[16777216, 33554432\], \[33554432, 16777216\]\]"):
        register_pool(uneven, symmetric=True)

    tensor_in(pool)
    register_pool(pool, symmetric=True)
    tensor = tensor_in(pool)
    check_all_reduce(tensor)
    with pytest.raises(torch.OutOfMemoryError):
        tensor_in(pool)
    assert deregister_pool(pool)
    check_all_reduce(tensor_in(pool))


def other_pools_and_groups_have_defined_results():
    pool = torch.cuda.MemPool()
    tensor = tensor_in(pool)
    with pytest.raises(ValueError, match="needs a pool from mem_pool"):
        register_pool(pool, symmetric=True)
    with pytest.raises(ValueError, match="must be nccl"):
        register_pool(pool, dist.new_group(backend="gloo"))
    register_pool(pool)
    check_all_reduce(tensor)
    check_all_reduce(torch.empty(COUNT, device="cuda"))


if ALLOCATOR == "pinhold":
    install(device=True)
a_lazy_group_is_refused_until_it_has_a_communicator()
start("eager", device_id=torch.device("cuda:0"))
a_registered_pool_grows_and_is_captured()
a_registration_keeps_a_dropped_pool()
a_symmetric_pool_is_filled_first()
other_pools_and_groups_have_defined_results()
dist.destroy_process_group()
assert not [pool for pool in pinhold.pools() if pool.name == "dropped"]
print("finished")
