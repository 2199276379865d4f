"""torch's debug mode for graphs, which lasts for the rest of a process."""

import gc

import pinhold
import torch
from gpu_support import (
    all_given_back,
    filled,
    graph_pools,
    pinned,
    sampled,
    scribble,
    stall,
    values,
)
from support import MIB, eventually, under


def is_all_released():
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() < 8 * MIB


@under("stock", "device")
def test_dropped_graphs_give_their_pools_back():
    torch.cuda.CUDAGraph().enable_debug_mode()
    for keep_graph in [False, True] * 4:
        graph = torch.cuda.CUDAGraph(keep_graph=keep_graph)
        with torch.cuda.graph(graph):
            y = filled(1)
        graph.replay()
        assert sampled(y) == {1}
        del graph, y
    gc.collect()
    assert eventually(is_all_released)


@under("host", "device")
def test_a_graph_holds_its_blocks_until_its_last_replay_and_no_longer():
    out, source, graph = filled(0, MIB), pinned(MIB, 7), torch.cuda.CUDAGraph()
    graph.enable_debug_mode()
    with torch.cuda.graph(graph):
        out.copy_(source, non_blocking=True)
    del source
    scribble(MIB)
    stall()
    graph.replay()
    del graph
    scribble(MIB)
    assert values(out) == {7}
    assert all_given_back(pinhold.host())


@under("device")
def test_a_graph_that_can_be_instantiated_again_keeps_its_holds():
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    graph.enable_debug_mode()
    with torch.cuda.graph(graph):
        out = pinned(MIB, 7).to("cuda", non_blocking=True)
    for _ in range(2):
        graph.instantiate()
        assert not eventually(lambda: not pinhold.host().stats().graph_held_bytes, seconds=0.2)
        scribble(MIB)
        graph.replay()
        assert (values(out), len(graph_pools())) == ({7}, 1)
