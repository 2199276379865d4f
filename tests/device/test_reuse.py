"""Programs that count on what stock torch never reuses. Each leaves a read behind a slow kernel."""

import time

import pytest
import torch
from gpu_support import filled, sampled, stall
from support import MIB

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("loaded_kernels")]
SIDE_STREAMS = {
    "torch.cuda.Stream": torch.cuda.Stream,
    "torch.Stream": lambda: torch.Stream("cuda"),
    "torch.Stream, most urgent": lambda: torch.Stream("cuda", priority=-3),
}


def read_late(tensor, out, stream):
    with stream:
        stall()
        out.copy_(tensor)


@pytest.mark.parametrize("is_default_capture_stream", [False, True])
def test_a_dead_graphs_output_is_not_reused_on_its_capture_stream(is_default_capture_stream):
    x, out, graph = filled(1), filled(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=None if is_default_capture_stream else torch.cuda.Stream()):
        y, origin = x + x, torch.cuda.current_stream()
    graph.replay()
    read_late(y, out, torch.cuda.current_stream())
    del graph, y
    # The driver reports a graph's end late.
    time.sleep(0.1)
    with origin:
        others = [filled(0xEE) for _ in range(2)]
    assert (sampled(out), sampled(others[0])) == ({2}, {0xEE})


@pytest.mark.parametrize("outlives_its_pool", [False, True])
def test_a_dead_mem_pools_tensor_is_not_reused_on_its_stream(outlives_its_pool):
    out, side, pools = filled(0), torch.cuda.Stream(), [torch.cuda.MemPool()]
    with torch.cuda.use_mem_pool(pools[0]):
        tensor = filled(7)
    if outlives_its_pool:
        pools.clear()
    torch.cuda.synchronize()
    read_late(tensor, out, side)
    del tensor, pools
    others = [filled(0xEE) for _ in range(2)]
    assert (sampled(out), sampled(others[0])) == ({7}, {0xEE})


@pytest.mark.parametrize("make_stream", SIDE_STREAMS.values(), ids=SIDE_STREAMS)
def test_a_large_tensor_does_not_become_small_ones(make_stream):
    side, out, tensor = make_stream(), filled(0), filled(7)
    torch.cuda.synchronize()
    read_late(tensor, out, side)
    del tensor
    small = [filled(0xEE, MIB) for _ in range(16)]
    assert (sampled(out), sampled(small[-1])) == ({7}, {0xEE})


def test_small_tensors_do_not_become_a_large_one():
    side, small = torch.cuda.Stream(), [filled(7, MIB) for _ in range(64)]
    out = filled(0)
    torch.cuda.synchronize()
    with side:
        stall()
        for index, part in enumerate(out.split(MIB)):
            part.copy_(small[index])
    small.clear()
    large = filled(0xEE)
    assert (sampled(out), sampled(large)) == ({7}, {0xEE})


def test_another_size_class_waits_for_the_tensors_own_stream_too():
    """The new tensors are first written on a side stream, which waits for nothing."""
    side, out, tensor = torch.cuda.Stream(), filled(0), filled(7)
    read_late(tensor, out, torch.cuda.current_stream())
    del tensor
    small = [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    with side:
        for each in small:
            each.fill_(0xEE)
    assert (sampled(out), sampled(small[-1])) == ({7}, {0xEE})


@pytest.mark.parametrize("make_stream", SIDE_STREAMS.values(), ids=SIDE_STREAMS)
def test_a_use_that_is_ordered_only_after_the_free_is_safe(make_stream):
    """torch reuses a block only on its own stream, and programs count on that."""
    side, third, out, tensor = make_stream(), torch.cuda.Stream(), filled(0), filled(7)
    torch.cuda.synchronize()
    read_late(tensor, out, side)
    del tensor
    with third:
        others = [filled(0xEE) for _ in range(2)]
        third.synchronize()
        filled(0xEE)
    assert (sampled(out), sampled(others[0])) == ({7}, {0xEE})
