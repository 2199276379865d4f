"""Tensors that do not fit, and lie partly in host memory."""

import ctypes
import json
import os
import pickle
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pinhold
import pinhold.torch
import pytest
import torch
from gpu_support import held_up, leave_room, on_gpu, on_host, pinned, spilled, uploaded, values
from pinhold.torch import explain, mem_pool, sleep, wake
from processes import Process, dumps, stock_receiver
from support import MIB, PINHOLD, needs_device_mode, output_of, run, under

pytestmark = needs_device_mode
spilling = under("device", PINHOLD_SPILL="256MiB")
ONE_SPILL = """
import torch
torch.cuda.set_per_process_memory_fraction(65 * 2**20 / torch.cuda.mem_get_info()[1])
torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
"""


def default_pool():
    return next(it.stats for it in pinhold.pools() if (it.kind, it.role) == ("device", "default"))


@under("device")
def test_it_is_off_until_it_is_asked_for():
    leave_room(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        on_gpu(100 * MIB)
    assert ("spill" in str(raised.value), spilled(), spilled("peak")) == (False, 0, 0)
    pinhold.torch.install(spill="36MiB")
    pinhold.torch.install()
    assert on_host(on_gpu(100 * MIB)) == 36 * MIB
    torch.cuda.empty_cache()
    pinhold.torch.install(spill=0)
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(100 * MIB)


@spilling
def test_the_shortfall_spills_with_one_warning_and_the_next_tensor_does_not():
    leave_room(64 * MIB)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        tensors = [uploaded(1, 100 * MIB), uploaded(2, 8 * MIB)]
    (text,) = [str(it.message) for it in said if "pinhold" in str(it.message)]
    assert all(it in text for it in ("36.00 MiB of a request for 100.00", "256.00 MiB", "wake()"))
    assert list(map(on_host, tensors)) == [36 * MIB, 8 * MIB]
    assert (spilled(), torch.cuda.memory_reserved()) == (44 * MIB, 64 * MIB)
    assert (torch.cuda.memory_allocated(), list(map(values, tensors))) == (108 * MIB, [{1}, {2}])
    del tensors
    assert (on_host(on_gpu(64 * MIB)), on_host(on_gpu(8)), spilled()) == (0, 0, 0)
    assert spilled("peak") == 44 * MIB
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    assert (spilled("peak"), default_pool().peak_spilled_bytes) == (0, 44 * MIB)
    assert torch.cuda.memory_snapshot() == []


@under("device", PINHOLD_SPILL="0.25%")
def test_past_the_spill_size_the_usual_error_names_it():
    size = torch.cuda.get_device_properties(0).total_memory // 400
    leave_room(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to") as raised:
        on_gpu(64 * MIB + size + 1)
    assert f"The spill size of {size / MIB:.2f} MiB is too small" in str(raised.value)
    fitting = size - size % (2 * MIB)
    assert (spilled("peak"), on_host(on_gpu(64 * MIB + fitting))) == (0, fitting)


@spilling
def test_pools_and_captures_get_the_error():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    leave_room(64 * MIB)
    scopes = [torch.cuda.use_mem_pool(pool) for pool in (torch.cuda.MemPool(), mem_pool("named"))]
    for scope in [*scopes, torch.cuda.graph(graph, stream=stream)]:
        with scope, pytest.raises(torch.OutOfMemoryError, match="is not for the pools of graphs"):
            on_gpu(100 * MIB)
    assert spilled("peak") == 0


@spilling
def test_a_request_that_waits_while_legacy_memory_is_turned_on_leaves_that_no_pages():
    side, raw = torch.cuda.Stream(), ctypes.c_void_p()
    on_gpu(1)
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(raw), 1) == 0
    leave_room(8 * MIB)
    # Only a wait for the device makes this stream's idle pages another's.
    with torch.cuda.stream(torch.cuda.ExternalStream(raw.value)):
        on_gpu(8 * MIB)
    with ThreadPoolExecutor() as thread, held_up(side):
        request = thread.submit(lambda: on_host(on_gpu(32 * MIB)))
        time.sleep(0.5)
        assert not request.done()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    assert request.result() > 0
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert output_of(*stock_receiver(_kept := uploaded(3, 4 * MIB))).startswith("tensor(3,")


@spilling
def test_a_wake_brings_what_fits_to_the_device_and_a_graph_goes_on_reading_it():
    graph, output = torch.cuda.CUDAGraph(), on_gpu(80 * MIB)
    leave_room(64 * MIB)
    spike, state = on_gpu(48 * MIB), uploaded(3, 80 * MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    with torch.cuda.graph(graph):
        output.copy_(state)
    leave_room(0)
    wake()
    assert on_host(state) == 64 * MIB
    del spike
    wake()
    assert on_host(state) == spilled() == 16 * MIB
    graph.replay()
    assert values(output) == {3}
    leave_room(None)
    state.copy_(pinned(80 * MIB, 4), non_blocking=True)
    wake()
    graph.replay()
    assert (on_host(state), spilled(), values(output)) == (0, 0, {4})


@under("device", cases=[False, True], PINHOLD_SPILL="256MiB")
def test_spilled_tensors_sleep(discard):
    leave_room(64 * MIB)
    tensors = [uploaded(1, 100 * MIB), uploaded(2, 8)]
    report = sleep(discard=discard)
    assert (report.released_bytes, report.kept_bytes) == (64 * MIB, 0)
    assert (torch.cuda.memory_reserved(), "more is asleep" in explain()) == (0, True)
    wake()
    expected = [{0}, {0}] if discard else [{1}, {2}]
    assert (list(map(values, tensors)), on_host(tensors[0])) == (expected, 36 * MIB)
    sleep()
    torch.cuda.set_per_process_memory_fraction(1.0)
    wake()
    assert (list(map(values, tensors)), spilled()) == (expected, 0)


@spilling
def test_a_spilled_tensor_is_shared_with_another_process_and_stays_while_that_has_it():
    receiver = Process()
    leave_room(64 * MIB)
    tensor = uploaded(1, 100 * MIB)
    receiver("tensor = loads(message)", message=dumps(tensor))
    leave_room(None)
    wake()
    assert (receiver("values(tensor)"), on_host(tensor)) == ({1}, 36 * MIB)
    receiver("tensor.copy_(pinned(len(tensor), 2)); torch.cuda.synchronize(); del tensor")
    wake()
    assert (values(tensor), on_host(tensor)) == ({2}, 0)
    assert receiver("values(loads(message))", message=dumps(tensor)) == {2}


@spilling
def test_every_view_of_the_memory_shows_it():
    torch.cuda.memory._record_memory_history()
    leave_room(64 * MIB)
    on_gpu(120 * MIB)
    _kept, stats = on_gpu(100 * MIB), default_pool()
    assert (stats.spilled_bytes, stats.peak_spilled_bytes) == (36 * MIB, 56 * MIB)
    (pool,) = [it for it in pinhold.snapshot() if (it["kind"], it["role"]) == ("device", "default")]
    assert (pool["bytes_by_hold"]["owner"], pool["bytes_by_hold"]["idle"]) == (64 * MIB, 0)
    text = explain()
    assert "36.00 MiB more has spilled (peak 56.00 MiB). The host pages have 56.00 MiB" in text
    assert f"{torch.cuda.mem_get_info()[1] / MIB:.0f} MiB" in text
    assert "wake()" not in text
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert "wake()" in explain()
    rows = [
        it for it in output_of(*PINHOLD, "top").splitlines() if it.split()[0] == str(os.getpid())
    ]
    assert sum("36.00 MiB (peak 56.00 MiB)" in row for row in rows) == 1
    (own,) = [
        it for it in json.loads(output_of(*PINHOLD, "top", "--json")) if it["pid"] == os.getpid()
    ]
    assert max(pool["stats"]["spilled_bytes"] for pool in own["pools"]) == 36 * MIB
    assert torch.cuda._memory_viz.segsum(pickle.loads(pickle.dumps(torch.cuda.memory._snapshot())))


def test_an_unmodified_program_warns_and_reports(torch_gpus):
    command = *PINHOLD, "run", "--device", "--spill", "1 GB", "--report", "--", sys.executable
    done = run(*command, "-c", ONE_SPILL, **torch_gpus | {"PYTHONWARNINGS": ""})
    assert (done.returncode, done.stderr.count("has spilled to host memory.")) == (0, 1), (
        done.stderr
    )
    assert "GPU 0 has spilled to host memory: 36.00 MiB at the peak, and 0 B now" in done.stderr
