"""Double and foreign frees, and sizes near 2^63, at every way in."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pinhold
import pytest
from c_support import entry_points, pool_entry_points
from fault_support import device_bytes, is_empty, world_of_one
from support import KIB, MIB, PINHOLD, filled, isolated, run, stderr_of_c

# Each side of where a signed word overflows, and where rounding up overflows an unsigned one.
HUGE = [2**62, 2**63 - 2 * MIB, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2 * MIB, 2**64 - 1, 2**64]


@isolated()
def test_a_foreign_free_is_named_and_frees_nothing():
    malloc, free = entry_points()
    small, large = malloc(KIB, 0, None), malloc(5 * MIB, 0, None)
    host, pageable = pinhold.HostAllocator(), ctypes.create_string_buffer(64)
    with world_of_one() as world, stderr_of_c() as errors:
        pinned, symmetric = host.allocate(KIB), world.allocate(KIB)
        inside = [small + 1, small + 512, large + 512, large + 2 * MIB, large + 5 * MIB - 1]
        foreign = [pinned.ptr, symmetric.ptr, ctypes.addressof(pageable), 1, *HUGE[:-1]]
        for stray in inside + foreign:
            free(stray)
            assert f"ignores {stray:#x}:" in errors().splitlines()[-1]
        assert host.stats().requested_bytes == world.stats().requested_bytes == KIB
    assert device_bytes() == KIB + 5 * MIB
    assert not {small, large} & {malloc(size, 0, None) for size in (KIB, 5 * MIB)}


@isolated()
def test_racing_double_frees_give_a_block_to_one_next_owner():
    for malloc, free, *_pool in (entry_points(), pool_entry_points()):
        kept = malloc(KIB, 0, None)
        blocks = [malloc(size, 0, None) for size in (KIB, 2 * MIB) * 20]
        with stderr_of_c() as errors, ThreadPoolExecutor(2) as threads:
            list(threads.map(free, sorted(blocks * 2)))
            assert all(f"ignores {block:#x}:" in errors() for block in blocks)
        assert device_bytes() == KIB
        again = {malloc(size, 0, None) for size in (KIB, 2 * MIB) * 40}
        assert len(again - {kept, None}) == 80
        for block in (kept, *again):
            free(block)
        assert device_bytes() == 0


@isolated(PINHOLD_BACKEND="cpu")
def test_a_foreign_free_before_any_malloc_is_named():
    _, free = entry_points()
    with stderr_of_c() as errors:
        free(0x1000)
        assert "ignores 0x1000" in errors()


@pytest.mark.parametrize("limit", [None, 8 * MIB, 2**63 - 1, 2**63, 2**64 - 2])
def test_a_huge_request_is_refused_under_any_limit(limit):
    host = pinhold.HostAllocator(limit, max_idle=limit)
    pool, kept = host.create_pool("bounded", limit), filled(host, KIB, 1)
    assert (host.limit, host.max_idle, pool.limit) == (limit,) * 3
    before = host.stats()

    def in_the_pool(size):
        with pool.use():
            host.allocate(size)

    for size in HUGE:
        for request in (
            host.allocate,
            in_the_pool,
            lambda size: host.allocate(size, shared=True),
            lambda size: host.empty((2, size // 2), "u1"),
        ):
            with pytest.raises(pinhold.OutOfMemoryError, match=r"requested \d+\.00 EiB"):
                request(size)
        is_over = limit is not None and min(size, 2**64 - 1) > limit
        with pytest.raises(ValueError if is_over else pinhold.OutOfMemoryError, match="EiB"):
            host.reserve(size)
    assert host.stats() == before
    in_the_pool(3 * MIB)
    assert (kept == 1).all()
    del kept
    assert is_empty(host)


@pytest.mark.parametrize("size", HUGE[:3])
def test_a_huge_view_is_not_registered(host, size):
    array = np.zeros(KIB, "u1")
    with pytest.raises(ValueError, match=r"not in this process's memory|not mapped"):
        host.register(np.lib.stride_tricks.as_strided(array, (size,)))
    host.register(array).free()
    assert is_empty(host)


@isolated()
def test_a_huge_request_for_device_or_symmetric_memory_is_refused():
    for malloc, free, *_pool in (entry_points(), pool_entry_points()):
        for size in HUGE[:-1]:
            with stderr_of_c() as errors:
                # The same complaint is not printed twice running.
                malloc(8, -1, None)
                assert malloc(size, 0, None) is None
                assert ("out of memory" if size < 2**63 else "negative") in errors()
        block = malloc(KIB, 0, None)
        assert device_bytes() == KIB
        free(block)
        assert device_bytes() == 0
    with world_of_one() as world:
        for size in HUGE:
            with pytest.raises(pinhold.OutOfMemoryError, match=r"requested \d+\.00 EiB"):
                world.allocate(size)
        assert world.stats().reserved_bytes == 0
        assert world.allocate(KIB).nbytes == KIB


def test_a_huge_reserve_is_refused_by_the_command_line():
    done = run(*PINHOLD, "run", "--limit", 2**63 - 1, "--reserve", 2**63, "--", "/no/program")
    assert (done.returncode, "a reserve of 8.00 EiB does not fit" in done.stderr) == (2, True)
