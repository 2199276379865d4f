"""Machines other than a plain Linux host with one GPU, as the stand-in imitates them."""

import ctypes
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pinhold.torch
import pytest
import torch
from gpu_support import capturing, held_up, on_gpu, pinned, uploaded, values
from support import KIB, MIB, PINHOLD, needs_device_mode, on_standin, output_of, stderr_of_c

pytestmark = needs_device_mode
GIB = 1024 * MIB


def fill_the_device():
    rest = ctypes.c_size_t(torch.cuda.mem_get_info()[0])
    assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), rest) == 0


@on_standin("stock", "device", STANDIN_WSL=1)
def test_wsl_gets_pages_that_it_can_map():
    pool = pinhold.torch.mem_pool("kv")
    with torch.cuda.use_mem_pool(pool):
        pooled = uploaded(2, MIB)
    assert (values(uploaded(1, MIB)), values(pooled)) == ({1}, {2})


@on_standin("stock", "device", STANDIN_INTEGRATED=1)
def test_an_integrated_gpu_is_given_more_than_it_says_is_free():
    assert torch.cuda.mem_get_info()[0] < GIB
    kept = on_gpu(10 * GIB)
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(10 * GIB)
    assert torch.cuda.memory_allocated() == len(kept)


@on_standin("host", cases=[0, 1])
def test_pinned_pages_are_locked_where_registering_would_not(uses_host_page_tables):
    os.environ["STANDIN_INTEGRATED"] = str(uses_host_page_tables)
    tensor = pinned(KIB, 0)
    found = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = [f for start, end, f in found if int(start, 16) <= tensor.data_ptr() < int(end, 16)]
    assert ("lo" in flags.split()) == bool(uses_host_page_tables)


def test_doctor_names_an_integrated_gpu(standin_gpus):
    report = output_of(*PINHOLD, "doctor", "--json", STANDIN_INTEGRATED=1, **standin_gpus)
    rows = {row["topic"]: row["text"] for row in json.loads(report)["findings"]}
    assert rows["pinning"] == "4.00 MiB on the cuda backend"
    assert rows["integrated"].startswith("Stand-in: ")


@on_standin("stock", "device", STANDIN_GPUS=10)
def test_a_pool_works_with_more_gpus_than_can_be_peers():
    pool = pinhold.torch.mem_pool("kv")
    with torch.cuda.use_mem_pool(pool), stderr_of_c() as printed:
        tensor = uploaded(1, MIB)
        assert printed().count("hide some GPUs with CUDA_VISIBLE_DEVICES") == 1
    assert [at for at in range(10) if torch._C._cuda_hasPrimaryContext(at)] == [0]
    assert values(tensor) == values(tensor.to("cuda:1")) == {1}


@on_standin("stock", "device", cases=["with room", "full"])
def test_a_release_waits_for_a_peer_that_reads_the_block(device):
    tensor, out = uploaded(7, 4 * MIB), torch.empty(4 * MIB, dtype=torch.uint8, device="cuda:1")
    # These turn peer access on.
    out[:1].copy_(tensor[:1]), tensor[:1].copy_(out[:1])
    stream, word = torch.cuda.Stream(1), ctypes.c_void_p
    if device == "full":
        fill_the_device()
    hold = held_up(stream)
    hold.__enter__()
    arguments = out.data_ptr(), tensor.data_ptr(), len(out), 3, stream.cuda_stream
    assert ctypes.CDLL(None).cudaMemcpyAsync(*map(word, arguments)) == 0
    del tensor
    threading.Timer(0.2, hold.__exit__, [None] * 3).start()
    torch.cuda.empty_cache()
    assert (stream.query(), torch.cuda.memory_reserved(0), values(out)) == (True, 0, {7})


@on_standin("device", cases=["before", "after"], STANDIN_GPUS=10)
def test_a_pool_takes_only_the_peers_that_torch_enables(when):
    if when == "before":
        on_gpu(1).to("cuda:9").to("cuda:0")
    with torch.cuda.use_mem_pool(_pool := pinhold.torch.mem_pool("kv")):
        pooled = uploaded(1, MIB)
    for tensor in (uploaded(1, MIB), pooled):
        assert values(tensor.copy_(tensor.to("cuda:9"))) == {1}


@on_standin("stock", "device")
def test_a_release_on_a_full_device_spares_a_capture_on_another():
    tensors, graph = [on_gpu(64 * MIB), on_gpu(64 * MIB)], torch.cuda.CUDAGraph()
    with torch.cuda.device(1):
        out = on_gpu(MIB)
        with capturing(graph, torch.cuda.Stream(), capture_error_mode="thread_local"):
            out.fill_(1)
            with ThreadPoolExecutor(1) as on_gpu_0:
                while tensors:
                    on_gpu_0.submit(fill_the_device).result()
                    tensors.pop()
                    on_gpu_0.submit(torch.cuda.empty_cache).result()
    graph.replay()
    assert torch.cuda.memory_reserved(0) == 0
