"""`estimate_memory`, against sums that can be done by hand."""

import operator

import pytest
import torch
from pinhold.torch import estimate_memory
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

aten, c10d = torch.ops.aten, torch.ops._c10d_functional
POLICIES = ("last_use", "until_wait", "side_stream")


class Builder:
    def __init__(self):
        self.graph = fx.Graph()

    def call(self, target, *arguments, name=None):
        return self.graph.create_node("call_function", target, arguments, name=name)

    def new(self, name, size, device="cuda"):
        options = {"dtype": torch.uint8, "device": device}
        return self.graph.create_node("call_function", torch.empty, ([size],), options, name)

    def gather(self, name, x):
        return self.call(c10d.all_gather_into_tensor.default, x, 2, "0", name=name)

    def wait(self, y):
        return self.call(c10d.wait_tensor.default, y)

    def estimates(self, *outputs):
        self.graph.output(outputs)
        module = fx.GraphModule(nn.Module(), self.graph)
        found = [estimate_memory(module, collectives=policy) for policy in POLICIES]
        assert estimate_memory(module) == found[1]
        for each in found:
            assert sum(part.nbytes for part in each.peak_storages) == each.peak_bytes
        return found


def peaks(estimates):
    return [each.peak_bytes for each in estimates]


def test_a_collectives_input_is_freed_at_its_wait():
    b = Builder()
    y = b.gather("y", b.new("x", 100))
    z = b.new("z", 100)
    found = b.estimates(b.wait(y), z)
    assert peaks(found) == [300, 400, 400]
    assert found[1].peak_node == "z"
    assert found[1].peak_storages == (
        ("y", 200, "output"),
        ("x", 100, "collective"),
        ("z", 100, "output"),
    )
    assert [step[1:] for step in found[1].timeline] == [
        (100, 100),
        (300, 300),
        (400, 400),
        (400, 300),
        (300, 300),
    ]


def test_the_side_stream_reuses_only_what_an_earlier_launch_has_ordered():
    for is_ordered, expected in [(False, 1200), (True, 1000)]:
        b = Builder()
        b.new("large", 1000)
        if is_ordered:
            b.wait(b.gather("small", b.new("none", 0)))
        found = b.estimates(b.wait(b.gather("y", b.new("x", 100))))
        assert peaks(found) == [1000, 1000, expected]
        assert is_ordered or found[2].peak_storages[0] == ("y", 900, "unordered")


def test_each_wait_ends_its_own_collective_and_one_with_none_never_ends():
    b = Builder()
    first, second = b.gather("first", b.new("a", 10)), b.gather("second", b.new("b", 100))
    b.gather("forgotten", b.new("c", 1))
    b.wait(b.call(aten.view.default, second, [2, -1]))
    b.wait(first)
    found = b.estimates()
    assert [step.live_bytes for step in found[1].timeline[-4:]] == [333, 33, 3, 3]
    assert [step.live_bytes for step in found[0].timeline[-4:]] == [220, 20, 0, 0]


def test_collectives_in_place_and_on_lists_count_once():
    b = Builder()
    x = b.wait(b.call(c10d.all_reduce_.default, b.new("x", 100), "sum", "0"))
    both = b.call(c10d.all_gather_into_tensor_coalesced.default, [x, b.new("w", 10)], 2, "0")
    parts = [b.call(operator.getitem, both, i) for i in (0, 1)]
    found = b.estimates(*map(b.wait, parts))
    assert (peaks(found), found[1].timeline[-1].live_bytes) == ([330] * 3, 220)


def aliasing(x):
    y = (x + 1).view(10, 10).t()
    y.mul_(2)
    values, _ = y[2:].max(0)
    return torch.ops.aten._unsafe_view(values, [2, 5]), x[:1]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_views_and_in_place_operators_count_once_whatever_traced_them(mode):
    estimate = estimate_memory(make_fx(aliasing, tracing_mode=mode)(torch.zeros(100)))
    assert (estimate.input_bytes, estimate.peak_bytes) == (400, 400 + 400 + 40 + 80)
    assert estimate.timeline[-1].live_bytes == 400 + 40


def test_modules_are_counted_inside_and_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Softmin(1))
    model[0].bias = model[1].bias
    weights = 4 * (8 * 16 + 4 * 16) + 8
    traced = fx.symbolic_trace(model)
    with pytest.raises(ValueError, match="Pass example_inputs"):
        estimate_memory(traced)
    estimate = estimate_memory(traced, example_inputs=[torch.zeros(1000, 8)])
    assert (estimate.input_bytes, estimate.peak_bytes) == (weights + 32_000, weights + 224_000)
    assert (estimate.peak_node, 64_000, "temporary") in estimate.peak_storages
    assert model[1].num_batches_tracked == 0


