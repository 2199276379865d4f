"""What the driver, kernels and the OS make of pinhold's memory."""

import sys
from pathlib import Path

import numpy as np
import pinhold
import pytest
import torch
from gpu_support import on_gpu, pinned, stall, values
from support import KIB, MIB, ROOT, isolated, output_of, proc_bytes


def check_kernels_can_read(array):
    import cupy
    from cuda.bindings import runtime

    array[:] = np.arange(len(array)) % 251
    assert torch.from_numpy(array).is_pinned()
    for offset in (0, 100, len(array) - 7):
        status, pointer = runtime.cudaHostGetDevicePointer(array.ctypes.data + offset, 0)
        assert (int(status), pointer) == (0, array.ctypes.data + offset)
    memory = cupy.cuda.UnownedMemory(array.ctypes.data, len(array), array, 0)
    mapped = cupy.ndarray(array.shape, np.uint8, cupy.cuda.MemoryPointer(memory, 0))
    assert ((mapped + 1).get() == array + 1).all()


def test_kernels_read_small_joined_and_superseded_blocks(host):
    first, second = host.empty(KIB, np.uint8), host.empty(5 * KIB, np.uint8)
    joined = host.empty(7 * MIB, np.uint8)
    for array in (first, second, joined):
        check_kernels_can_read(array)
    del joined, array
    assert host.trim() > 0
    check_kernels_can_read(second)


def test_kernels_read_a_stitch_after_the_rest_of_its_segment_is_gone(host):
    host.allocate(512 * MIB)
    survivor = host.empty(5 * MIB, np.uint8)
    check_kernels_can_read(survivor)
    assert host.trim() == 496 * MIB
    check_kernels_can_read(survivor)


def test_kernels_read_blocks_that_begin_in_another_segments_page(host):
    arrays = [host.empty(9 * MIB, np.uint8) for _ in range(20)]
    assert host.stats().reserved_bytes < 20 * 10 * MIB - 8 * MIB
    del arrays[::2]
    host.trim()
    for array in arrays:
        check_kernels_can_read(array)


@isolated(PINHOLD_HUGE_PAGES=0)
def test_kernels_read_small_pages_and_the_drivers_own_memory():
    import resource

    host = pinhold.HostAllocator(backend="cuda")
    small_pages = host.empty(4 * MIB, np.uint8)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    fall_back = [host.empty(size, np.uint8) for size in (KIB, KIB, 5 * MIB)]
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert Path("/proc/self/maps").read_text().count("memfd:pinhold") == 1
    torch.zeros(1, device="cuda").cpu().pin_memory()
    for array in (small_pages, *fall_back):
        check_kernels_can_read(array)


def test_pages_prefer_the_gpus_numa_node(host):
    node = pinhold._native.survey()[1][0]["numa_node"]
    buffer = host.allocate(64 * MIB)
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    ours = [line for line in lines if "memfd:pinhold" in line]
    assert any(line.startswith(f"{buffer.ptr:x} prefer:{node} ") for line in ours), ours


@pytest.mark.alone
def test_joined_pages_are_resident_once_and_trim_frees_them(host):
    def grown():
        return proc_bytes("/proc/meminfo", "Shmem:"), proc_bytes("/proc/self/status", "RssShmem")

    before = np.array(grown())
    for size in (100, 200, 300, 400):
        pinned(size * MIB, 1)
    assert np.array(grown()) - before == pytest.approx([400 * MIB] * 2, abs=16 * MIB)
    host.trim()
    assert np.array(grown()) - before == pytest.approx([0, 0], abs=16 * MIB)


def test_growing_joining_and_freeing_wait_for_no_kernel(host):
    out, busy = on_gpu(MIB), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        for _ in range(4):
            stall()
    for size in (KIB, 3 * MIB, 20 * MIB, 100 * MIB, 5 * MIB):
        out[:KIB].copy_(pinned(size, 1)[:KIB], non_blocking=True)
        torch.cuda.current_stream().synchronize()
    assert not busy.query()


def streams():
    import cuda.core
    import cupy

    device = cuda.core.Device()
    device.set_current()
    core, side, theirs = (
        device.create_stream(),
        torch.cuda.Stream(),
        cupy.cuda.Stream(non_blocking=True),
    )
    return [
        (torch.cuda.default_stream(), 0),
        (torch.accelerator.current_stream(), 0),
        (side, side.cuda_stream),
        (side.cuda_stream, side.cuda_stream),
        (theirs, theirs.ptr),
        (cupy.cuda.Stream.null, 0),
        (core, int(core.handle)),
        (core.handle, int(core.handle)),
    ]


def test_every_librarys_stream_is_understood(host):
    out = on_gpu(MIB)
    for value, (stream, handle) in enumerate(streams()):
        buffer = host.allocate(MIB)
        np.asarray(buffer)[:] = value
        same = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(same):
            torch.cuda._sleep(200_000_000)
        copy_unannounced(out, buffer, handle)
        buffer.record_stream(stream)
        assert not buffer.is_idle(), stream
        buffer.wait()
        np.asarray(buffer)[:] = 99
        assert values(out) == {value}


def copy_unannounced(out, buffer, handle):
    import cupy

    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(out.data_ptr(), buffer.ptr, len(buffer), runtime.memcpyDefault, handle)


def test_a_stream_may_be_destroyed_before_its_buffer_is_freed(host):
    import cupy

    stream, out = cupy.cuda.Stream(non_blocking=True), cupy.empty(MIB, np.uint8)
    array = host.empty(MIB, np.uint8)
    array[:] = 1
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stall()
    out.set(array, stream)
    host.record_stream(array[8:], stream)
    del stream, array
    host.empty(MIB, np.uint8)[:] = 2
    torch.cuda.synchronize()
    assert (out.get() == 1).all()


def test_a_number_that_is_no_stream_is_refused(host):
    with pytest.raises(pinhold.DriverError, match="not the handle of a CUDA stream"):
        host.allocate(1).record_stream(7)


def test_a_signal_ends_a_wait(host):
    import signal

    buffer = host.allocate(1)
    for _ in range(3):
        stall()
    buffer.record_stream(torch.cuda.current_stream())
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timeout, _ = signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            buffer.wait()
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, timeout)
    assert not buffer.is_idle()


def test_the_staging_example_uses_the_gpu():
    assert "backend: cuda" in output_of(sys.executable, ROOT / "examples/staging.py")
