"""Memory that is pinned in place, shared or given back, under torch's own copies."""

import mmap
import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pinhold
import pytest
import torch
from gpu_support import capturing, on_gpu, stall, unrecorded_copy, values
from support import MIB, eventually


def test_torch_copies_a_registered_tensor_asynchronously_and_holds_it(host):
    tensor, out = torch.full((8 * MIB,), 7, dtype=torch.uint8), on_gpu(4 * MIB)
    alive = weakref.ref(tensor)
    with host.register(tensor):
        assert tensor.is_pinned()
        stall()
        out.copy_(tensor[4 * MIB :], non_blocking=True)
    del tensor
    assert host.stats().stream_held_bytes == 8 * MIB
    assert alive() is not None
    assert not torch.cuda.current_stream().query()
    assert values(out) == {7}
    assert eventually(lambda: alive() is None)


def test_a_free_after_the_copies_unpins_at_once(host):
    tensor = torch.zeros(MIB, dtype=torch.uint8)
    with host.register(tensor) as buffer:
        tensor.copy_(on_gpu(MIB).fill_(3), non_blocking=True)
        buffer.wait()
    assert (tensor.is_pinned(), values(tensor)) == (False, {3})


def test_a_copy_that_nobody_recorded_ends_before_the_unpinning(host):
    tensor, out = torch.full((8 * MIB,), 5, dtype=torch.uint8), on_gpu(8 * MIB)
    with host.register(tensor), torch.cuda.stream(torch.cuda.Stream()):
        stall()
        unrecorded_copy(out, tensor)
    tensor.fill_(0xEE)
    assert values(out) == {5}


def test_a_graph_holds_a_registered_tensor(host):
    tensor, out = torch.full((8 * MIB,), 6, dtype=torch.uint8), on_gpu(8 * MIB)
    graph, alive = torch.cuda.CUDAGraph(), weakref.ref(tensor)
    with capturing(graph, torch.cuda.Stream()), host.register(tensor):
        out.copy_(tensor, non_blocking=True)
    del tensor
    host.trim()
    graph.replay()
    assert values(out) == {6}
    assert alive() is not None
    del graph
    assert eventually(lambda: alive() is None)


def test_unpinning_during_a_capture_leaves_it_whole(host):
    out, graph = on_gpu(MIB).fill_(0), torch.cuda.CUDAGraph()
    idle, copied = (torch.ones(MIB, dtype=torch.uint8) for _ in range(2))
    buffer, alive = host.register(idle), weakref.ref(copied)
    with host.register(copied):
        stall()
        out.copy_(copied, non_blocking=True)
    del copied
    with capturing(graph, torch.cuda.Stream()):
        out.add_(3)
        assert eventually(lambda: alive() is None)
        buffer.free()
    graph.replay()
    assert (values(out), idle.is_pinned()) == ({4}, False)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY, mmap.ACCESS_WRITE])
def test_a_mapped_file_is_copied_or_refused_with_its_mend(host, tmp_path, access):
    (tmp_path / "weights").write_bytes(b"\4" * (8 * MIB))
    with (tmp_path / "weights").open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=access)
    refusal = None
    try:
        _buffer = host.register(mapping)
    except ValueError as error:
        refusal = str(error)
    tensor = torch.frombuffer(mapping, dtype=torch.uint8, offset=1001)
    assert tensor.is_pinned() or (access == mmap.ACCESS_WRITE and "map it read-only" in refusal)
    assert values(tensor.cuda(non_blocking=True)) == {4}


def test_memory_that_another_library_pinned_is_refused(host):
    import cupy

    theirs = cupy.cuda.PinnedMemoryPool().malloc(MIB)
    with pytest.raises(ValueError, match="pinned already"):
        host.register(theirs)


def test_a_writer_gets_what_torch_staged_with_no_wait_in_the_program(host):
    buffer = host.allocate(8 * MIB, shared=True)
    np.frombuffer(buffer, "u1")[:] = 0
    source, staged = on_gpu(8 * MIB).fill_(9), torch.from_dlpack(buffer)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        writer.submit(int).result()
        stall()
        staged.copy_(source, non_blocking=True)
        written = writer.submit(bytes, buffer)
        assert not torch.cuda.current_stream().query()
        assert set(written.result()) == {9}


def test_idle_memory_goes_back_under_a_running_kernel_and_launches_go_on():
    host, out = pinhold.HostAllocator(max_idle=0), on_gpu(MIB)
    busy, other = torch.cuda.Stream(), torch.cuda.Stream()
    array = host.empty(256 * MIB, "u1")
    array[:] = 2
    assert torch.from_numpy(array).is_pinned()
    with torch.cuda.stream(other):
        out.copy_(torch.from_numpy(array[-MIB:]), non_blocking=True).add_(1)
    assert values(out) == {3}
    with torch.cuda.stream(busy):
        for _ in range(12):
            stall()
    del array

    def launch_and_look():
        with torch.cuda.stream(other):
            out.add_(0)
        return host.stats().reserved_bytes == 0

    assert eventually(launch_and_look)
    assert not busy.query()


def test_idle_memory_goes_back_during_a_capture():
    host, out, graph = pinhold.HostAllocator(max_idle=0), on_gpu(9), torch.cuda.CUDAGraph()
    out.fill_(0)
    with capturing(graph, torch.cuda.Stream()):
        host.allocate("64MiB")
        out.fill_(4)
        assert eventually(lambda: host.stats().reserved_bytes == 0)
    graph.replay()
    assert values(out) == {4}
