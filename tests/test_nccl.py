"""What torch registers with NCCL. The stand-in aborts if registered memory is unmapped."""

import ctypes
import os
import pickle

import pinhold
import pinhold.torch
import pytest
import standin
import torch
import torch.distributed as dist
from gpu_support import on_gpu
from pinhold.torch import deregister_pool, mem_pool, register_pool
from pinhold.torch._bridges import load_library
from support import MIB, ROOT, needs_device_mode, on_standin, stderr_of_c, torch_is

pytestmark = needs_device_mode


def start(**options):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, **options)


def is_registered(tensor):
    return any(0 <= tensor.data_ptr() - start < size for start, size in standin.registrations())


@on_standin("device")
def test_pages_that_can_move_are_never_registered():
    tensor, graph = on_gpu(64 * MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = on_gpu(32 * MIB).fill_(1)
    start(device_id=torch.device("cuda:0"))
    dist.all_reduce(tensor)
    assert (is_registered(tensor), is_registered(output)) == (False, False)
    del tensor, output, graph
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    dist.all_reduce(on_gpu(8), group=dist.new_group([0]))
    assert standin.registrations() == []
    dist.destroy_process_group()


@on_standin("stock", "device")
def test_every_other_snapshot_has_all_segments():
    tensor, probe = on_gpu(64 * MIB), load_library(ROOT / "tests/trace_probe.cpp", cuda=True)
    pickles, torch_cuda = [], ctypes.CDLL("libtorch_cuda.so")
    take = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
    probe.pickle_snapshot(
        torch_cuda._ZN5torch4cuda24_memory_snapshot_pickledB5cxx11Ev,
        take(lambda *text: pickles.append(ctypes.string_at(*text))),
    )
    for segments in (torch.cuda.memory_snapshot(), pickle.loads(pickles[0])["segments"]):
        assert [segment["address"] for segment in segments] == [tensor.data_ptr()]


@on_standin("stock", "device", cases=["local", "symmetric"])
def test_a_pool_is_registered_until_its_memory_goes(how):
    pool = mem_pool("gradients")
    with torch.cuda.use_mem_pool(pool):
        tensors = [on_gpu(32 * MIB)]
    start(device_id=torch.device("cuda:0"))
    # torch's own needs a kernel.
    dist.all_gather_object = lambda ranks, own, _: ranks.__setitem__(0, own)
    register_pool(pool, symmetric=how == "symmetric")
    if how == "local":
        with torch.cuda.use_mem_pool(pool):
            tensors.append(on_gpu(32 * MIB))
    assert all(map(is_registered, tensors))
    addresses = {tensor.data_ptr() for tensor in tensors}
    assert deregister_pool(pool)
    del tensors, pool
    assert not addresses & {address for address, _ in standin.registrations()}
    assert "gradients" not in [pool.name for pool in pinhold.pools()]
    dist.destroy_process_group()


@on_standin("stock", "device", cases=["empty", "filled", "reserved ahead"])
def test_a_plain_pool_that_is_registered_has_every_later_tensor_registered(when):
    pool, tensors = torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        if when != "empty":
            on_gpu(256 * MIB if when == "reserved ahead" else 8)
            tensors = [on_gpu(size) for size in (8, 3 * MIB, 32 * MIB, 32 * MIB)]
            del tensors[2]
    start(device_id=torch.device("cuda:0"))
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    backend.register_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        for size in range(100 * MIB, 350 * MIB, 50 * MIB):
            tensors[3:] = [on_gpu(size)]
            assert all(is_registered(tensor) and is_registered(tensor[-1:]) for tensor in tensors)
    backend.deregister_mem_pool(pool)
    del tensors, pool
    assert standin.registrations() == []
    dist.destroy_process_group()


@on_standin("device")
def test_a_plain_pool_that_has_turned_to_pages_is_left_out_whole_with_a_warning():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [on_gpu(64 * MIB) for _ in range(2)]
        del tensors[0]
        tensors.append(on_gpu(96 * MIB))
    start(device_id=torch.device("cuda:0"))
    with stderr_of_c() as errors:
        register_pool(pool)
        assert "Register the pool before using it" in errors()
    with torch.cuda.use_mem_pool(pool):
        tensors.append(on_gpu(64 * MIB))
    assert standin.registrations() == []
    assert deregister_pool(pool)
    dist.destroy_process_group()


@on_standin("stock", "device")
def test_a_group_with_no_communicator_is_named_and_an_end_deregisters():
    pool = mem_pool("gradients")
    with torch.cuda.use_mem_pool(pool):
        tensor = on_gpu(32 * MIB)
    start()
    # From this release, a group makes its communicator at once.
    if not torch_is("2.15"):
        with pytest.raises(pinhold.NotInitializedError, match="Pass device_id="):
            register_pool(pool)
        dist.all_reduce(tensor)
    register_pool(pool)
    assert is_registered(tensor)
    dist.destroy_process_group()
    assert (deregister_pool(pool), standin.registrations()) == (False, [])


@on_standin("stock", cases=["", "1"])
def test_nccl_registers_no_captured_buffer_unless_the_user_says_so(chosen):
    os.environ.pop("NCCL_GRAPH_REGISTER", None)
    pinhold.torch.install()
    assert "NCCL_GRAPH_REGISTER" not in os.environ
    os.environ |= {"NCCL_GRAPH_REGISTER": chosen} if chosen else {}
    pinhold.torch.install(device=True)
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    assert getenv(b"NCCL_GRAPH_REGISTER").decode() == (chosen or "0")
