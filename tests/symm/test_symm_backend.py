"""pinhold as the backend of torch's symmetric memory."""

import ctypes
import os
import signal
from pathlib import Path

import pinhold.torch
import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from gpu_support import on_gpu, stall
from pinhold import PinholdError, symm
from ranks import die, fill, gloo, hear, on_ranks, tell, values
from support import MIB, eventually, has_gpu, needs_device_mode, torch_is

pytestmark = needs_device_mode


def start(rank, size, folder, **options):
    assert pinhold.torch.install(symmetric=True, **options)
    return gloo(rank, size, folder)


def empty(size, dtype=torch.uint8):
    return symm_mem.empty(size, dtype=dtype, device="cuda:0")


def write(tensor, value):
    if has_gpu():
        return fill(tensor, value)
    ctypes.memset(tensor.data_ptr(), value, tensor.nbytes)
    return tensor


def read(tensor):
    return values(tensor) if has_gpu() else set(ctypes.string_at(tensor.data_ptr(), len(tensor)))


def pool():
    return next(pool for pool in pinhold.pools() if pool.kind == "symmetric").stats


@on_ranks(3, variables="torch_gpus")
def test_torchs_calls_reach_our_memory(rank, size, folder):
    everyone, pair = start(rank, size, folder, device=True), dist.new_group([0, 2])
    assert (pinhold.torch.status().symmetric, symm_mem.get_backend("cuda")) == (True, "PINHOLD")
    assert symm.num_active_allocations() == 0
    tensor = write(empty(1000), rank + 1)
    if rank != 1:
        handle = symm_mem.rendezvous(tensor, pair)
        assert (handle.rank, handle.world_size) == (rank // 2, 2)
        assert read(handle.get_buffer(1, [1000], torch.uint8)) == {3}
    handle = symm_mem.rendezvous(tensor, everyone)
    assert (handle.buffer_size, handle.buffer_ptrs[rank]) == (1000, tensor.data_ptr())
    assert symm_mem.rendezvous(tensor[8:], everyone.group_name).buffer_ptrs == handle.buffer_ptrs
    if torch_is("2.16"):
        assert handle.group_name == everyone.group_name
    assert handle.signal_pad_ptrs_dev == handle.buffer_ptrs_dev + 8 * size
    for other in range(size):
        assert read(handle.get_buffer(other, [10], torch.uint8, 990)) == {other + 1}
        assert read(handle.get_signal_pad(other, [handle.signal_pad_size], torch.uint8)) == {0}
    for _ in range(3):
        handle.put_signal((rank + 1) % size, channel=1)
        handle.barrier()
        handle.wait_signal((rank - 1) % size, channel=1, timeout_ms=30_000)

    with pytest.raises(RuntimeError, match="rank 0 has 8 bytes, rank 1 has 9 bytes"):
        symm_mem.rendezvous(empty(8 + rank), everyone)
    with pytest.raises(RuntimeError, match="has no rank 3"):
        handle.put_signal(3)
    with pytest.raises(ValueError, match="channel is -1"):
        handle.barrier(-1)
    with pytest.raises(torch.OutOfMemoryError, match="symmetric memory"):
        empty(2**50)
    assert symm_mem.rendezvous(torch.empty(8, device="cuda"), everyone) is None

    assert symm.num_active_allocations() == 1
    del tensor
    assert symm.num_active_allocations() == 0
    for call in (handle.barrier, lambda: handle.get_buffer(0, [1], torch.uint8)):
        with pytest.raises(RuntimeError, match="has been freed"):
            call()
    assert eventually(lambda: pool().held_bytes == pool().requested_bytes == 0)


@on_ranks(2, variables="torch_gpus")
def test_channels_come_back_and_groups_can_be_made_anew(rank, size, folder):
    everyone = start(rank, size, folder)
    for _ in range(2500):
        tensor = empty(64)
        symm_mem.rendezvous(tensor, everyone).barrier()
    torch.cuda.synchronize()
    dist.destroy_process_group()
    os.makedirs(folder / "again", exist_ok=True)
    swapped = gloo(1 - rank, size, folder / "again")
    handle = symm_mem.rendezvous(write(tensor, rank), swapped)
    assert (handle.rank, read(handle.get_buffer(0, [8], torch.uint8))) == (1 - rank, {1})

    for _ in range(25):
        symm_mem.rendezvous(empty(8), brief := dist.new_group([0, 1]))
        dist.destroy_process_group(brief)
    assert eventually(lambda: pool().held_bytes == 0)
    assert Path("/proc/self/maps").read_text().count("memfd:") < 35

    world = symm.init(swapped)
    assert read(world.rendezvous(tensor).peer(0)) == {1}
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(RuntimeError, match="interrupted by KeyboardInterrupt"):
            symm_mem.rendezvous(empty(8), swapped)
    world.barrier()


def pair_pooled_tensors(rank, everyone, mem_pool):
    """Ranks drop two paired tensors and make a third, which may lie in either's place."""

    def pooled(value):
        with torch.cuda.use_mem_pool(mem_pool):
            return write(on_gpu(size), value)

    def peers_bytes(handle):
        return read(handle.get_buffer(1 - rank, [8], torch.uint8))

    size = 4 * MIB
    for differs in ["", "addresses", "frees", "addresses and frees"] * 2:
        size += MIB
        old = [pooled(1), pooled(1)]
        old.sort(key=torch.Tensor.data_ptr, reverse=rank == 1 and "addresses" in differs)
        for tensor in old:
            symm_mem.rendezvous(tensor, everyone)
        del tensor, old[rank if "frees" in differs else 0], old
        new = pooled(7 + rank)
        handle = symm_mem.rendezvous(new, everyone)
        assert peers_bytes(handle) == {8 - rank}, differs
        dist.barrier()
        # Only the first call for a tensor is collective.
        if rank == 0:
            assert symm_mem.rendezvous(new, everyone).buffer_ptrs == handle.buffer_ptrs
        del new
        again = pooled(3)
        symm_mem.rendezvous(again, everyone)
        # Where every rank has the same place again, an old handle works, as on stock torch.
        assert peers_bytes(handle) == {3}
        dist.barrier()


@on_ranks(2, variables="torch_gpus")
def test_the_order_of_frees_cannot_change_which_pooled_tensors_pair(rank, size, folder):
    everyone = start(rank, size, folder, device=True)
    pair_pooled_tensors(rank, everyone, symm_mem.get_mem_pool(torch.device("cuda:0")))


@on_ranks(2, variables="torch_gpus")
def test_nor_under_torchs_device_allocator(rank, size, folder):
    everyone = start(rank, size, folder)
    pair_pooled_tensors(rank, everyone, symm_mem.get_mem_pool(torch.device("cuda:0")))


@on_ranks(2, variables="torch_gpus")
def test_pooled_tensors_pair_in_segments_of_different_sizes_if_each_fits(rank, size, folder):
    everyone = start(rank, size, folder, device=True)
    with torch.cuda.use_mem_pool(symm_mem.get_mem_pool(torch.device("cuda:0"))):
        tensors = [on_gpu(24 * MIB), on_gpu(30 * MIB)]
        del tensors[rank]
        equal, uneven = on_gpu(24 * MIB), on_gpu(4 * MIB + 512 * rank)
        too_uneven = on_gpu((40 + 20 * rank) * MIB)
    for tensor in (equal, uneven):
        handle = symm_mem.rendezvous(write(tensor, rank), everyone)
        assert read(handle.get_buffer(1 - rank, [8], torch.uint8)) == {1 - rank}
    assert symm_mem.rendezvous(equal, everyone).buffer_size == len(equal)
    with pytest.raises(RuntimeError, match=f"rank 0 has {40 * MIB} bytes, rank 1 has {60 * MIB}"):
        symm_mem.rendezvous(too_uneven, everyone)


@pytest.mark.kernels
@on_ranks(2)
def test_a_side_streams_kernel_keeps_the_rendezvous_of_a_pooled_tensor(rank, size, folder):
    everyone, side = start(rank, size, folder, device=True), torch.cuda.Stream()
    shared = torch.cuda.MemPool(symm_mem.get_mempool_allocator("cuda:0"))

    def pooled(length):
        with torch.cuda.use_mem_pool(shared):
            return torch.ones(length, device="cuda")

    def all_reduce(tensor):
        return torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", everyone.group_name)

    with side:
        tensors = [pooled(1024), pooled(1024)]
        all_reduce(tensors[1])
        stall()
        total = all_reduce(tensors[1])
        del tensors
        covering = pooled(4096)
        symm_mem.rendezvous(covering, everyone)
        pool()
    # These would take the place of the table of pointers that the queued kernel reads.
    others = [fill(empty(256), 0xEE) for _ in range(32)]
    side.synchronize()
    assert (values(total), len(others)) == ({2}, 32)


@on_ranks(2, variables="torch_gpus")
def test_tensors_that_share_a_segment_pair_at_any_offsets(rank, size, folder):
    everyone = start(rank, size, folder, device=True)
    shared = torch.cuda.MemPool(symm_mem.get_mempool_allocator("cuda:0"))
    for length in range(512, 200 * 512, 512):
        with torch.cuda.use_mem_pool(shared):
            tensors = [on_gpu(length) for _ in range(2)]
        for value, index in enumerate([rank, 1 - rank]):
            handle = symm_mem.rendezvous(write(tensors[index], value), everyone)
            assert read(handle.get_buffer(1 - rank, [length], torch.uint8)) == {value}
        dist.barrier()
        del tensors
    # The signal pads of the tensors that are gone have come back.
    assert eventually(lambda: pool().peak_active_bytes < 4 * MIB)


@on_ranks(1, variables="torch_gpus")
def test_installing_too_late_is_refused():
    pinhold.torch.install(device=True)
    symm_mem.rendezvous(torch.empty(8, device="cuda"), "any")
    with pytest.raises(PinholdError, match="already been used"):
        pinhold.torch.install(symmetric=True)
    assert (pinhold.torch.status().symmetric, symm_mem.get_backend("cuda")) == (False, "CUDA")


@pytest.mark.kernels
@on_ranks(2, 4)
def test_torchs_all_reduces_are_right(rank, size, folder):
    name = start(rank, size, folder, device=size == 4).group_name
    total = size * (size + 1) // 2
    for length, dtype in [(8, torch.float32), (4096, torch.bfloat16), (MIB, torch.float32)] * 2:
        # Offsets in the segments differ between ranks.
        spacer, tensor = empty(512 * rank), empty(length + 64, dtype)
        symm_mem.rendezvous(tensor, name)
        base = torch.arange(length, device="cuda").remainder(7).to(dtype)
        part = tensor[64:].copy_(base * (rank + 1))
        assert torch.equal(torch.ops.symm_mem.one_shot_all_reduce(part, "sum", name), base * total)
        assert torch.equal(torch.ops.symm_mem.two_shot_all_reduce_(part, "sum", name), base * total)
        # A new pad has to be zero, whatever was there.
        fill(spacer, 0xFF)

    tensor = empty(1024, torch.float32)
    handle, graph = symm_mem.rendezvous(tensor, name), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        handle.barrier()
        seen = handle.get_buffer((rank + 1) % size, [1024], torch.float32).clone()
        summed = torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", name)
    for turn in range(10):
        tensor.fill_(turn + rank + 1)
        graph.replay()
        assert values(seen) == {turn + (rank + 1) % size + 1}
        assert values(summed) == {size * turn + total}

    with torch.cuda.use_mem_pool(symm_mem.get_mem_pool(torch.device("cuda:0"))):
        pooled = torch.full([1024], rank + 1.0, device="cuda")
    assert values(torch.ops.symm_mem.one_shot_all_reduce(pooled, "sum", name)) == {total}


@pytest.mark.kernels
@on_ranks(2)
def test_a_peers_kernels_on_a_side_stream_hold_my_tensor(rank, size, folder):
    everyone = start(rank, size, folder)
    tensor = fill(empty(MIB), rank + 1)
    stall()
    tensor.clone()
    torch.cuda.synchronize()
    handle = symm_mem.rendezvous(tensor, everyone)
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        if rank == 1:
            stall()
            stall()
        seen = handle.get_buffer(0, [MIB], torch.uint8).clone()
    del tensor
    dist.barrier()
    pool()
    others = [fill(empty(MIB), 0xEE) for _ in range(8)]
    torch.cuda.synchronize()
    assert (values(seen), len(others)) == ({1}, 8)


@pytest.mark.kernels
@on_ranks(2, killed=[1])
def test_torchs_barrier_is_released_when_a_peer_dies(rank, size, folder):
    everyone, tensor = start(rank, size, folder), empty(8)
    handle = symm_mem.rendezvous(tensor, everyone)
    if rank == 1:
        hear("queued")
        die()
    handle.barrier()
    tell("queued")
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="rank 1 exited"):
        handle.barrier()
    assert values(tensor.fill_(3)) == {3}
