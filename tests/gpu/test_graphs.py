"""Graph capture under install()."""

from concurrent.futures import ThreadPoolExecutor

import pinhold.torch
import pytest
import torch
from gpu_support import eventually, on_gpu, pinned, scribble, stall, values
from support import KIB, MIB, isolated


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
    import cupy

    out, graph, runtime = on_gpu(MIB), torch.cuda.CUDAGraph(), cupy.cuda.runtime
    with torch.cuda.graph(graph):
        source, stream = pinned(MIB, 1), torch.cuda.current_stream().cuda_stream
        runtime.memcpyAsync(out.data_ptr(), source.data_ptr(), MIB, runtime.memcpyDefault, stream)
    del source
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


@isolated()
def test_pinning_goes_on_after_a_failed_capture():
    pinhold.torch.install()
    out, graph = on_gpu(MIB), torch.cuda.CUDAGraph()

    def capture_badly():
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph):
            out.copy_(pinned(MIB, 1), non_blocking=True)
            torch.cuda.synchronize()

    with pytest.raises(RuntimeError, match="captur"):
        capture_badly()
    out.copy_(pinned(MIB, 2), non_blocking=True)
    assert values(out) == {2}
    assert eventually(lambda: pinhold.host().stats().held_bytes == 0)
