"""Real NCCL on two ranks that share the GPU, with pinhold as host and device allocator."""

import gc
import itertools
import sys

import pinhold.torch
import pytest
import torch
import torch.distributed as dist
from gpu_support import stall, unrecorded_copy
from pinhold.torch import deregister_pool, mem_pool, register_pool
from ranks import hear, nccl, on_ranks, tell, values
from support import MIB, ROOT, eventually, output_of
from torch import nn

COUNT = MIB // 2


def start(rank, size, folder):
    pinhold.torch.install(device=True)
    return nccl(rank, size, folder / "nccl")


def device_stats():
    return next(pool.stats for pool in pinhold.pools() if pool.kind == "device")


def scribble():
    """Overwrites what is free, on the host and on the device."""
    for size in (256, 4096, 4 * COUNT):
        for options in ({"pin_memory": True}, {"device": "cuda"}):
            [torch.empty(size, dtype=torch.uint8, **options).fill_(0xEE) for _ in range(16)]


def full(value, count=COUNT):
    return torch.full([count], float(value), device="cuda")


@on_ranks(2)
def test_a_work_holds_a_storage_that_has_been_freed(rank, size, folder):
    start(rank, size, folder)
    stall()
    dist.all_gather_into_tensor(gathered := full(0, 2 * COUNT), full(0))
    for is_waited_for in (True, False):
        torch.cuda.synchronize()
        sent = full(rank + 1 + is_waited_for)
        address = sent.data_ptr()
        if rank == 1:
            hear(f"scribbled {is_waited_for}")
        work = pinhold.hold(sent, until=dist.all_gather_into_tensor(gathered, sent, async_op=True))
        # This is how FSDP frees, and no reference to the tensor prevents it.
        sent.untyped_storage().resize_(0)
        assert device_stats().in_flight_bytes == device_stats().collective_held_bytes == 4 * COUNT
        others = [full(-1)]
        if is_waited_for:
            work.wait()
        del work
        others.append(full(-1))
        if rank == 0:
            assert [t.data_ptr() == address for t in others] == [False, is_waited_for]
            tell(f"scribbled {is_waited_for}")
        torch.cuda.synchronize()
        assert values(gathered) == {1 + is_waited_for, 2 + is_waited_for}
        assert eventually(lambda: device_stats().held_bytes == device_stats().in_flight_bytes == 0)
        del others


class Captured:
    """Several collectives in one graph, from a pinned input to a pinned result."""

    def __init__(self, group, pool, scale):
        self.scale, self.graph = scale, torch.cuda.CUDAGraph()
        self.source, self.result = (torch.zeros(COUNT).pin_memory() for _ in range(2))
        with torch.cuda.use_mem_pool(pool):
            self.x = full(0)
        self.run(group)
        with torch.cuda.graph(self.graph):
            self.run(group)

    def run(self, group):
        # Both sides of this copy are dropped inside the capture.
        scale = torch.full([COUNT], float(self.scale)).pin_memory().cuda(non_blocking=True)
        self.x.copy_(self.source, non_blocking=True)
        dist.all_reduce(self.x, group=group)
        sent, gathered = self.x * scale, full(0, 2 * COUNT)
        work = dist.all_gather_into_tensor(gathered, sent, group, async_op=True)
        work = pinhold.hold(sent, until=work)
        sent.untyped_storage().resize_(0)
        scattered = full(-1)
        work.wait()
        dist.reduce_scatter_tensor(scattered, gathered, group=group)
        self.result.copy_(scattered, non_blocking=True)

    def check(self, rank, value):
        self.source.fill_(value + rank)
        self.graph.replay()
        torch.cuda.synchronize()
        assert values(self.result) == {2 * self.scale * (2 * value + 1)}


def capture_replay_and_tear_down(rank, is_registered, order):
    kept = {"group": dist.new_group([0, 1]), "pool": mem_pool("-".join(order))}
    dist.all_reduce(full(0), group=kept["group"])
    if is_registered:
        register_pool(kept["pool"], kept["group"])
    kept["tensors"] = [Captured(kept["group"], kept["pool"], scale) for scale in (1, 2, 3)]
    for turn, index in enumerate([0, 1, 2, 2, 0, 1, 1, 0, 2]):
        scribble()
        kept["tensors"][index].check(rank, turn)
    for index in range(3):
        kept["tensors"][index].graph.reset()
    for name in order:
        if name == "group":
            dist.destroy_process_group(kept["group"])
        if name == "pool" and "group" in kept and order[-1] == "tensors":
            assert deregister_pool(kept["pool"], kept["group"]) == is_registered
        del kept[name]
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()


