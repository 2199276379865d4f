"""`pinhold.torch.mem_pool`."""

import gc
from unittest.mock import Mock

import pinhold
import pytest
import torch
from gpu_support import on_gpu, pool_of, stall, values
from pinhold.torch import deregister_pool, mem_pool, register_pool
from support import MIB, eventually


def listed(name):
    return next((pool for pool in pinhold.pools() if pool.name == name), None)


def reserved(name):
    return listed(name).stats.reserved_bytes


def test_pools_coexist_and_nest():
    outer, inner = mem_pool("outer"), mem_pool("inner", limit="50%")
    with torch.cuda.use_mem_pool(outer):
        first = on_gpu(30 * MIB)
        with torch.cuda.use_mem_pool(inner):
            second, nothing = on_gpu(40 * MIB), on_gpu(0)
        third = on_gpu(12 * MIB)
    assert [pool_of(tensor) for tensor in (first, second, third)] == [outer.id, inner.id, outer.id]
    assert (reserved("outer"), reserved("inner"), len(nothing)) == (42 * MIB, 40 * MIB, 0)
    info = listed("inner")
    assert (info.id, info.kind, info.device, info.role) == (inner.id, "device", 0, "named")
    assert info.limit == torch.cuda.mem_get_info()[1] // 2


def test_the_limit_is_an_out_of_memory_error_that_is_explained(capfd):
    pool = mem_pool("bounded", limit="64MiB")
    with torch.cuda.use_mem_pool(pool):
        kept = on_gpu(40 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(40 * MIB)
        assert pool_of(on_gpu(20 * MIB)) == pool_of(kept) == pool.id
    assert capfd.readouterr().err.count('"bounded" has 40.00 MiB, and a limit of 64.00 MiB') == 1


def test_the_cause_is_printed_once_though_the_free_memory_changes(capfd):
    pool, others = mem_pool("tight", limit="8MiB"), []
    for _ in range(2):
        others.append(on_gpu(64 * MIB))
        with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
            on_gpu(40 * MIB)
    assert capfd.readouterr().err.count("a limit of 8.00 MiB") == 1


def test_a_tensor_outlives_its_pool():
    pool = mem_pool("short")
    with torch.cuda.use_mem_pool(pool):
        kept, dropped = on_gpu(30 * MIB), on_gpu(40 * MIB)
    del dropped, pool
    assert (reserved("short"), listed("short").use_count) == (30 * MIB, 0)
    assert mem_pool("short").id != pool_of(kept)
    del kept
    torch.cuda.empty_cache()
    assert listed("short") is None


def test_entry_points_are_limited_and_used_again():
    pools = [mem_pool(f"pool {number}") for number in range(256)]
    with pytest.raises(pinhold.PinholdError, match="256 pools"):
        mem_pool("one more")
    pools[100] = None
    pools[100] = mem_pool("one more")
    for at, name in [(0, "pool 0"), (100, "one more"), (255, "pool 255")]:
        with torch.cuda.use_mem_pool(pools[at]):
            on_gpu(8)
        assert reserved(name) == 2 * MIB


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((" ",), ValueError, "cannot be empty"),
        ((3,), TypeError, "must be text"),
        (("new", "lots"), ValueError, "not a size"),
        (("new", 0), ValueError, "would refuse every request"),
        (("taken",), ValueError, "already has a pool named 'taken'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, cause):
    taken = mem_pool("taken")
    with torch.cuda.use_mem_pool(taken), pytest.raises(error, match=cause):
        mem_pool(*arguments)


def test_a_registration_that_failed_is_not_taken_for_done(monkeypatch):
    backend = Mock(**{"register_mem_pool.side_effect": [RuntimeError("refused"), None]})
    monkeypatch.setattr("pinhold.torch._registration._nccl_backend", lambda _: backend)
    pool, group = mem_pool("refused"), torch.distributed.ProcessGroup(0, 1)
    with pytest.raises(RuntimeError, match="refused"):
        register_pool(pool, group)
    with pytest.raises(pinhold.PinholdError, match="deregister it first"):
        register_pool(pool, group)
    assert deregister_pool(pool, group)
    register_pool(pool, group)
    group.shutdown()
    assert (deregister_pool(pool, group), backend.deregister_mem_pool.call_count) == (False, 2)


@pytest.mark.standin
def test_an_abort_ends_a_registration_with_no_call_of_nccl(monkeypatch):
    backend = Mock()
    monkeypatch.setattr("pinhold.torch._registration._nccl_backend", lambda _: backend)
    pool, group = mem_pool("aborted"), torch.distributed.ProcessGroup(0, 1)
    register_pool(pool, group)
    group.abort()
    assert (deregister_pool(pool, group), backend.deregister_mem_pool.called) == (False, False)


@pytest.mark.standin
def test_a_pool_is_on_the_current_device():
    with torch.cuda.device(1):
        pool = mem_pool("second")
        with torch.cuda.use_mem_pool(pool):
            on_gpu(8)
    assert (listed("second").device, reserved("second")) == (1, 2 * MIB)


@pytest.mark.kernels
def test_a_pool_grows_in_a_capture():
    pool, graph, x = mem_pool("captured"), torch.cuda.CUDAGraph(), on_gpu(30 * MIB).fill_(1)
    x + x
    with torch.cuda.graph(graph, pool=pool.id):
        y = x + x
    x.fill_(4)
    graph.replay()
    assert (values(y[::4096]), reserved("captured")) == ({8}, 30 * MIB)
    del graph, y, pool
    gc.collect()
    torch.cuda.empty_cache()
    assert eventually(lambda: listed("captured") is None)


@pytest.mark.kernels
def test_nothing_is_unmapped_under_a_kernel_of_any_stream():
    pool, side, out = mem_pool("busy"), torch.cuda.Stream(), on_gpu(30 * MIB)
    with torch.cuda.use_mem_pool(pool):
        tensor = on_gpu(30 * MIB).fill_(7)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        out.copy_(tensor)
    del tensor, pool
    assert listed("busy") is None
    assert values(out[::4096]) == {7}
