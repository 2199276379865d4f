"""`estimate_memory` beside the peaks that torch measures. Two NCCL ranks share one GPU."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from pinhold.torch import estimate_memory
from tables import print_table
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def step(model: nn.Module, x: torch.Tensor, *, backward: bool) -> Case:
    model.to("cuda", torch.bfloat16)
    weights = {name: p.detach().requires_grad_(backward) for name, p in model.named_parameters()}

    def run(weights: dict[str, torch.Tensor], x: torch.Tensor) -> Any:
        y = torch.func.functional_call(model, weights, (x,))
        return torch.autograd.grad(y.square().mean(), list(weights.values())) if backward else y

    return run, (weights, x)


def mlp() -> Case:
    layers = [layer for _ in range(4) for layer in (nn.Linear(4096, 4096), nn.GELU())]
    return step(nn.Sequential(*layers), randn(8192, 4096), backward=True)


def block(backward: bool) -> Case:
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, activation="gelu", batch_first=True)
    return step(layer, randn(16, 1024, 1024), backward=backward)


def overlapped() -> Case:
    """Each layer's weight is cast and gathered while the layer before it runs."""
    c10d, group = torch.ops._c10d_functional, dist.distributed_c10d._get_default_group().group_name

    def run(shards: list[torch.Tensor], x: torch.Tensor) -> Any:
        coming = c10d.all_gather_into_tensor(shards[0].bfloat16(), 2, group)
        for shard in shards[1:]:
            weight = c10d.wait_tensor(coming)
            coming = c10d.all_gather_into_tensor(shard.bfloat16(), 2, group)
            x = (x @ weight).relu()
        return c10d.wait_tensor(
            c10d.reduce_scatter_tensor(x @ c10d.wait_tensor(coming), "sum", 2, group)
        )

    return run, ([randn(2048, 4096).float() for _ in range(3)], randn(4096, 4096))


CASES: dict[str, Callable[[], Case]] = {
    "MLP, forward and backward": mlp,
    "Transformer block, forward": lambda: block(False),
    "Transformer block, forward and backward": lambda: block(True),
    "Layers with overlapped all-gathers, on NCCL": overlapped,
}


def measured_peak(graph: Any, inputs: tuple[Any, ...]) -> int:
    """The first run lets libraries take their workspaces, which are not the graph's."""
    with torch.no_grad():
        graph(*inputs)
        torch.cuda.synchronize()
        others = torch.cuda.memory_allocated() - sum(t.nbytes for t in tree_leaves(inputs))
        torch.cuda.reset_peak_memory_stats()
        graph(*inputs)
    return int(torch.cuda.max_memory_allocated() - others)


def run_rank(rank: int, folder: str) -> None:
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    rows: list[list[float | str]] = []
    for name, make in CASES.items():
        function, inputs = make()
        graph = make_fx(function, tracing_mode="fake")(*inputs)
        peaks = [estimate_memory(graph).peak_bytes, measured_peak(graph, inputs)]
        peaks.append(estimate_memory(graph, "last_use").peak_bytes)
        rows.append([name, *(peak / 2**20 for peak in peaks)])
    dist.destroy_process_group()
    if rank == 0:
        print_table(["Peak (MiB)", "Estimated", "Measured", "By `last_use`"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (scratch,), 2)  # type: ignore[attr-defined,no-untyped-call]
