"""What a graph holds, and what may happen during its capture."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pinhold.torch
import pytest
import torch
from gpu_support import (
    all_given_back,
    capturing,
    cupy_upload,
    graph_pools,
    on_gpu,
    pinned,
    scribble,
    stall,
    unrecorded_copy,
    values,
)
from support import KIB, MIB, eventually, filled, isolated


@pytest.mark.parametrize("size", [4 * KIB, 4 * MIB])
def test_a_replay_reads_blocks_from_before_and_during_the_capture(host, size):
    early, outs, graph = pinned(size, 1), [on_gpu(size) for _ in range(3)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs[0].copy_(early, non_blocking=True)
        outs[1].copy_(pinned(size, 2), non_blocking=True)
        outs[2].copy_(pinned(size, 3), non_blocking=True)
    del early
    torch._C._host_emptyCache()
    scribble(size)
    stall()
    graph.replay()
    del graph
    scribble(size)
    assert [values(out) for out in outs] == [{1}, {2}, {3}]
    assert eventually(lambda: host.stats().held_bytes == 0)


def test_a_block_made_in_a_capture_is_kept_even_if_nothing_records_it():
    out, graph = on_gpu(MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        unrecorded_copy(out, pinned(MIB, 1))
        scribble(MIB)
    scribble(MIB)
    graph.replay()
    assert values(out) == {1}


def test_a_loader_thread_may_pin_free_and_trim_during_a_capture(host):
    out, graph = on_gpu(MIB), torch.cuda.CUDAGraph()
    eager = pinned(MIB, 2)
    out.copy_(eager, non_blocking=True)

    def load(batch):
        batch.clear()
        pinned(64 * MIB, 3)
        return host.trim()

    batch = [eager]
    del eager
    with ThreadPoolExecutor(1) as loader, torch.cuda.graph(graph):
        out.copy_(pinned(MIB, 1), non_blocking=True)
        assert loader.submit(load, batch).result() > 0
    graph.replay()
    assert values(out) == {1}


def test_a_block_may_be_freed_while_its_eager_stream_captures(host):
    stream, out, graph = torch.cuda.Stream(), on_gpu(MIB), torch.cuda.CUDAGraph()
    source = pinned(MIB, 1)
    with torch.cuda.stream(stream):
        out.copy_(source, non_blocking=True)
    with torch.cuda.graph(graph, stream=stream):
        del source
        out.copy_(pinned(MIB, 2), non_blocking=True)
    graph.replay()
    assert values(out) == {2}
    assert host.stats().stream_held_bytes == 0


def test_streams_may_fork_from_the_capture_and_rejoin_it(host):
    early, outs, branch = pinned(MIB, 1), [on_gpu(MIB) for _ in range(3)], torch.cuda.Stream()
    eager, graph = pinned(MIB, 4), torch.cuda.CUDAGraph()
    with torch.cuda.stream(branch):
        outs[0].copy_(eager, non_blocking=True)
    with torch.cuda.graph(graph):
        origin = torch.cuda.current_stream()
        branch.wait_stream(origin)
        with torch.cuda.stream(branch):
            del eager
            outs[0].copy_(early, non_blocking=True)
            outs[1].copy_(pinned(MIB, 2), non_blocking=True)
        outs[2].copy_(pinned(MIB, 3), non_blocking=True)
        origin.wait_stream(branch)
    del early
    scribble(MIB)
    graph.replay()
    assert [values(out) for out in outs] == [{1}, {2}, {3}]
    assert graph_pools()[graph.pool()].stats.graph_held_bytes == 2 * MIB
    del graph
    assert all_given_back(host)


@pytest.mark.alone
def test_a_thousand_cycles_leave_reserved_bytes_flat(host):
    outs, stream, reserved = [on_gpu(64 * KIB) for _ in range(2)], torch.cuda.Stream(), set()
    for cycle in range(1000):
        value, graph = cycle % 200, torch.cuda.CUDAGraph()
        early = pinned(64 * KIB, value)
        # Not torch.cuda.graph, which would trim in each cycle.
        with capturing(graph, stream):
            outs[0].copy_(early, non_blocking=True)
            outs[1].copy_(pinned(64 * KIB, value + 1), non_blocking=True)
        del early
        graph.replay()
        del graph
        pinned(64 * KIB, 0xEE)
        assert [values(out) for out in outs] == [{value}, {value + 1}]
        reserved.add(host.stats().reserved_bytes)
    assert len(reserved) == 1
    assert all_given_back(host)


def test_a_graph_from_cupy_holds_its_blocks(host):
    import cupy

    stream, outs = cupy.cuda.Stream(non_blocking=True), [on_gpu(MIB) for _ in range(2)]
    early = filled(host, MIB, 1)
    stream.begin_capture()
    cupy_upload(host, stream, outs[0], early)
    cupy_upload(host, stream, outs[1], filled(host, MIB, 2))
    with pinhold.ending_capture(stream):
        graph = stream.end_capture()
    del early
    host.trim()
    scribble(MIB)
    graph.launch(stream)
    assert [values(out) for out in outs] == [{1}, {2}]
    assert host.stats().graph_held_bytes == 2 * MIB
    del graph
    assert all_given_back(host)


def test_a_captured_copy_to_the_host_lands_in_no_other_block(host):
    source, graph = on_gpu(MIB).fill_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = source.to("cpu", non_blocking=True)
        source.to("cpu", non_blocking=True)
    others = scribble(MIB)
    graph.replay()
    assert [values(tensor) for tensor in (kept, *others)] == [{1}] + [{0xEE}] * len(others)


def test_a_kept_graph_holds_through_each_instantiation(host):
    out, graph = on_gpu(MIB), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        out.copy_(pinned(MIB, 1), non_blocking=True)
    for _ in range(2):
        graph.instantiate()
        scribble(MIB)
        out.zero_()
        graph.replay()
        assert values(out) == {1}
    graph.reset()
    assert all_given_back(host)


@isolated()
def test_a_graph_from_before_the_install_is_released_where_it_began():
    out, old, new = on_gpu(MIB), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(old):
        out.copy_(pinned(MIB, 1), non_blocking=True)
    pinhold.torch.install()
    with torch.cuda.graph(new, pool=old.pool()):
        out.copy_(pinned(MIB, 2), non_blocking=True)
    old.replay()
    assert values(out) == {1}
    del old
    scribble(MIB)
    new.replay()
    assert values(out) == {2}
    del new
    assert all_given_back(pinhold.host())


@isolated()
def test_memory_that_another_library_pinned_warns_once():
    pinhold.torch.install()
    out, foreign, graph = on_gpu(MIB), torch.ones(MIB, dtype=torch.uint8), torch.cuda.CUDAGraph()
    assert int(torch.cuda.cudart().cudaHostRegister(foreign.data_ptr(), MIB, 0)) == 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out.copy_(foreign, non_blocking=True)
        assert caught == []
        with torch.cuda.graph(graph):
            for _ in range(3):
                out.copy_(foreign, non_blocking=True)
    assert ["pinhold" in str(warning.message) for warning in caught] == [True]
    out.zero_()
    graph.replay()
    assert values(out) == {1}
