"""Shared buffers in real processes. They are pinned on the GPU where there is one."""

import multiprocessing
import os
import pickle
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pinhold
import pytest
from support import MIB, eventually, filled, isolated, output_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
SPAWN = multiprocessing.get_context("spawn")


def shared(host, size, value):
    buffer = host.allocate(size, shared=True)
    np.frombuffer(buffer, "u1")[:] = value
    return buffer


def scribble(host, size):
    return [filled(host, size, 0xEE) for _ in range(4)]


def serve(pipe, kept):
    """Evaluates each message, with `kept` and whatever came with it."""
    while True:
        code, *more = pipe.recv()
        pipe.send(eval(code, globals(), {"kept": kept, "more": more}))
        del more


@contextmanager
def helper(method="spawn", kept=None):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, [] if kept is None else kept))
    process.start()
    theirs.close()

    def ask(*message):
        ours.send(message)
        return ours.recv()

    ask.process = process
    try:
        yield ask
    finally:
        process.kill()
        process.join()


def test_both_processes_see_the_same_bytes_and_the_other_starts_no_cuda(host):
    buffer = shared(host, 3 * MIB + 5, 1)
    with helper() as ask:
        assert ask("kept.extend(more) or (len(kept[0]), set(bytes(kept[0])))", buffer) == (
            3 * MIB + 5,
            {1},
        )
        memoryview(buffer)[-1] = 2
        assert ask("np.from_dlpack(kept[0])[-1]") == 2
        ask("memoryview(kept[0]).__setitem__(0, 3)")
        assert memoryview(buffer)[0] == 3
        assert "libcuda" not in Path(f"/proc/{ask.process.pid}/maps").read_text()


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
@pytest.mark.parametrize("ending", ["frees", "dies"])
def test_an_argument_is_held_until_its_process_lets_go(host, method, ending):
    kept = [shared(host, 2 * MIB, 7)]
    with helper(method, kept) as ask:
        kept.pop().free()
        scribble(host, 2 * MIB)
        host.trim()
        assert ask("set(bytes(kept[0]))") == {7}
        assert host.stats().peer_held_bytes == 2 * MIB
        assert any(p["bytes_by_hold"].get("peer") == 2 * MIB for p in pinhold.snapshot())
        if ending == "frees":
            ask("kept[0].free()")
        else:
            ask.process.kill()
        assert eventually(lambda: host.stats().held_bytes == 0)
        host.trim()
        assert host.stats().reserved_bytes == 0


def test_a_view_in_the_other_process_holds_the_bytes(host):
    with helper() as ask:
        ask("kept.append(np.frombuffer(more[0], 'u1')[9:]) or more[0].free()", shared(host, 99, 4))
        scribble(host, 99)
        assert ask("set(kept[0].tolist())") == {4}


def test_a_message_on_its_way_holds_the_bytes_and_an_old_one_is_refused(host):
    message = ForkingPickler.dumps(shared(host, MIB, 5))
    scribble(host, MIB)
    assert set(bytes(pickle.loads(message))) == {5}
    assert host.stats().held_bytes == 0
    _next = shared(host, MIB, 6)
    with pytest.raises(pinhold.StaleHandleError, match="has been freed"):
        pickle.loads(message)


def test_a_buffer_can_be_passed_on_and_pinned_where_it_arrives(host):
    with helper() as first, helper() as second:
        second("kept.extend(more)", first("more[0]", shared(host, MIB, 8)))
        first.process.kill()
        scribble(host, MIB)
        opened = second("kept.pop()")
    with pytest.raises(ValueError, match="not pinned in this one"):
        opened.record_stream(0)
    with pinhold.HostAllocator().register(opened) as pinned:
        pinned.record_stream(0)
        assert set(bytes(pinned)) == {8}


def test_a_buffer_outlives_the_process_that_allocated_it():
    make = "kept.append(shared(pinhold.HostAllocator(backend='cpu'), MIB, 9)) or kept[0]"
    with helper() as ask:
        buffer, late = ask(make), ask("bytes(ForkingPickler.dumps(kept[0]))")
    assert set(bytes(buffer)) == {9}
    with pytest.raises(pinhold.StaleHandleError, match="has ended"):
        pickle.loads(late)


def test_sending_waits_for_the_copy_that_fills_it(gpu, simulated):
    stream, device, buffer = gpu.stream(), gpu.buffer(MIB), shared(simulated, MIB, 0)
    stream.copy(device, filled(simulated, MIB, 3))
    stream.copy(buffer, device)
    with ProcessPoolExecutor(1, SPAWN) as writer:
        assert set(writer.submit(bytes, buffer).result()) == {3}


def test_only_multiprocessing_sends_only_shared_buffers(host):
    buffer = shared(host, 9, 1)
    for dump, obj in [(pickle.dumps, buffer), (ForkingPickler.dumps, host.allocate(9))]:
        with pytest.raises(TypeError, match="shared=True"):
            dump(obj)
    buffer.free()
    with pytest.raises(pinhold.StaleHandleError, match="freed before it was sent"):
        ForkingPickler.dumps(buffer)


@isolated()
def test_buffers_cost_no_descriptors_and_their_number_has_a_limit():
    host = pinhold.HostAllocator()
    buffers = [shared(host, 300, i % 251) for i in range(2000)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 16,) * 2)
    opened = pickle.loads(ForkingPickler.dumps(buffers))
    assert [set(bytes(buffer)) for buffer in opened] == [{i % 251} for i in range(2000)]
    buffers = [host.allocate(1, shared=True) for _ in range(16_384 - 2000)] + buffers[:1000]
    with pytest.raises(pinhold.OutOfMemoryError, match="16384 shared buffers"):
        host.allocate(1, shared=True)
    opened.clear()
    assert host.allocate(1, shared=True).nbytes == 1


def test_a_program_that_a_holder_starts_holds_nothing():
    code = """
import subprocess, pinhold
host = pinhold.HostAllocator(backend="cpu"); buffer = host.allocate(9, shared=True)
with subprocess.Popen(["cat"], stdin=-1, stdout=-1, close_fds=False, preexec_fn=int) as cat:
    cat.stdin.write(b"x"); cat.stdin.flush(); cat.stdout.read(1)
    buffer.free(); print(host.stats().held_bytes)
"""
    assert output_of(sys.executable, "-c", code) == "0"
