"""Sleep, sending, spill, graphs, the history and `top`, two at a time."""

import json
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen

import pinhold.torch
import torch
from gpu_support import held_up, leave_room, on_gpu, on_host, pinned, spilled, uploaded, values
from pinhold.torch import mem_pool, sleep, wake
from pinhold.torch._sent_messages import sent_messages
from processes import Process, dumps
from support import MIB, PINHOLD, eventually, needs_device_mode, output_of, run, under

pytestmark = needs_device_mode
spilling = under("device", PINHOLD_SPILL="256MiB")


def copying_graph(output, source):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output.copy_(on_gpu(len(source)).copy_(source))
    return graph


@under("device", cases=[False, True])
def test_a_receiver_sleeps_and_its_graph_reads_what_the_sender_wrote_meanwhile(discard):
    sender, receiver = Process(), Process()
    message = sender("dumps(weights := uploaded(1, 64 * MIB))")
    receiver("weights, output = loads(message), on_gpu(64 * MIB)", message=message)
    receiver("graph = copying_graph(output, weights); graph.replay()")
    assert receiver("values(output)") == {1}
    for value in (2, 3):
        assert receiver(f"sleep(discard={discard}).kept_bytes") == 0
        sender(f"weights.copy_(pinned(64 * MIB, {value})); torch.cuda.synchronize()")
        assert sender(f"sleep(discard={discard}).kept_bytes") == 64 * MIB
        assert receiver("values(weights), torch.cuda.memory_reserved()") == ({value}, 0)
        sender("wake()")
        receiver("wake(); graph.replay()")
        assert receiver("values(output)") == {value}


def on_host_pages(value):
    leave_room(0)
    tensor = uploaded(value, 32 * MIB)
    leave_room(None)
    return tensor


@under("device", cases=[("sleep", 1), ("wake", 1), ("wake", 0)], PINHOLD_SPILL="256MiB")
def test_a_message_opens_that_was_made_while_a_sleep_or_wake_waited(case):
    """The driver can make torch's send wait too, with the GIL. So a read opens the gate."""
    (call, earlier_messages), receiver = case, Process()
    tensor = on_host_pages(1)
    for _ in range(earlier_messages):
        assert receiver("values(loads(m))", m=dumps(tensor)) == {1}
    opener = Popen(["sh", "-c", "cat; sleep 2; echo"], bufsize=0, stdin=PIPE, stdout=PIPE)
    with ThreadPoolExecutor() as threads, opener, held_up(torch.cuda.Stream()) as gate:
        threads.submit(opener.stdout.readinto, gate.numpy())
        waiting = threads.submit(getattr(pinhold.torch, call))
        time.sleep(0.5)
        assert not waiting.done()
        opener.stdin.close()
        message = dumps(tensor)
    waiting.result()
    assert receiver("values(loads(m))", m=message) == {1}
    wake()
    assert (values(tensor), on_host(tensor)) == ({1}, 0)


@under("device", cases=["sleep", "wake"], PINHOLD_SPILL="256MiB")
def test_a_message_opens_that_was_half_made_when_a_sleep_or_wake_began(call):
    receiver, add = Process(), sent_messages.add
    sent_messages.add = lambda *message: (getattr(pinhold.torch, call)(), add(*message))
    assert receiver("values(loads(m))", m=dumps(_kept := on_host_pages(1))) == {1}


@spilling
def test_a_spike_takes_no_page_of_a_graph_and_a_capture_no_host_page():
    source, output = uploaded(1, 32 * MIB), on_gpu(32 * MIB)
    graph = copying_graph(output, source)
    leave_room(16 * MIB)
    spike = uploaded(2, 80 * MIB)
    graph.replay()
    assert (values(output), values(spike), on_host(spike) >= 64 * MIB) == ({1}, {2}, True)
    del spike
    torch.cuda.set_per_process_memory_fraction(1.0)
    # Unlike torch.cuda.graph, this leaves the idle host pages in the cache.
    with torch.cuda.stream(torch.cuda.Stream()):
        (later := torch.cuda.CUDAGraph()).capture_begin()
        captured = on_gpu(32 * MIB).copy_(source)
        later.capture_end()
    later.replay()
    assert (values(captured), on_host(captured), spilled()) == ({1}, 0, 0)


