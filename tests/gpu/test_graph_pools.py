"""Private pools, several graphs, and torch's own users of graphs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pinhold.torch
import pytest
import torch
from gpu_support import (
    all_given_back,
    capturing,
    graph_pools,
    on_gpu,
    pinned,
    scribble,
    unrecorded_copy,
    values,
)
from probe import ALWAYS, installed_probe
from support import KIB, MIB, eventually, isolated


def test_only_the_capture_allocates_from_its_pool(host):
    out, graph = on_gpu(1), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as loader, torch.cuda.graph(graph):
        kept = [pinned(1, 0), host.allocate(10), loader.submit(pinned, 100, 0).result()]
        [during] = graph_pools().values()
        out.zero_()
    kept.append(pinned(1000, 0))
    after = graph_pools()[graph.pool()]
    assert (during.recording, after.recording, after.use_count) == (True, False, 1)
    assert after.stats.requested_bytes == 11
    del graph, kept
    assert all_given_back(host)


def test_an_unused_block_is_reused_by_the_graphs_of_its_pool_alone(host):
    out, graphs, addresses = on_gpu(1), [torch.cuda.CUDAGraph() for _ in range(3)], []
    shared = torch.cuda.graph_pool_handle()
    for graph, pool in zip(graphs, [shared, shared, None], strict=True):
        with torch.cuda.graph(graph, pool=pool):
            for _ in range(2):
                addresses.append(pinned(MIB, 0).data_ptr())
                out.zero_()
    assert addresses == [addresses[0]] * 4 + [addresses[4]] * 2
    assert graph_pools()[shared].use_count == 2
    del graphs[0]
    assert len({addresses[0], addresses[4], pinned(MIB, 0).data_ptr()}) == 3
    del graphs, graph
    assert all_given_back(host)


def test_a_graph_that_allocates_nothing_holds_the_live_blocks_of_its_pool(host):
    out, maker, reader, later = on_gpu(MIB), *(torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(maker):
        source = pinned(MIB, 1)
        out.zero_()
    with torch.cuda.graph(reader, pool=maker.pool()):
        unrecorded_copy(out, source)
    del maker, source
    with torch.cuda.graph(later, pool=reader.pool()):
        scribble(MIB)
        out.zero_()
    reader.replay()
    assert values(out) == {1}
    del reader
    # The hold ends with that graph, and not with the pool.
    assert eventually(lambda: torch.cuda.host_memory_stats()["active_requests.current"] == 0)


@pytest.mark.parametrize("shared", [False, True])
def test_several_graphs_replay_in_any_order(host, shared):
    rng, pool = random.Random(0), torch.cuda.graph_pool_handle() if shared else None
    sizes, graphs = [100, 4 * KIB, 200 * KIB, 3 * MIB], {}
    outs = [on_gpu(size) for size in sizes]

    def capture(value):
        graph, early = torch.cuda.CUDAGraph(), pinned(sizes[0], value)
        with torch.cuda.graph(graph, pool=pool):
            outs[0].copy_(early, non_blocking=True)
            for out in outs[1:]:
                pinned(len(out), 0xEE)
                out.copy_(pinned(len(out), value), non_blocking=True)
        return graph

    for value in range(24):
        graphs[value] = capture(value)
        if len(graphs) > 4:
            del graphs[rng.choice(list(graphs))]
        for chosen in rng.choices(list(graphs), k=3):
            scribble(rng.choice(sizes))
            graphs[chosen].replay()
            assert [values(out) for out in outs] == [{chosen}] * len(outs)
    graphs.clear()
    assert all_given_back(host)


def test_two_threads_capture_at_once(host):
    together = threading.Barrier(2, timeout=20)
    outs = {value: [on_gpu(MIB) for _ in range(8 * value)] for value in (1, 2)}

    def capture(value, graph, stream):
        together.wait()
        with capturing(graph, stream, capture_error_mode="thread_local"):
            together.wait()
            for out in outs[value]:
                out.copy_(pinned(MIB, value), non_blocking=True)
            together.wait()

    graphs, streams = [torch.cuda.CUDAGraph() for _ in outs], [torch.cuda.Stream() for _ in outs]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(capture, outs, graphs, streams))
    scribble(MIB)
    for value in outs:
        graphs[value - 1].replay()
        assert values(torch.cat(outs[value])) == {value}
        assert graph_pools()[graphs[value - 1].pool()].stats.held_bytes == 8 * value * MIB
    graphs.clear()
    assert all_given_back(host)


def test_a_begin_that_is_no_graphs_follows_its_filter_on_any_stream(host):
    probe = installed_probe()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert probe.begin_pool(0, 2**40, ALWAYS)
        assert not probe.begin_pool(0, 2**40, ALWAYS)
        kept = pinned(KIB, 1)
        assert graph_pools()[0, 2**40].stats.requested_bytes == len(kept)
    assert probe.end_pool(0, 2**40)
    assert probe.release_pool(0, 2**40)
    del kept
    assert all_given_back(host)


def test_a_named_pool_serves_torch_in_and_out_of_a_capture(host):
    pool, out, graph = host.create_pool("staging"), on_gpu(MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pool.use():
        unrecorded_copy(out, pinned(MIB, 1))
    with pool.use():
        others = scribble(MIB)
    assert (pool.stats().graph_held_bytes, pool.stats().requested_bytes) == (MIB, 8 * MIB)
    pool.close()
    graph.replay()
    assert values(out) == {1}
    del graph, others
    assert all_given_back(host)


def test_a_loader_does_not_end_a_capture_on_the_per_thread_stream(host):
    out, graph = on_gpu(MIB), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as loader, capturing(graph, torch.cuda.ExternalStream(2)):
        pinned(KIB, 0)
        loader.submit(pinned, MIB, 0xEE).result()
        unrecorded_copy(out, pinned(MIB, 1))
    scribble(MIB)
    graph.replay()
    assert values(out) == {1}


class Staged(torch.autograd.Function):
    """Multiplies by a number that each pass stages through pinned memory."""

    @staticmethod
    def forward(context, x):
        return x * pinned(KIB, 2).to("cuda", non_blocking=True)

    @staticmethod
    def backward(context, gradient):
        return gradient * pinned(KIB, 3).to("cuda", non_blocking=True)


def test_make_graphed_callables_stages_in_both_passes(host):
    samples = tuple((torch.ones(KIB, device="cuda", requires_grad=True),) for _ in range(2))
    first, second = torch.cuda.make_graphed_callables((Staged.apply, Staged.apply), samples)
    for step in range(1, 4):
        scribble(KIB)
        x = torch.full((KIB,), float(step), device="cuda", requires_grad=True)
        y = second(first(x))
        y.sum().backward()
        assert (y.unique().tolist(), x.grad.unique().tolist()) == ([4 * step], [9])
    assert [pool.use_count for pool in graph_pools().values()] == [4]
    del first, second, x, y
    assert all_given_back(host)


@isolated(TORCHINDUCTOR_COMPILE_THREADS=1)
def test_torch_compile_with_cuda_graphs_stages_through_pinned_memory():
    pinhold.torch.install()

    @torch.library.custom_op("tests::staged", mutates_args=())
    def staged(x: torch.Tensor) -> torch.Tensor:
        return x + pinned(len(x), 5).to("cuda", non_blocking=True)

    staged.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: staged(x * 2) + 1, mode="reduce-overhead")
    for step in range(6):
        scribble(KIB)
        x = torch.full((KIB,), float(step)).pin_memory().to("cuda", non_blocking=True)
        assert compiled(x).unique().tolist() == [2 * step + 6]
    assert sum(pool.stats.graph_held_bytes for pool in graph_pools().values()) == KIB
