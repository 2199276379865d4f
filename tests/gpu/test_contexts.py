"""Green contexts, and streams that torch has not made. Each changes its process for good."""

import ctypes
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from gpu_support import (
    SIZE,
    filled,
    load_kernels,
    on_gpu,
    pinned,
    sampled,
    stall,
    unrecorded_copy,
    values,
)
from support import KIB, MIB, under
from torch.cuda.green_contexts import GreenContext


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@contextmanager
def green_context():
    green = GreenContext.create(32, 0)
    green.set_context()
    load_kernels()
    yield
    green.pop_context()


def external_stream(kind):
    """With what keeps it alive."""
    if kind == "green":
        owner = GreenContext.create(32, 0)
        return owner.Stream(), owner
    import cupy

    owner = cupy.cuda.Stream(non_blocking=True)
    return getattr(torch.cuda, kind)(owner.ptr), owner


@under("stock", "device", cases=["ExternalStream", "get_stream_from_external", "green"])
def test_a_late_wait_for_an_external_stream_is_safe(kind):
    load_kernels()
    (side, _owner), third = external_stream(kind), torch.cuda.Stream()
    outs, tensors = [filled(0), filled(0)], [filled(value) for value in range(4)]
    with side:
        torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with side:
        stall()
        outs[0].copy_(tensors[0])
        outs[1].copy_(tensors[2])
    del tensors[::2]
    with third:
        others = [filled(0xEE), filled(0xEE, MIB)]
    # The first is stitched from pages whose own addresses must last.
    others += [on_gpu(2 * SIZE), on_gpu(3 * SIZE)]
    assert [sampled(tensor) for tensor in (*outs, others[0])] == [{0}, {2}, {0xEE}]


@under("device")
def test_old_addresses_end_although_there_is_an_external_stream():
    _stream, _owner = external_stream("ExternalStream")
    rng, live = random.Random(0), [on_gpu(2 * MIB) for _ in range(200)]
    for step in range(5000):
        rng.shuffle(live)
        del live[:40]
        on_gpu(80 * MIB)
        live += [on_gpu(2 * MIB) for _ in range(40)]
        if step % 50 == 0 and (stats := torch.cuda.memory_stats())["num_device_free"]:
            break
    assert stats["num_device_free"] > 0 == stats["num_sync_all_streams"]
    assert stats["reserved_bytes.all.peak"] < 1.2 * stats["allocated_bytes.all.peak"]


WHEN_FULL = pytest.param("another library's, when full", marks=pytest.mark.alone)


@under("stock", "device", cases=["another library's", "green", WHEN_FULL])
def test_a_release_waits_for_a_stream_that_torch_has_never_seen(kind):
    import cupy

    load_kernels()
    out, tensor, driver = filled(0), filled(7), ctypes.CDLL("libcuda.so.1")
    green = GreenContext.create(32, 0)
    stream = cupy.cuda.Stream(non_blocking=True)
    if kind == "green":
        stream = cupy.cuda.ExternalStream(green.Stream().cuda_stream)
    gate = pinned(4, 0)
    torch.cuda.synchronize()
    for size in (1 << 30, 2 * MIB, 256) if "full" in kind else ():
        while not driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)):
            pass
    word = ctypes.c_uint64(gate.data_ptr())
    assert driver.cuStreamWaitValue32_v2(ctypes.c_void_p(stream.ptr), word, 1, 0) == 0
    unrecorded_copy(out, tensor, stream)
    del tensor
    threading.Timer(0.5, gate.numpy().fill, [1]).start()
    torch.cuda.empty_cache()
    assert stream.done
    assert torch.cuda.memory_reserved() == SIZE
    assert values(out) == {7}


@under("stock", "device", cases=["blocking", "non-blocking"])
def test_a_release_spares_another_librarys_capture(kind):
    import cupy

    load_kernels()
    out, source, side = filled(0), filled(7), torch.cuda.Stream()
    stream = cupy.cuda.Stream(non_blocking=kind == "non-blocking")
    with side:
        on_gpu(SIZE)
    torch.cuda.synchronize()
    stream.begin_capture()
    unrecorded_copy(out, source, stream)
    torch.cuda.empty_cache()
    stream.end_capture().launch(stream)
    assert (sampled(out), torch.cuda.memory_stats()["num_device_free"] > 0) == ({7}, True)


@under("stock", "host", "device")
def test_a_pinned_block_waits_for_the_green_context_that_frees_it():
    load_kernels()
    out, source = filled(0, 4 * KIB), pinned(4 * KIB, 1)
    out.copy_(source, non_blocking=True).zero_()
    torch.cuda.synchronize()
    with green_context():
        stall()
        unrecorded_copy(out, source)
        del source
        for _ in range(80):
            time.sleep(0.001)
            pinned(4 * KIB, 2)
    assert values(out) == {1}


@under("stock", "host", "device")
def test_a_copy_in_a_green_context_holds_its_source():
    load_kernels()
    for size in (4 * KIB, 4 * MIB):
        out = filled(0, size)
        [pinned(size, 0) for _ in range(3)]
        with green_context():
            source = pinned(size, 1)
            stall()
            out.copy_(source, non_blocking=True)
            del source
            for _ in range(80):
                time.sleep(0.001)
                pinned(size, 2)
        assert values(out) == {1}
    # The contexts are destroyed by now.
    gc.collect()
    torch._C._host_emptyCache()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0


@under("stock", "device")
def test_a_green_contexts_default_stream_holds_device_memory():
    load_kernels()
    side, outs = torch.cuda.Stream(), [filled(0), filled(0)]
    with side:
        recorded = filled(5)
    own = filled(7)
    torch.cuda.synchronize()
    with green_context():
        stall()
        outs[0].copy_(recorded)
        outs[1].copy_(own)
        recorded.record_stream(torch.cuda.current_stream())
        del recorded, own
        with side:
            others = [filled(0xEE) for _ in range(3)]
    assert [sampled(tensor) for tensor in (*outs, others[0])] == [{5}, {7}, {0xEE}]


@under("stock", "device")
def test_a_green_context_that_only_launches_is_waited_for():
    load_kernels()
    out, tensor, green = filled(0), filled(7), GreenContext.create(32, 0)
    torch.cuda.synchronize()

    def launch(source):
        green.set_context()
        torch.cuda._sleep(1)
        stall()
        out.copy_(source.pop())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch, [tensor]).result()
        del tensor
        small = [filled(0xEE, MIB) for _ in range(16)]
        thread.submit(green.pop_context).result()
    assert (sampled(out), sampled(small[0])) == ({7}, {0xEE})


@under("stock", "device")
def test_a_threads_context_stays_as_it_was():
    torch.cuda.synchronize()
    primary, green = current_context(), GreenContext.create(32, 0)

    def allocate_in_green_context():
        green.set_context()
        before = current_context()
        on_gpu(8), on_gpu(SIZE), pinned(MIB, 0)
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
        assert current_context() == before != primary
        green.pop_context()

    def allocate_with_no_context():
        return on_gpu(8), current_context()

    allocate_in_green_context()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(allocate_with_no_context).result()[1] == primary