@spilling
def test_a_graph_writes_a_spilled_tensor_through_trims_a_sleep_and_its_return():
    leave_room(32 * MIB)
    output = on_gpu(64 * MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    graph = copying_graph(output, source := on_gpu(64 * MIB))
    steps = [torch.cuda.empty_cache, lambda: (leave_room(0), sleep(), wake())]
    for value, step in enumerate(steps, start=1):
        step()
        source.copy_(pinned(64 * MIB, value))
        graph.replay()
        assert (values(output), on_host(output)) == ({value}, 32 * MIB)
    leave_room(None)
    wake()
    source.copy_(pinned(64 * MIB, 9))
    graph.replay()
    assert (values(output), spilled()) == ({9}, 0)


def weights():
    return uploaded(1, 64 * MIB)


def cache():
    return uploaded(2, 32 * MIB)


def callers_by_size(snapshot):
    blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
    return {
        block["requested_size"]: {frame["name"] for frame in block["frames"]} & {"weights", "cache"}
        for block in blocks
        if block["state"] == "active_allocated"
    }


def mapped_by(snapshot):
    signs = {"segment_map": 1, "segment_alloc": 1, "segment_unmap": -1, "segment_free": -1}
    return sum(signs.get(it["action"], 0) * it["size"] for it in snapshot["device_traces"][0])


def replayed(snapshot):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(snapshot))
        done = run(*PINHOLD, "replay", file.name, "--json", "--device", 0)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@under("device", cases=[False, True])
def test_the_history_goes_on_across_a_sleep_and_a_wake(in_a_pool):
    torch.cuda.memory._record_memory_history(stacks="python")
    if in_a_pool:
        with torch.cuda.use_mem_pool(_pool := mem_pool("p")):
            kept, dropped = weights(), cache()
    else:
        kept, dropped = weights(), cache()
    sleep()
    asleep = torch.cuda.memory._snapshot()
    assert callers_by_size(asleep) == {64 * MIB: {"weights"}, 32 * MIB: {"cache"}}
    assert replayed(asleep)["peak_live_bytes"] == 96 * MIB
    del dropped
    wake()
    later, awake = cache(), torch.cuda.memory._snapshot()
    assert (values(kept), values(later)) == ({1}, {2})
    assert callers_by_size(awake) == callers_by_size(asleep)
    actions = [it["action"] for it in awake["device_traces"][0]]
    assert [actions.count(it) for it in ("alloc", "free_requested", "free_completed")] == [3, 1, 1]
    assert mapped_by(awake) == torch.cuda.memory_reserved()
    figures = replayed(awake)
    assert figures["peak_live_bytes"] == 96 * MIB
    assert figures["recorded_reserved_bytes"] == torch.cuda.max_memory_reserved()
    assert torch.cuda._memory_viz.trace(awake)


@under("device")
def test_a_replay_counts_sleeping_tensors_as_if_they_were_awake():
    torch.cuda.memory._record_memory_history()
    with torch.cuda.use_mem_pool(pool := mem_pool("p")):
        _sleeping = weights()
    sleep(pool)
    _awake = cache()
    assert torch.cuda.memory_reserved() < 64 * MIB
    assert replayed(torch.cuda.memory._snapshot())["peak_live_bytes"] == 96 * MIB


def as_top_shows_it():
    """The reserved and the sleeping bytes of this process's device memory."""
    rows = json.loads(output_of(*PINHOLD, "top", "--json"))
    (own,) = [row for row in rows if row["pid"] == os.getpid()]
    assert own["answering"]
    stats = [pool["stats"] for pool in own["pools"] if pool["kind"] == "device"]
    return [sum(it[key] for it in stats) for key in ("reserved_bytes", "sleeping_bytes")]


def dumped_sizes():
    with tempfile.NamedTemporaryFile() as file:
        output_of(*PINHOLD, "dump", os.getpid(), file.name)
        segments = pickle.loads(Path(file.name).read_bytes())["segments"]
    blocks = (block for it in segments if it["device"] == 0 for block in it["blocks"])
    return [block["requested_size"] for block in blocks if block["state"] == "active_allocated"]


def is_in_sleep():
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is sleep.__code__ for stack in stacks for frame, _ in stack)


@under("host", "device", RANK="5")
def test_top_and_dump_answer_while_a_sleep_waits_and_while_it_lasts():
    with torch.cuda.use_mem_pool(pool := mem_pool("p")):
        tensor = weights()
    side, source = torch.cuda.Stream(), pinned(64 * MIB, 2)
    with ThreadPoolExecutor() as thread, held_up(side), side:
        tensor.copy_(source, non_blocking=True)
        sleeping = thread.submit(sleep, pool)
        assert eventually(is_in_sleep)
        assert (as_top_shows_it(), dumped_sizes()) == ([64 * MIB, 0], [64 * MIB])
        assert not sleeping.done()
    assert sleeping.result().released_bytes == 64 * MIB
    assert (as_top_shows_it(), dumped_sizes()) == ([0, 64 * MIB], [64 * MIB])
    headings, *rows = (" ".join(it.split()) for it in output_of(*PINHOLD, "top").splitlines())
    assert "reserved peak asleep" in headings
    assert f"{os.getpid()} 5 device 0 p 64.00 MiB 0 B 0 B 64.00 MiB 64.00 MiB" in rows
    wake(pool)
    assert (as_top_shows_it(), values(tensor)) == ([64 * MIB, 0], {2})
