"""torch on pinhold."""

import ctypes
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pinhold
import pinhold.torch
import pytest
import torch
from gpu_support import on_gpu, pinned, scribble, stall, values
from support import KIB, MIB, PINHOLD, ROOT, in_a_fork, isolated, output_of, run
from torch.utils.data import DataLoader, TensorDataset


def test_training_gives_the_same_losses_as_on_stock_torch():
    program = [ROOT / "examples/train.py", "--steps", 20, "--batch", 16]
    stock = json.loads(output_of(sys.executable, *program))
    done = run(*PINHOLD, "run", "--report", *program)
    assert "cuda): peak pinned" in done.stderr, done.stderr
    ours = json.loads(done.stdout)
    assert ours["losses"] == stock["losses"]
    assert len(set(ours["losses"])) == 20


def test_each_way_to_pin_reaches_pinhold(host):
    before = host.stats().requested_bytes
    tensors = [
        torch.empty(KIB, dtype=torch.uint8, pin_memory=True),
        torch.ones(KIB, dtype=torch.uint8).pin_memory(),
        on_gpu(KIB).to("cpu", non_blocking=True),
    ]
    assert all(tensor.is_pinned() for tensor in tensors)
    assert host.stats().requested_bytes - before == 3 * KIB
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == host.stats().reserved_bytes


@pytest.mark.parametrize("size", [4 * KIB, 4 * MIB])
@pytest.mark.parametrize("part", [lambda t: t, lambda t: torch.from_numpy(t.numpy()[300:])])
def test_a_dropped_source_is_kept_until_it_is_read(host, size, part):
    source = part(pinned(size, 1))
    out = on_gpu(len(source))
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        out.copy_(source, non_blocking=True)
    del source
    scribble(size)
    assert values(out) == {1}
    assert host.stats().stream_held_bytes == 0


def test_an_external_stream_may_be_destroyed_once_its_tensor_is_freed(host):
    import cupy

    theirs, out = cupy.cuda.Stream(non_blocking=True), on_gpu(KIB)
    external = torch.cuda.ExternalStream(theirs.ptr)
    # The bridge tells torch's own streams by their ids.
    assert (external.stream_id % 2, torch.cuda.Stream().stream_id % 2) == (0, 1)
    with torch.cuda.stream(external):
        stall()
        out.copy_(pinned(KIB, 1), non_blocking=True)
    del theirs
    scribble(KIB)
    assert values(out) == {1}
    assert host.stats().held_bytes == 0


