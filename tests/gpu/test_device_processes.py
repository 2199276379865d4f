"""Device memory in programs of their own: NCCL's ranks, the bare entry points, and exit."""

import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pinhold.torch
import pytest
import torch
from gpu_support import on_gpu, stall, values
from ranks import own_host
from support import MIB, PINHOLD, ROOT, isolated, output_of, run


@pytest.mark.parametrize("allocator", ["stock", "pinhold"])
def test_pools_are_registered_with_nccl(allocator, tmp_path):
    def rank(number):
        return run(
            *(
                sys.executable,
                ROOT / "tests/gpu/nccl_rank.py",
                number,
                tmp_path / "store",
                allocator,
            ),
            **own_host(number),
            GLOO_SOCKET_IFNAME="lo",
            NCCL_DEBUG="INFO",
            NCCL_DEBUG_SUBSYS="REG",
            NCCL_DEBUG_FILE=tmp_path / f"log{number}",
        )

    with ThreadPoolExecutor(2) as ranks:
        done = list(ranks.map(rank, range(2)))
    assert [(d.returncode, "finished" in d.stdout) for d in done] == [(0, True)] * 2, "\n".join(
        d.stderr for d in done
    )


@isolated()
def test_the_entry_points_can_be_torchs_whole_allocator():
    torch.cuda.memory.change_current_allocator(
        torch.cuda.memory.CUDAPluggableAllocator(
            pinhold.torch.library_path(), "pinhold_malloc", "pinhold_free"
        )
    )
    x, graph = on_gpu(8 * MIB).fill_(1), torch.cuda.CUDAGraph()
    assert (on_gpu(0).sum().item(), values(x + x)) == (0, {2})
    assert on_gpu(MIB).data_ptr() == on_gpu(MIB).data_ptr()

    with torch.cuda.graph(graph):
        y, stream = (x + x) + x, torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        others = [on_gpu(8 * MIB).fill_(0xEE) for _ in range(3)]
    torch.cuda.synchronize()
    graph.replay()
    assert [values(tensor) for tensor in (y, *others)] == [{3}, {0xEE}, {0xEE}, {0xEE}]

    total = torch.cuda.mem_get_info()[1]
    with torch.cuda.stream(stream):
        stall()
        x.copy_(on_gpu(int(0.6 * total))[: len(x)].fill_(9))
    assert on_gpu(int(0.75 * total)).data_ptr()
    assert values(x) == {9}


@isolated()
def test_a_tensor_from_a_stock_process_can_be_received():
    tensor = on_gpu(MIB).fill_(7)
    torch.cuda.synchronize()
    receiver = (
        "import pickle, sys, torch; print(pickle.loads(bytes.fromhex(sys.argv[1])).max().item())"
    )
    message = ForkingPickler.dumps(tensor).hex()
    assert (
        output_of(*PINHOLD, "run", "--device", "--", sys.executable, "-c", receiver, message) == "7"
    )


@isolated(PINHOLD_DEVICE=1)
def test_a_program_may_exit_with_everything_alive_and_busy():
    pinhold.torch.install()
    pool, graph = pinhold.torch.mem_pool("kept"), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        x = on_gpu(MIB).fill_(1)
    with torch.cuda.graph(graph):
        y = x + x
    stall()
    graph.replay()
    sys.kept = pool, graph, x, y


@isolated(PINHOLD_DEVICE=1)
def test_a_failed_capture_leaves_the_device_allocator_usable():
    pinhold.torch.install()
    x, before = on_gpu(8 * MIB).fill_(1), torch.cuda.current_stream()
    with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        (x + x).cpu()
    torch.cuda.set_stream(before)
    assert values(x + x) == {2}
    assert not any(pool.recording for pool in pinhold.pools())
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 10 * MIB
