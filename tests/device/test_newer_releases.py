"""What later releases of torch have added to its device allocator."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from gpu_support import capturing, held_up, on_gpu, pinned, pool_of, uploaded, values
from pinhold import _native
from pinhold.torch import mem_pool, status
from support import KIB, MIB, torch_is


@contextmanager
def if_node(graph, predicate):
    graph.begin_capture_to_if_node(predicate)
    yield
    graph.end_capture_to_conditional_node()


def graph_with_if_nodes(pool_id):
    """One after another, and one inside another. Returns the pools of their tensors too."""
    graph, predicate, pools = torch.cuda.CUDAGraph(), on_gpu(1).bool(), set()

    def work():
        pools.add(pool_of(on_gpu(32 * MIB).fill_(1)))

    with torch.cuda.graph(graph, pool=pool_id):
        work()
        with if_node(graph, predicate):
            work()
        with if_node(graph, predicate):
            with if_node(graph, predicate):
                work()
            work()
        work()
    return graph, pools


@pytest.mark.torch("2.12")
def test_a_graph_with_conditional_nodes_is_one_use_of_its_pool():
    before, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    graph, pools = graph_with_if_nodes(pool.id)
    assert pools == {pool.id}
    # Until then, torch's own allocator keeps two more uses for each node, for ever.
    is_exact = torch_is("2.16") or status().device
    leaked = 0 if is_exact else 6
    assert pool.use_count() == 2 + leaked
    del graph
    assert pool.use_count() == 1 + leaked
    del pool
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved() == before) == is_exact


@pytest.mark.torch("2.12")
def test_a_pool_keeps_its_allocator_after_conditional_nodes():
    pool = mem_pool("with nodes", limit="256MiB")
    graph_with_if_nodes(pool.id)
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        on_gpu(1024 * MIB)


@pytest.mark.torch("2.12")
def test_a_conditional_node_takes_nothing_from_a_pool_that_is_open_around_the_capture():
    with torch.cuda.use_mem_pool(_outer := torch.cuda.MemPool()):
        graph, pools = graph_with_if_nodes(None)
    assert pools == {graph.pool()}


@pytest.mark.torch("2.12")
@pytest.mark.parametrize("in_a_mem_pool", [False, True])
def test_two_threads_in_conditional_nodes_keep_to_their_own_pools(in_a_mem_pool):
    predicate, pool, turn = on_gpu(1).bool(), torch.cuda.MemPool(), threading.Barrier(2, timeout=20)
    own, other = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    @contextmanager
    def in_a_body(graph):
        capture = capturing(graph, torch.cuda.Stream(), capture_error_mode="thread_local")
        with capture, if_node(graph, predicate):
            yield

    def capture_later():
        turn.wait()
        with in_a_body(other):
            turn.wait()
            turn.wait()
            return on_gpu(MIB).fill_(1)

    with ThreadPoolExecutor(1) as thread:
        others = thread.submit(capture_later)
        with in_a_body(own), torch.cuda.use_mem_pool(pool) if in_a_mem_pool else nullcontext():
            turn.wait()
            turn.wait()
            tensor = on_gpu(MIB).fill_(1)
            turn.wait()
            others.result()
    assert pool_of(tensor) == (pool.id if in_a_mem_pool else own.pool())
    assert pool_of(others.result()) == other.pool()


@pytest.mark.torch("2.16")
def test_a_lazy_clone_from_a_conditional_node_can_be_written_after_it():
    graph, predicate = torch.cuda.CUDAGraph(), on_gpu(1).bool()
    with torch.cuda.graph(graph):
        with if_node(graph, predicate):
            tensor = on_gpu(MIB).fill_(1)
            clone = tensor._lazy_clone()
        clone.fill_(2)
    assert clone.data_ptr() != tensor.data_ptr()


@pytest.mark.torch("2.12")
def test_a_checkpoint_is_restored_after_conditional_nodes():
    pool = torch.cuda.graph_pool_handle()
    _graph, _ = graph_with_if_nodes(pool)
    torch._C._cuda_setCheckpointPoolState(0, torch._C._cuda_getCheckpointState(0, pool), [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set())


def test_a_lazy_clone_is_copied_in_the_order_of_its_stream():
    # Before this release, torch's own allocator copies on the legacy stream.
    is_ordered = torch_is("2.16") or status().device
    stream, later = torch.cuda.Stream(), pinned(KIB, 2)
    with stream:
        tensor = uploaded(1, KIB)
        # Now, so that no request waits for the device.
        [on_gpu(KIB) for _ in range(2)]
        with held_up(stream):
            tensor.copy_(later, non_blocking=True)
            clone = tensor._lazy_clone()
            clone[:1].copy_(later[:1], non_blocking=True)
            torch.cuda.default_stream().synchronize()
    assert values(clone[1:]) == {2 if is_ordered else 1}


@pytest.mark.torch("2.16")
def test_a_lazy_clone_shares_where_one_stream_orders_both():
    def shares(tensor):
        before = torch.cuda.memory_allocated()
        _clone = tensor._lazy_clone()
        return torch.cuda.memory_allocated() == before

    of_default_stream, pool, graph = on_gpu(MIB), torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        assert not shares(on_gpu(MIB))
    with torch.cuda.Stream():
        assert (shares(on_gpu(MIB)), shares(of_default_stream)) == (True, False)
    with torch.cuda.graph(graph):
        assert shares(on_gpu(MIB).fill_(1))
    assert shares(of_default_stream)


@pytest.mark.torch("2.13")
@pytest.mark.parametrize("size", [KIB, 3 * MIB])
@pytest.mark.parametrize("kind", ["default", "MemPool", "graph"])
def test_a_storage_gets_its_address_back(kind, size):
    pool, graph, stream = torch.cuda.MemPool(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    routes = {"MemPool": torch.cuda.use_mem_pool(pool), "graph": torch.cuda.graph(graph)}
    with stream, routes.get(kind, stream):
        storages = [on_gpu(size).fill_(1).untyped_storage() for _ in range(3)]
        addresses, allocated = [s.data_ptr() for s in storages], torch.cuda.memory_allocated()
        for storage in storages:
            storage.resize_(0)
        for at in (1, 2, 0):
            storages[at]._resize_with_addr_(size, addresses[at])
        assert [storage.data_ptr() for storage in storages] == addresses
        assert torch.cuda.memory_allocated() == allocated
        assert on_gpu(size).data_ptr() not in addresses


@pytest.mark.torch("2.13")
def test_an_exact_address_that_is_not_free_for_the_request_is_refused():
    live, freed = on_gpu(3 * MIB), on_gpu(3 * MIB).data_ptr()

    def is_refused(size, address):
        with pytest.raises(RuntimeError, match=r"exact address|aligned"):
            on_gpu(0).untyped_storage()._resize_with_addr_(size, address)
        return torch.cuda.memory_allocated() == allocated

    allocated = torch.cuda.memory_allocated()
    assert is_refused(3 * MIB, live.data_ptr())
    assert is_refused(2 * MIB, freed + 8)
    assert is_refused(KIB, freed)
    assert is_refused(2**40, freed)
    with torch.cuda.Stream():
        assert is_refused(3 * MIB, freed)


@pytest.mark.torch("2.13")
def test_each_private_pool_has_its_reserved_bytes():
    pool = torch.cuda.MemPool()
    pool_id = pool.id

    def figures(key):
        rows = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
        assert (0, 0) not in rows
        return [rows[pool_id][size][key] // MIB for size in ("all", "small_pool", "large_pool")]

    with torch.cuda.use_mem_pool(pool):
        on_gpu(8), on_gpu(64 * MIB)
    assert figures("current") == figures("allocated") == [66, 2, 64]
    del pool
    assert (figures("current"), figures("peak"), figures("freed")) == ([0] * 3, *[[66, 2, 64]] * 2)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert figures("peak") == figures("allocated") == [0] * 3


@pytest.mark.bridge
@pytest.mark.torch("2.16")
def test_torchs_expandable_segments_are_refused_with_a_way_round():
    with pytest.raises(RuntimeError, match="Use host-only mode"):
        torch._C._cuda_restoreExpandableSegment(0, (0, 0), False, 1 << 40, 2 * MIB, 2 * MIB, 0, [])


@pytest.mark.bridge
@pytest.mark.torch("2.15")
def test_pinhold_hears_of_a_capture_that_ends_in_two_steps(monkeypatch):
    graph, captures, before_end = torch.cuda.CUDAGraph(), [], _native.before_capture_ends

    def note(stream):
        captures.append(_native.capture_id(stream))
        return before_end(stream)

    monkeypatch.setattr(_native, "before_capture_ends", note)
    with torch.cuda.Stream() as stream:
        graph.capture_begin()
        capture = _native.capture_id(stream)
        graph.capture_end_pre()
        graph.instantiate()
        graph.capture_end_post()
    assert capture is not None
    assert captures == [capture]


@pytest.mark.torch("2.15")
def test_the_first_of_those_steps_may_wait_for_a_thread_in_the_capture():
    stream, pools = torch.cuda.Stream(), []

    def allocate():
        with stream:
            pools.append(pool_of(on_gpu(MIB)))

    class Graph(torch.cuda.CUDAGraph):
        def capture_end_pre(self):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(allocate).result()
            super().capture_end_pre()

    with capturing(graph := Graph(), stream, capture_error_mode="relaxed"):
        pass
    assert pools == [graph.pool()]