def test_an_exported_program_can_be_given_other_shapes():
    model, rows = nn.Linear(8, 16, bias=False), torch.export.Dim("rows")
    program = torch.export.export(model, (torch.zeros(4, 8),), dynamic_shapes=[{0: rows}])
    assert estimate_memory(program).peak_bytes == 512 + 4 * 96
    assert estimate_memory(program, example_inputs=(torch.zeros(9, 8),)).peak_bytes == 512 + 9 * 96


def test_dynamos_graphs_and_huge_fake_tensors_need_no_memory():
    graphs = []
    torch.compile(lambda x: (x * 2).sin(), backend=lambda g, _: graphs.append(g) or g)(
        torch.ones(9)
    )
    assert estimate_memory(graphs[0]).peak_bytes == 3 * 36
    with FakeTensorMode():
        huge = make_fx(lambda x: x * 2)(torch.empty(2**40, dtype=torch.uint8, device="cuda"))
    assert estimate_memory(huge).peak_bytes == 2**41


def test_the_cpu_counts_only_where_there_is_nothing_else():
    b = Builder()
    b.graph.output([b.new("near", 7, "cpu"), b.new("far", 100)])
    module = fx.GraphModule(nn.Module(), b.graph)
    assert [estimate_memory(module, device=d).peak_bytes for d in (None, "cpu")] == [100, 7]
    with pytest.raises(ValueError, match="nothing on cuda:3"):
        estimate_memory(module, device="cuda:3")


def test_what_cannot_be_estimated_is_named():
    def trace(function):
        return make_fx(function, tracing_mode="symbolic")(torch.ones(5))

    assert estimate_memory(trace(lambda x: x * x.sum().item())).peak_bytes == 40
    with pytest.raises(ValueError, match=r"node nonzero: .* depends on the data"):
        estimate_memory(trace(torch.nonzero))
    with pytest.raises(ValueError, match="must be one of last_use"):
        estimate_memory(trace(torch.sin), collectives="never")
    with pytest.raises(ValueError, match="1 inputs, but 2"):
        estimate_memory(trace(torch.sin), example_inputs=(1, 2))
    with pytest.raises(TypeError, match="not Linear"):
        estimate_memory(nn.Linear(1, 1))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs):
    return torch.export.export(Calling(function), inputs)


def test_attention_is_fused_even_with_no_gpu_to_ask():
    q = torch.empty(2, 8, 2048, 64, dtype=torch.bfloat16, device="meta")
    program = exported(lambda q: nn.functional.scaled_dot_product_attention(q, q, q), q)
    assert estimate_memory(program).peak_bytes == 2 * q.nbytes
    layer = fx.symbolic_trace(nn.Sequential(nn.TransformerEncoderLayer(64, 8, 64, device="meta")))
    x = torch.empty(4096, 1, 64, device="meta")
    assert estimate_memory(layer, example_inputs=[x]).peak_bytes < 12 * x.nbytes


def test_storages_that_are_resized_are_followed():
    b = Builder()
    x = b.call(aten.resize_.default, b.new("x", 10), [1000])
    b.call(torch.ops.inductor.resize_storage_bytes_.default, x, 0)
    steps = b.estimates(x)[0].timeline
    assert [step[1:] for step in steps[:3]] == [(10, 10), (1010, 1000), (1000, 0)]


def test_a_recorded_value_stands_for_a_stub():
    b = Builder()
    node = b.call(lambda x: x, b.new("x", 10, "cpu"))
    node.meta["val"] = torch.empty(1000, dtype=torch.uint8)
    assert peaks(b.estimates(node)) == [1010] * 3


def test_subgraphs_are_counted_or_refused():
    def branching(x):
        return torch.cond(x[0] > 0, lambda x: x.repeat(100).sum(), lambda x: x.sum(), [x])

    def gathering(x):
        with torch.no_grad():
            return c10d.wait_tensor(c10d.all_gather_into_tensor(x + 1, 2, "0"))

    x = torch.ones(25)
    assert estimate_memory(exported(branching, x)).peak_bytes == 100 + 1 + 10_000 + 4
    with pytest.raises(ValueError, match="collective in a subgraph"):
        estimate_memory(program := exported(gathering, x))
    assert estimate_memory(program.run_decompositions({})).peak_bytes == 400


def test_a_module_and_autocast_are_left_as_they_were():
    model = nn.Sequential(nn.LSTM(4, 4))
    estimate_memory(fx.symbolic_trace(model), example_inputs=[torch.zeros(3, 1, 4)])
    assert {type(weight) for weight in model[0]._flat_weights} == {nn.Parameter}
    b = Builder()
    b.call(torch.amp._enter_autocast, "cpu")
    b.call(operator.truediv, 1, 0)
    with pytest.raises(ValueError, match="division by zero"):
        b.estimates()
    assert not torch.is_autocast_enabled("cpu")
