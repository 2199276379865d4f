"""Holds, as a user's test sees them on the simulated GPU."""

import numpy as np
import pinhold
import pytest
import torch
from pinhold.testing import SimulatedGpu
from support import KIB, MIB, filled


@pytest.mark.parametrize("size", [KIB, 4 * MIB])
def test_a_freed_block_is_kept_until_its_copy_has_run(gpu, simulated, size):
    stream, out = gpu.stream(), gpu.buffer(size)
    stream.copy(out, filled(simulated, size, 1))
    filled(simulated, size, 2)
    assert (out.read(), simulated.stats().held_bytes) == (bytes(size), size)
    stream.synchronize()
    assert (out.read(), simulated.stats().held_bytes) == (b"\1" * size, 0)


def test_refilling_early_shows_and_waiting_mends_it(gpu, simulated):
    stream, out, buffer = gpu.stream(), gpu.buffer(1), simulated.allocate(1)
    memoryview(buffer)[0] = 1
    stream.copy(out, buffer)
    memoryview(buffer)[0] = 2
    assert not buffer.is_idle()
    buffer.wait()
    memoryview(buffer)[0] = 3
    assert (buffer.is_idle(), out.read()) == (True, b"\2")


def test_a_copy_to_the_host_never_lands_in_the_next_owners_bytes(gpu, simulated):
    stream, device, back = gpu.stream(), gpu.buffer(KIB), filled(simulated, KIB, 0)
    stream.copy(device, filled(simulated, KIB, 1))
    stream.copy(filled(simulated, KIB, 0), device)
    stream.copy(back, device)
    others = [filled(simulated, KIB, 2) for _ in range(4)]
    stream.synchronize()
    assert (back == 1).all()
    assert (np.array(others) == 2).all()


@pytest.mark.parametrize(
    "part", [lambda a: a[8:], lambda a: a[::-3], lambda a: torch.from_numpy(a)[-1], memoryview]
)
def test_any_view_records_its_whole_block(gpu, simulated, part):
    stream = gpu.stream()
    stream.copy(gpu.buffer(1), other := simulated.allocate(1))
    simulated.record_stream(part(simulated.empty(MIB, np.uint8)), stream)
    assert simulated.stats().stream_held_bytes == MIB
    assert not other.is_idle()


def test_the_limit_waits_for_copies(gpu):
    host, stream = pinhold.HostAllocator("2MiB", backend=gpu), gpu.stream()
    outs = [gpu.buffer(MIB) for _ in range(8)]
    for value, out in enumerate(outs):
        stream.copy(out, filled(host, MIB, value))
    stream.synchronize()
    assert [set(out.read()) for out in outs] == [{value} for value in range(8)]
    assert host.stats().peak_reserved_bytes == 2 * MIB


def test_a_graph_holds_its_block_until_destroyed(gpu, simulated):
    stream, out, source = gpu.stream(), gpu.buffer(KIB), filled(simulated, KIB, 1)
    with stream.capture() as graph:
        stream.copy(out, source)
    del source
    filled(simulated, KIB, 2)
    graph.replay()
    assert (out.read(), simulated.stats().graph_held_bytes) == (b"\1" * KIB, KIB)
    graph.destroy()
    assert simulated.stats().held_bytes == 0
    with pytest.raises(pinhold.CaptureError, match="destroyed"):
        graph.replay()


def test_a_capture_that_raises_leaves_no_hold(gpu, simulated):
    stream = gpu.stream()

    def capture_badly():
        with stream.capture():
            stream.copy(gpu.buffer(1), simulated.allocate(1))
            stream.synchronize()

    with pytest.raises(pinhold.CaptureError, match="cannot be synchronized"):
        capture_badly()
    stream.synchronize()
    assert simulated.stats().held_bytes == 0


def test_a_bad_copy_is_refused(gpu, simulated):
    stream, out, array = gpu.stream(), gpu.buffer(8), simulated.empty(16, np.uint8)
    for source, cause in [(array, "larger"), (array[::2], "contiguous"), (b"x", "not pinned")]:
        with pytest.raises(ValueError, match=cause):
            stream.copy(out, source)
    with pytest.raises(TypeError, match="exactly one side"):
        stream.copy(array, array)
    with pytest.raises(pinhold.DriverError, match="not of this allocator's"):
        simulated.record_stream(array, SimulatedGpu().stream())
