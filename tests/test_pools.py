"""Named pools and the registry."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pinhold
import pytest
from support import KIB, MIB, filled, in_a_fork, isolated


def family(pool):
    """The snapshot of the pools of `pool`'s allocator, by name."""
    everything = pinhold.snapshot()
    [allocator] = [row["allocator"] for row in everything if row["id"] == pool.id]
    return {row["name"]: row for row in everything if row["allocator"] == allocator}


def test_the_innermost_scope_wins_on_its_own_thread(host):
    outer, inner, kept = host.create_pool("outer"), host.create_pool("inner"), []
    with outer.use() as entered, ThreadPoolExecutor(1) as other:
        kept.append(host.allocate(1))
        with inner.use():
            kept.append(host.empty(10, "u1"))
            kept.append(other.submit(host.allocate, 100).result())
        with pytest.raises(KeyError), inner.use():
            raise KeyError
        kept.append(host.allocate(1000))
    kept.append(host.allocate(10_000))
    requested = {name: row["stats"]["requested_bytes"] for name, row in family(outer).items()}
    assert requested == {"default": 10_100, "outer": 1001, "inner": 10}
    assert (entered, host.stats().requested_bytes) == (outer, 11_111)


def test_a_pool_keeps_its_memory_until_trimmed(host):
    pool = host.create_pool("staging")
    with pool.use():
        first = host.allocate(8 * MIB).ptr
    assert host.allocate(8 * MIB).ptr != first
    with pool.use():
        assert host.allocate(8 * MIB).ptr == first
    assert (pool.stats().reserved_bytes, pool.stats().driver_allocations) == (8 * MIB, 1)
    assert (pool.trim(), pool.trim()) == (8 * MIB, 0)
    assert (pool.stats().reserved_bytes, host.stats().reserved_bytes) == (0, 8 * MIB)


def test_a_pools_limit_is_named_and_can_be_changed(host):
    pool = host.create_pool("kv", limit="2MiB")
    with pool.use():
        kept = host.allocate(MIB)
        with pytest.raises(pinhold.OutOfMemoryError, match='the pool "kv"'):
            host.allocate(MIB + 1)
        pool.limit = None
        host.allocate(4 * MIB)
    pool.limit = MIB
    assert (pool.limit, pool.stats().reserved_bytes) == (MIB, kept.nbytes)
    assert repr(pool) == "<pinhold.Pool 'kv': limit 1.00 MiB>"


def test_closing_keeps_buffers_valid_and_frees_the_name(gpu, simulated):
    pool, stream, out = simulated.create_pool("old"), gpu.stream(), gpu.buffer(KIB)
    with pool.use():
        array = filled(simulated, KIB, 1)
        pool.close()
        with pytest.raises(pinhold.StaleHandleError, match='"old" has been closed'):
            simulated.allocate(1)
    pool.close()
    with pytest.raises(pinhold.StaleHandleError, match="closed"), pool.use():
        pass
    stream.copy(out, array)
    del array
    with simulated.create_pool("old").use():
        filled(simulated, KIB, 2)
    stream.synchronize()
    assert out.read() == b"\1" * KIB
    assert pool.id not in [info.id for info in pinhold.pools()]


def test_a_bad_pool_is_refused(host):
    pool = host.create_pool("taken")
    for name, cause in [(pool.name, 'named "taken"'), ("default", '"default"'), (" ", "empty")]:
        with pytest.raises(ValueError, match=cause):
            host.create_pool(name)
    with pytest.raises(TypeError, match="must be text"):
        host.create_pool(1)
    with pytest.raises(ValueError, match="limit"):
        host.create_pool("new", limit="lots")
    assert list(family(pool)) == ["default", "taken"]


def test_a_snapshot_says_which_hold_keeps_each_byte(gpu, simulated):
    pool, stream, out = simulated.create_pool("mixed"), gpu.stream(), gpu.buffer(MIB)
    with pool.use():
        owned, copied, captured, idle = (simulated.allocate(n * 4 * KIB) for n in (1, 2, 4, 8))
    with stream.capture() as graph:
        stream.copy(out, captured)
    for buffer in (owned, copied, captured):
        stream.copy(out, buffer)
    holds = {owned.ptr: ["owner", "stream"], copied.ptr: ["stream"]}
    holds[captured.ptr] = ["graph", "stream"]
    del copied, captured, idle, buffer

    row = json.loads(json.dumps(family(pool)))["mixed"]
    assert {block["address"]: block["holds"] for block in row["blocks"]} == holds
    expected = {"owner": 4 * KIB, "stream": 8 * KIB, "graph": 16 * KIB, "idle": 32 * KIB}
    assert row["bytes_by_hold"] == expected
    parts = sum(sum(row["bytes_by_hold"].values()) for row in family(pool).values())
    assert parts == simulated.stats().reserved_bytes
    graph.destroy()
    stream.synchronize()
    assert family(pool)["mixed"]["bytes_by_hold"]["idle"] == 56 * KIB


@isolated(PINHOLD_BACKEND="cpu")
def test_the_registry_owns_nothing_and_starts_no_driver():
    assert pinhold.pools() == []
    host = pinhold.HostAllocator("1GiB")
    pool = host.create_pool("one", "1MiB")
    with pool.use():
        rows = [(p.name, p.role, p.kind, p.use_count, p.limit) for p in pinhold.pools()]
    assert rows == [("default", "default", "host", 1, 2**30), ("one", "named", "host", 2, MIB)]
    assert "not started" in repr(host)
    with pool.use():
        host.allocate(1)
    del host, pool
    gc.collect()
    assert pinhold.pools() == []


@isolated(PINHOLD_BACKEND="cpu")
def test_a_forked_child_has_the_pool_empty():
    host = pinhold.HostAllocator()
    pool = host.create_pool("inherited", "1MiB")

    def child():
        assert pool.stats().reserved_bytes == 0
        own = filled(host, MIB, 2)
        assert family(pool)["inherited"]["stats"]["requested_bytes"] == len(own)
        pool.close()

    with pool.use():
        array = filled(host, MIB, 1)
        in_a_fork(child)
    assert ((array == 1).all(), pool.stats().requested_bytes) == (True, MIB)
