"""The bridge, driven through at::getHostAllocator on the cpu backend."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import pinhold
import pinhold.torch
import pytest
import torch
from pinhold import _native
from probe import ALWAYS, installed_probe
from support import KIB, MIB, in_a_fork, isolated, stderr_of_c

on_cpu = isolated(PINHOLD_BACKEND="cpu")
needs_graph_pools = pytest.mark.torch("2.11")


def filled(probe, size, value):
    block = probe.allocate(size)
    ctypes.memset(probe.address(block), value, size)
    return block


def queue_copy(probe, stream, address, size):
    out = _native.GpuBuffer(size)
    stream.copy(out, address, size, True)
    assert probe.record_event(address, stream.handle())
    return out


@on_cpu
def test_install_is_reported_and_can_be_repeated():
    assert pinhold.torch.status().reason == "install() has not been called"
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: pinhold.torch.install(), range(4)))
    probe = installed_probe(limit="64MiB", reserve="32MiB")
    assert pinhold.torch.status() == pinhold.torch.Status(installed=True, backend=None)
    probe.allocate(KIB)
    assert pinhold.torch.install()
    assert pinhold.torch.status().backend == "cpu"
    assert (pinhold.host().limit, pinhold.host().stats().requested_bytes) == (64 * MIB, KIB)
    with pytest.raises(ValueError, match="does not fit in the limit"):
        pinhold.torch.install(limit="8MiB")
    pinhold.torch.install(limit="8MiB", reserve=0)
    assert pinhold.host().limit == 8 * MIB
    assert probe.address(probe.allocate(0)) is None


@on_cpu
def test_record_event_holds_by_any_address_in_any_allocator():
    probe, stream = installed_probe(), _native.Gpu.default().stream()
    block, own = filled(probe, 4 * KIB, 1), pinhold.HostAllocator()
    array = own.empty(KIB, "u1")
    array[:] = 1
    outs = [
        queue_copy(probe, stream, a, 100) for a in (probe.address(block) + 9, array.ctypes.data)
    ]
    probe.release(block)
    del array
    filled(probe, 4 * KIB, 2)
    own.empty(KIB, "u1")[:] = 2
    stream.synchronize()
    assert [out.read() for out in outs] == [b"\1" * 100] * 2
    assert pinhold.host().stats().held_bytes == 0
    assert not probe.record_event(torch.zeros(1).data_ptr(), stream.handle())


@needs_graph_pools
@on_cpu
def test_a_captured_block_is_kept_past_its_pool_and_the_cache():
    probe, stream = installed_probe(), _native.Gpu.default().stream()
    assert probe.begin_pool(1, 0, ALWAYS)
    graph, block = stream.begin_capture(), filled(probe, KIB, 1)
    out = queue_copy(probe, stream, probe.address(block), KIB)
    probe.release(block)
    graph.end_capture()
    assert probe.end_pool(1, 0)
    assert probe.release_pool(1, 0)
    torch._C._host_emptyCache()
    filled(probe, KIB, 2)
    graph.replay()
    assert out.read() == b"\1" * KIB


def rows():
    return {p.id: (p.use_count, p.recording, p.stats.requested_bytes) for p in pinhold.pools()}


@needs_graph_pools
@on_cpu
def test_begin_end_and_release_route_by_the_filter_and_count_uses():
    probe, accepting = installed_probe(), ctypes.c_bool(True)
    assert probe.begin_pool(0, 7, ctypes.pointer(accepting))
    inside = probe.allocate(1)
    accepting.value = False
    probe.allocate(10)
    assert not probe.begin_pool(0, 7, ALWAYS)
    assert b"(0, 7) is already recording" in probe.last_failure()
    assert rows() == {(0, 0): (1, False, 10), (0, 7): (1, True, 1)}

    assert probe.end_pool(0, 7)
    assert probe.begin_pool(0, 7, ALWAYS)
    assert probe.end_pool(0, 7)
    probe.allocate(100)
    assert rows() == {(0, 0): (1, False, 110), (0, 7): (2, False, 1)}
    for pool in [(0, 7)] * 3 + [(5, 0), (0, 0)]:
        assert probe.release_pool(*pool)
    assert rows()[0, 7] == (0, False, 1)
    probe.release(inside)
    assert rows() == {(0, 0): (1, False, 110)}


@on_cpu
def test_torch_allocates_from_a_named_pool():
    probe, pool = installed_probe(), pinhold.host().create_pool("loader", "1MiB")
    with pool.use():
        assert probe.allocate(MIB)
        assert probe.allocate(1) is None
    assert re.match(b'OutOfMemoryError: .*the pool "loader"', probe.last_failure())
    assert probe.allocate(1)
    assert pool.stats().requested_bytes == MIB


@on_cpu
def test_a_pageable_pointer_never_fails_and_warns_once_in_a_capture():
    probe, stream, pageable = installed_probe(), _native.Gpu.default().stream(), torch.zeros(1)

    def warnings():
        with stderr_of_c() as read:
            for _ in range(3):
                assert not probe.record_event(pageable.data_ptr(), stream.handle())
            return read().count("host memory that is pageable")

    assert warnings() == 0
    graph = stream.begin_capture()
    assert warnings() == 1
    graph.end_capture()


@pytest.mark.torch("2.10")
@on_cpu
def test_torchs_stats_and_cache_emptying_keep_their_meanings():
    probe, stream = installed_probe(reserve="4MiB"), _native.Gpu.default().stream()

    def stats():
        return torch._C._cuda_hostMemoryStats()

    small, large = probe.allocate(KIB), probe.allocate(64 * MIB)
    queue_copy(probe, stream, probe.address(small), KIB)
    probe.release(small)
    probe.release(large)
    both = 64 * MIB + KIB
    expected = {"current": KIB, "peak": both, "allocated": both, "freed": 64 * MIB}
    assert stats()["active_bytes"] == expected
    assert stats()["allocated_bytes"]["current"] == pinhold.host().stats().reserved_bytes >= both
    stream.synchronize()
    torch._C._host_emptyCache()
    assert stats()["active_requests"] == {"current": 0, "peak": 2, "allocated": 2, "freed": 2}
    assert stats()["allocated_bytes"]["current"] == 4 * MIB
    assert (stats()["num_host_alloc"], stats()["num_host_free"]) == (2, 1)
    assert (stats()["host_alloc_time"]["count"], stats()["host_free_time"]["count"]) == (2, 1)
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    expected = {"current": 4 * MIB, "peak": 4 * MIB, "allocated": 0, "freed": 0}
    assert stats()["allocated_bytes"] == expected


@on_cpu
def test_out_of_memory_is_torchs_error_and_the_allocator_goes_on():
    probe = installed_probe(limit="8MiB")
    for size in (9 * MIB, 2**63, 2**64 - 1):
        assert probe.allocate(size) is None
        assert probe.last_failure().startswith(b"OutOfMemoryError: pinhold is out of pinned host")
    assert probe.allocate(8 * MIB)


@on_cpu
def test_a_forked_child_leaves_the_parents_blocks_alone():
    probe = installed_probe()
    block = filled(probe, KIB, 1)

    def child():
        probe.release(block)
        torch._C._host_emptyCache()
        filled(probe, KIB, 2)

    in_a_fork(child)
    assert ctypes.string_at(probe.address(block), KIB) == b"\1" * KIB
