"""Streams that are destroyed while they hold memory."""

import numpy as np
import pinhold
import pytest
from c_support import entry_points
from fault_support import device_bytes, is_empty, stamped, ways_to_pin, world_of_one
from pinhold import _native
from support import KIB, MIB, eventually, filled, isolated, stderr_of_c


@pytest.mark.parametrize("way", ["plain", "pool", "shared", "register"])
@pytest.mark.parametrize("size", [KIB, 2 * MIB])
def test_a_copy_holds_its_block_after_its_stream_is_destroyed(gpu, simulated, way, size):
    pin, stream, out = ways_to_pin(simulated)[way], gpu.stream(), gpu.buffer(size)
    buffer = stamped(pin(size), 1)
    stream.copy(out, buffer)
    del stream, buffer
    for _ in range(4):
        stamped(pin(size), 0xEE)
    simulated.trim()
    assert (simulated.stats().stream_held_bytes, set(out.read())) == (size, {0})
    # This fits only once the copy has run.
    simulated.limit = 4 * MIB
    filled(simulated, 4 * MIB, 0xEE)
    assert set(out.read()) == {1}
    assert is_empty(simulated)


def test_a_live_buffer_can_wait_for_a_destroyed_stream(gpu, simulated):
    stream, out, buffer = gpu.stream(), gpu.buffer(KIB), stamped(simulated.allocate(KIB), 1)
    stream.copy(out, buffer)
    del stream
    assert not buffer.is_idle()
    buffer.wait()
    assert (buffer.is_idle(), set(out.read())) == (True, {1})


def test_a_graph_outlives_the_stream_that_captured_it(gpu, simulated):
    stream, out = gpu.stream(), gpu.buffer(KIB)
    with stream.capture() as graph:
        stream.copy(out, filled(simulated, KIB, 1))
    del stream
    filled(simulated, KIB, 0xEE)
    graph.replay()
    assert set(out.read()) == {1}
    graph.destroy()
    assert is_empty(simulated)


def test_the_handle_of_a_destroyed_simulated_stream_is_refused(gpu, simulated):
    _, handle = gpu.stream().__cuda_stream__()
    with world_of_one(backend=gpu) as world:
        for allocate in (*ways_to_pin(simulated).values(), world.allocate):
            with allocate(KIB) as buffer, pytest.raises(pinhold.DriverError, match="stream"):
                buffer.record_stream(handle)
        assert eventually(lambda: world.stats().held_bytes == 0)
    assert is_empty(simulated)


@isolated(PINHOLD_BACKEND="cpu")
def test_device_memory_that_is_cached_for_a_destroyed_stream_is_not_lost():
    (malloc, free), stream = entry_points(), _native.Gpu.default().stream()
    most, handle = _native.DevicePool.device_bytes(0) * 3 // 5, stream.handle()
    block = malloc(most, 0, handle)
    del stream
    with stderr_of_c() as errors:
        free(block)
        assert (device_bytes(), errors()) == (0, "")
        assert malloc(most, 0, None)
        assert malloc(KIB, 0, handle) is None
        assert "stream" in errors()


@pytest.mark.kernels
@pytest.mark.parametrize("way", ["pool", "shared", "register"])
def test_a_real_stream_may_be_destroyed_with_its_copy_queued(host, way):
    import cupy
    import torch
    from gpu_support import stall

    pin, out = ways_to_pin(host)[way], cupy.empty(MIB, np.uint8)
    stream, buffer = cupy.cuda.Stream(non_blocking=True), stamped(pin(MIB), 1)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stall()
    out.set(np.frombuffer(buffer, "u1"), stream)
    buffer.record_stream(stream)
    del stream, buffer
    stamped(pin(MIB), 0xEE)
    torch.cuda.synchronize()
    assert (out.get() == 1).all()
    assert eventually(lambda: is_empty(host))


def test_a_destroyed_simulated_stream_is_called_destroyed():
    gpu = pinhold.testing.SimulatedGpu()
    _, handle = gpu.stream().__cuda_stream__()
    with pytest.raises(pinhold.DriverError, match="destroyed"):
        pinhold.HostAllocator(backend=gpu).allocate(1).record_stream(handle)