def test_many_small_copies_each_deliver_their_own_bytes(host):
    outs, streams = on_gpu(3000 * KIB).view(3000, -1), [torch.cuda.Stream() for _ in range(2)]
    for index, out in enumerate(outs):
        with torch.cuda.stream(streams[index // 50 % 2]):
            torch.cuda._sleep(100_000)
            out.copy_(pinned(KIB, index % 251), non_blocking=True)
    assert [values(out) for out in outs] == [{index % 251} for index in range(3000)]
    assert host.stats().held_bytes == 0


@pytest.mark.parametrize("size", [64 * KIB, MIB])
@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_batches_that_another_thread_pins_each_deliver_their_own_bytes(host, size, stream):
    outs = on_gpu(60 * size).view(60, size)
    with ThreadPoolExecutor(1) as producer, torch.cuda.stream(stream()):
        for index, out in enumerate(outs):
            if index == 30:
                stall()
            # In a list, so that the future cannot keep it.
            batch = producer.submit(lambda value=index: [pinned(size, value)]).result()
            out.copy_(batch.pop(), non_blocking=True)
            if index < 30:
                torch.cuda.synchronize()
    assert [values(out) for out in outs] == [{index} for index in range(60)]
    assert host.stats().held_bytes == 0


@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_threads_on_a_stream_that_is_mostly_idle_deliver_their_own_bytes(host, make_stream):
    size, rounds, stream = 256 * KIB, 250, make_stream()
    outs = on_gpu(4 * rounds * size).view(4, rounds, size)

    def stage(thread):
        with torch.cuda.stream(stream):
            for value, out in enumerate(outs[thread]):
                batch, lags = pinned(size, value), value % 100 == 25 * thread + 20
                if lags:
                    torch.cuda._sleep(20_000_000)
                out.copy_(batch, non_blocking=True)
                if not lags:
                    stream.synchronize()
                del batch

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(stage, range(4)))
    torch.cuda.synchronize()
    assert (outs == torch.arange(rounds, dtype=torch.uint8, device="cuda")[:, None]).all()
    assert host.stats().held_bytes == 0


def test_a_dropped_destination_never_overwrites_the_next_owner():
    source = on_gpu(MIB).fill_(1)
    stall()
    source.to("cpu", non_blocking=True)
    assert [values(tensor) for tensor in scribble(MIB)] == [{0xEE}] * 8


def test_torchs_copies_hold_the_memory_of_a_users_own_allocator():
    own, out = pinhold.HostAllocator(), on_gpu(MIB)
    with own.allocate(MIB) as buffer:
        np.asarray(buffer)[:] = 1
        stall()
        out.copy_(torch.from_dlpack(buffer), non_blocking=True)
    own.empty(MIB, np.uint8)[:] = 2
    assert values(out) == {1}


def test_the_limit_waits_and_then_raises_torchs_error(host):
    host.limit = host.stats().reserved_bytes + 16 * MIB
    outs = [on_gpu(8 * MIB) for _ in range(6)]
    stall()
    for value, out in enumerate(outs):
        out.copy_(pinned(8 * MIB, value), non_blocking=True)
    assert [values(out) for out in outs] == [{value} for value in range(6)]
    with pytest.raises(torch.OutOfMemoryError, match=r"host memory: requested 1\.00 GiB"):
        pinned(2**30, 0)
    host.limit = None
    with pytest.raises(torch.OutOfMemoryError, match="machine or container"):
        pinned(2**50, 0)
    assert pinned(64 * MIB, 1).is_pinned()


def test_emptying_torchs_cache_respects_the_reserve(host):
    host.reserve("64MiB")
    pinned(256 * MIB, 1)
    torch._C._host_emptyCache()
    assert 64 * MIB <= host.stats().reserved_bytes < 128 * MIB


@isolated()
def test_install_starts_no_cuda_so_a_forked_child_can():
    pinhold.torch.install(limit="1GiB", reserve="8MiB")
    count, not_initialized = ctypes.c_int(), 3
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == not_initialized

    def child():
        assert torch.empty(1, pin_memory=True).is_pinned()
        assert pinhold.host().stats().reserved_bytes == 8 * MIB

    in_a_fork(child)


@isolated()
def test_tensors_and_graphs_from_before_the_install_stay_correct():
    early, out, replayed = pinned(MIB, 1), on_gpu(MIB), on_gpu(MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed.copy_(pinned(MIB, 2), non_blocking=True)
    resizable = pinned(1, 0)
    pinhold.torch.install()
    stall()
    out.copy_(early, non_blocking=True)
    del early
    # Resizing takes memory from the allocator that made the tensor.
    resizable.resize_(MIB).fill_(3)
    scribble(MIB)
    graph.replay()
    assert (values(out), values(replayed)) == ({1}, {2})
    second = torch.cuda.CUDAGraph()
    with torch.cuda.graph(second, pool=graph.pool()):
        replayed.copy_(pinned(MIB, 4), non_blocking=True)
    del graph
    second.replay()
    assert values(replayed) == {4}
    del second
    torch._C._host_emptyCache()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_read_a_pinned_dataset_in_joined_and_superseded_segments():
    small = torch.arange(1024).pin_memory()
    large = torch.arange(1024 * KIB).view(1024, -1).pin_memory()
    loader = DataLoader(TensorDataset(small, large), batch_size=64, num_workers=2, pin_memory=True)
    batches = list(loader)
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    for whole, parts in zip((small, large), zip(*batches, strict=True), strict=True):
        assert torch.equal(torch.cat(parts), whole)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_drop_but_not_pin_and_the_parent_is_unharmed(host):
    kept, out = [pinned(KIB, 1)], on_gpu(KIB)
    out.copy_(kept[0], non_blocking=True)

    def child():
        kept.clear()
        host.trim()
        with pytest.raises(RuntimeError, match="forked after CUDA started"):
            torch.empty(KIB, pin_memory=True)

    in_a_fork(child)
    assert values(out.copy_(kept[0])) == {1}


def test_exit_with_live_tensors_graphs_and_threads_is_clean():
    code = """
import threading, time, torch, pinhold, pinhold.torch
pinhold.torch.install()
kept, out = torch.ones(2**20).pin_memory(), torch.empty(2**20, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out.copy_(kept, non_blocking=True)
def churn():
    while True:
        pinhold.host().allocate(4096).record_stream(0)
for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
time.sleep(0.2)
torch.cuda._sleep(500_000_000)
out.copy_(kept, non_blocking=True)
"""
    done = run(sys.executable, "-c", code)
    assert (done.returncode, done.stderr) == (0, "")


def test_figures_are_read_while_unpinning_waits_for_a_kernel(host):
    side, out, array = torch.cuda.Stream(), on_gpu(MIB), torch.ones(MIB, dtype=torch.uint8)
    pins = [host.register(array)]
    with side:
        out.copy_(pinned(MIB, 1), non_blocking=True)
        out[:KIB].copy_(pinned(KIB, 1), non_blocking=True)
        torch.cuda._sleep(200_000_000)
        out.copy_(array, non_blocking=True)
    for _ in range(4):
        stall()
    pins.clear()
    side.synchronize()
    # By now pinhold's thread is unpinning, which waits for the default stream's kernels.
    time.sleep(0.1)
    host.stats(), pinhold.pools(), torch.cuda.host_memory_stats()
    assert not torch.cuda.current_stream().query()