def check_every_order(rank, is_registered):
    for order in itertools.permutations(["group", "pool", "tensors"]):
        capture_replay_and_tear_down(rank, is_registered, order)
    dist.destroy_process_group()

    def is_all_back():
        torch.cuda.empty_cache()
        return all(p.stats.requested_bytes + p.stats.held_bytes < MIB for p in pinhold.pools())

    assert eventually(is_all_back), pinhold.pools()


@on_ranks(2)
def test_graphs_of_collectives_on_a_plain_pool(rank, size, folder):
    start(rank, size, folder)
    check_every_order(rank, False)


@on_ranks(2)
def test_graphs_of_collectives_on_a_registered_pool(rank, size, folder):
    start(rank, size, folder)
    check_every_order(rank, True)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(3))).cuda()


def sharded(**options):
    from torch.distributed.fsdp import fully_shard

    model = mlp()
    for module in [*model, model]:
        fully_shard(module, **options)
    return model


def train(model, rank, *, captured=False):
    """The losses of some steps, and the weights after them."""
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.5), torch.zeros(32, 256, device="cuda")

    def step():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses, graph, stream = [], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(8):
            x.copy_(torch.randn(32, 256, generator=torch.Generator().manual_seed(2 * turn + rank)))
            if captured and turn == 3:
                with torch.cuda.graph(graph, stream=stream):
                    loss = step()
            scribble()
            if captured and turn >= 3:
                graph.replay()
            else:
                loss = step()
            losses.append(loss.item())
    assert losses[-1] < losses[0]
    weights = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return losses, [weight.detach().cpu().tolist() for weight in weights]


def split_in_a_graph():
    sizes, x = [3, 1000, 1, 64] * 8, torch.zeros(2, 1068 * 8, device="cuda")
    outs = [torch.empty(2, size, device="cuda") for size in sizes]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.split_with_sizes_copy(x, sizes, dim=1, out=outs)
    for _ in range(5):
        scribble()
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, outs, x.split(sizes, 1)))


@on_ranks(4)
def test_ddp_and_fsdp_match_stock_torch(rank, folder):
    """Ranks 0 and 1 are on stock torch, and 2 and 3 on pinhold."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    is_ours, place = divmod(rank, 2)
    if is_ours:
        pinhold.torch.install(device=True)
    nccl(place, 2, folder / f"nccl{is_ours}")
    split_in_a_graph()
    results = {
        "ddp": train(nn.parallel.DistributedDataParallel(mlp()), place),
        "offload": train(sharded(offload_policy=CPUOffloadPolicy()), place),
        "eager": train(sharded(), place),
        "captured": train(sharded(), place, captured=True),
    }
    assert results["captured"] == results["eager"]
    if is_ours:
        assert pinhold.host().stats().peak_reserved_bytes > 0 < device_stats().peak_reserved_bytes
        hear(f"saved {place}")
        assert results == torch.load(folder / f"stock{place}")
    else:
        torch.save(results, folder / f"stock{place}")
        tell(f"saved {place}")
    gc.collect()
    dist.destroy_process_group()


def test_a_side_stream_holds_tensors_of_torchs_own_allocator_and_pinned_ones(host):
    side, out = torch.cuda.Stream(), torch.empty(2, COUNT, device="cuda")
    for is_waited_for in (True, False):
        tensors = [full(1), torch.full([COUNT], 2.0).pin_memory()]
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
            out[0].copy_(tensors[0])
            unrecorded_copy(out[1], tensors[1].view(torch.uint8))
        work = pinhold.hold(*tensors, until=side)
        del tensors
        assert host.stats().in_flight_bytes == 4 * COUNT
        if is_waited_for:
            work.wait()
        del work
        scribble()
        torch.cuda.synchronize()
        assert [values(row) for row in out] == [{1}, {2}]
    with pytest.raises(ValueError, match="not in a live allocation"):
        pinhold.hold(torch.ones(3), until=side)


def test_estimates_are_within_two_percent_of_the_measured_peaks():
    rows = output_of(sys.executable, ROOT / "benches/estimates.py").splitlines()[-4:]
    print(*rows, sep="\n")
    for row in rows:
        estimated, measured = (float(cell) for cell in row.split("|")[2:4])
        assert estimated == pytest.approx(measured, rel=0.02), row
