"""Streams, graphs and libraries, checked by what their kernels compute."""

from importlib.util import find_spec

import pinhold
import pytest
import torch
from gpu_support import SIZE, capturing, filled, on_gpu, pool_of, sampled, stall, values
from support import MIB
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("loaded_kernels")]


def maps():
    return torch.cuda.memory_stats()["num_device_alloc"]


def test_a_recorded_block_waits_for_its_stream():
    side, out, tensor = torch.cuda.Stream(), filled(0), filled(7)
    address = tensor.data_ptr()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        out.copy_(tensor)
    tensor.record_stream(side)
    del tensor
    others = [filled(0xEE) for _ in range(3)]
    assert sampled(out) == {7}
    assert address not in [other.data_ptr() for other in others]
    assert on_gpu(SIZE).data_ptr() == address


def test_a_block_goes_to_no_other_stream_while_its_own_is_busy():
    side, out, tensor = torch.cuda.Stream(), filled(0), filled(7)
    stall()
    out.copy_(tensor)
    del tensor
    with torch.cuda.stream(side):
        others = [filled(0xEE) for _ in range(3)]
    assert (sampled(out), sampled(others[0])) == ({7}, {0xEE})


@pytest.mark.bridge
def test_a_block_is_stitched_under_queued_work():
    out, tensors = filled(0), [filled(value) for value in range(6)]
    reserved = torch.cuda.memory_reserved()
    stall()
    out.copy_(tensors[2])
    del tensors[::2]
    joined = filled(9, 3 * SIZE)
    assert torch.cuda.memory_reserved() <= reserved + 4 * MIB
    assert [sampled(t) for t in (out, joined, *tensors)] == [{2}, {9}, {1}, {3}, {5}]


@pytest.mark.bridge
def test_driver_calls_die_out_on_fixed_shapes():
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    for _ in range(20):
        model(torch.randn(16, 700, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(maps())
    assert len(set(counts[10:])) == 1, counts


def test_a_graph_keeps_its_pool_until_it_is_gone():
    x, graph = filled(1), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(10):
            y = y + x
    assert pool_of(y) == graph.pool()
    assert torch.cuda.memory_reserved() <= before + 2 * SIZE + 2 * MIB
    torch.cuda.empty_cache()
    others = [filled(0xEE, size) for size in (SIZE, 3 * SIZE)]
    x.fill_(2)
    graph.replay()
    assert [sampled(tensor) for tensor in (y, *others)] == [{22}, {0xEE}, {0xEE}]
    del others, y
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_graphs_share_a_pool():
    x, pool, graphs, outputs = filled(1), torch.cuda.graph_pool_handle(), [], []
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            outputs.append((x + x)[:8].clone())
    assert torch.cuda.memory_reserved() <= before + SIZE + 4 * MIB
    del graphs[0]
    torch.cuda.empty_cache()
    for value, graph in enumerate(graphs):
        x.fill_(value)
        graph.replay()
    assert [values(output) for output in outputs[1:]] == [{0}, {2}, {4}]


def test_a_branch_of_a_capture_holds_the_blocks_that_it_records():
    x, graph, side = filled(1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        doubled, origin = x + x, torch.cuda.current_stream()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            stall()
            tripled = doubled + x
        doubled.record_stream(side)
        del doubled
        other = filled(0xEE)
        origin.wait_stream(side)
    graph.replay()
    assert (sampled(tripled), sampled(other)) == ({3}, {0xEE})


@pytest.mark.bridge
def test_a_block_that_is_dropped_in_a_capture_stays_for_the_graph():
    x, graph = filled(5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = x + x
    others = [filled(0xEE) for _ in range(2)]
    torch.cuda.empty_cache()
    graph.replay()
    assert (sampled(x), sampled(others[0])) == ({10}, {0xEE})


@pytest.mark.bridge
def test_emptying_the_cache_breaks_no_capture():
    x, graph = filled(5), torch.cuda.CUDAGraph()
    filled(0)
    torch.cuda.synchronize()
    with capturing(graph, torch.cuda.Stream()):
        torch.cuda.empty_cache()
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(2**40)
        y = x + x
    graph.replay()
    assert sampled(y) == {10}


def test_cudnn_can_search_for_algorithms():
    convolution = torch.nn.Conv2d(32, 64, 3, device="cuda")
    images = torch.randn(16, 32, 57, 57, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        result = convolution(images)
        result.sum().backward()
    torch.testing.assert_close(result.cpu(), convolution.cpu()(images.cpu()), atol=1e-3, rtol=1e-3)


@pytest.mark.bridge
def test_reduce_overhead_records_a_tree_of_graphs():
    from torch._inductor import cudagraph_trees

    def branching(x, weight, first):
        y = (x @ weight).relu()
        torch._dynamo.graph_break()
        return y.sin() @ weight if first else y.cos() + y

    compiled = torch.compile(branching, mode="reduce-overhead")
    weight = torch.randn(256, 256, device="cuda", requires_grad=True)
    for first in [True] * 4 + [False] * 4 + [True, False]:
        torch.compiler.cudagraph_mark_step_begin()
        x, results = torch.randn(2048, 256, device="cuda") / 16, []
        for function in (compiled, branching):
            output = function(x, weight, first)
            results.append((output.clone(), torch.autograd.grad(output.mean(), weight)[0].clone()))
            del output
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    assert cudagraph_trees.get_manager(0, create_if_none_exists=False).debug_checkpointing_counter
    assert any(pool.role == "graph" and pool.kind == "device" for pool in pinhold.pools())
    torch._dynamo.reset()


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_generation_with_a_static_cache_records_few_graphs(monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    begin, captures = torch.cuda.CUDAGraph.capture_begin, []

    def counted(*arguments, **options):
        captures.append(None)
        begin(*arguments, **options)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", counted)
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    config = LlamaConfig(num_hidden_layers=2, vocab_size=8000, eos_token_id=None, **sizes)
    model = LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for _ in range(30):
            prompts = torch.randint(1, 8000, (4, 256), device="cuda")
            model.generate(prompts, max_new_tokens=8, cache_implementation="static", pad_token_id=0)
    torch._dynamo.reset()
    assert 1 <= len(captures) <= 6
