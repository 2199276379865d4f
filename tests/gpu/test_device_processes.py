"""Device memory in programs of their own: NCCL's ranks, the bare entry points, and exit."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pinhold.torch
import pytest
import torch
from gpu_support import filled, on_gpu, stall, values
from ranks import own_host
from support import MIB, PINHOLD, ROOT, isolated, output_of, run, under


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


@pytest.mark.alone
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


@under("stock", "device")
def test_two_threads_that_fit_under_a_cap_never_run_out():
    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    own, reader, stop = torch.cuda.Stream(), torch.cuda.Stream(), threading.Event()

    def load():
        while not stop.wait(0.002):
            with own:
                batch = on_gpu(200 * MIB)
            reader.wait_stream(own)
            with reader:
                torch.cuda._sleep(10_000_000)
                batch.fill_(1)
            batch.record_stream(reader)
            del batch

    with ThreadPoolExecutor(1) as thread:
        loader = thread.submit(load)
        try:
            for _ in range(100):
                time.sleep(0.02)
                on_gpu(700 * MIB)
        finally:
            stop.set()
        loader.result()
    assert torch.cuda.memory_stats()["num_alloc_retries"] > 50


@under("stock", "device")
def test_the_stream_sanitizer_finds_a_race_and_no_false_one():
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = filled(1) * 2
        del x
        torch.cuda.empty_cache()
    x = filled(1)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(_sanitizer.CUDASanitizerErrors):
        x.add_(1)


@pytest.mark.parametrize("options", [[], ["--device"]])
def test_a_toolkits_stubs_on_the_path_change_nothing(options):
    stub = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")
    assert stub.exists(), "this test needs a CUDA toolkit"
    code = (
        "import torch; x = torch.ones(9, pin_memory=True); import pinhold.torch\n"
        "print(x.is_pinned(), x.cuda().sum().item(), pinhold.torch.status().backend)"
    )
    path = f"{stub.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    command = (*PINHOLD, "run", *options, "--", sys.executable, "-c", code)
    assert output_of(*command, LD_LIBRARY_PATH=path) == "True 9.0 cuda"


@under("host", PINHOLD_BACKEND="cpu")
def test_the_cpu_backend_leaves_a_real_gpus_pinned_memory_to_torch():
    with pytest.warns(UserWarning, match="torch keeps its own pinned allocator"):
        tensor = torch.ones(9, pin_memory=True)
    out, graph = torch.zeros(9, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.copy_(tensor, non_blocking=True)
    graph.replay()
    assert (tensor.is_pinned(), out.sum().item()) == (True, 9)
