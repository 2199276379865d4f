"""Threads that exit with cached blocks, and forks among threads that allocate."""

import ctypes
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pinhold
import pytest
from c_support import entry_points, pool_entry_points
from fault_support import device_bytes, is_empty, stamped, ways_to_pin, world_of_one
from support import KIB, MIB, eventually, in_a_fork, isolated, stderr_of_c


def on_a_thread(body):
    """Returns once the thread is gone, which is after `join` and its native destructors."""
    with ThreadPoolExecutor(1) as threads:
        task = Path(f"/proc/self/task/{threads.submit(threading.get_native_id).result()}")
        result = threads.submit(body).result()
    assert eventually(lambda: not task.exists())
    return result


def test_the_caches_of_threads_that_have_exited_serve_other_threads(host):
    def cache_half_a_mib():
        return {buffer.ptr for buffer in [host.allocate(4 * KIB) for _ in range(128)]}

    for _ in range(20):
        on_a_thread(cache_half_a_mib)
    assert host.stats().peak_reserved_bytes == 2 * MIB
    assert is_empty(host)


@pytest.mark.parametrize("way", ["plain", "pool", "shared", "register"])
def test_a_block_stays_held_after_the_thread_that_freed_it_has_exited(gpu, simulated, way):
    pin, stream, own = ways_to_pin(simulated)[way], gpu.stream(), threading.local()
    outs = [gpu.buffer(KIB) for _ in range(100)]

    def stage():
        for value, out in enumerate(outs):
            # The last one is freed by the exit itself.
            own.buffer = stamped(pin(KIB), value)
            stream.copy(out, own.buffer)

    on_a_thread(stage)
    on_a_thread(lambda: [stamped(pin(KIB), 0xEE) for _ in range(200)])
    assert simulated.stats().stream_held_bytes == 100 * KIB
    stream.synchronize()
    assert [set(out.read()) for out in outs] == [{value} for value in range(100)]
    assert eventually(lambda: is_empty(simulated))


@isolated()
def test_a_thread_that_outlives_its_allocator_leaves_no_pages():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:pinhold")

    def use_and_drop():
        host = pinhold.HostAllocator()
        for size in (KIB, 2 * KIB, KIB):
            host.allocate(size)
        assert mappings()

    on_a_thread(use_and_drop)
    assert mappings() == 0


@contextmanager
def churning(*actions):
    """Repeats each action on a thread of its own, and raises what any of them did."""
    done = threading.Event()

    def repeat(action):
        while not done.is_set():
            action()

    # A first call may import, and Python leaves that module locked in a child forked meanwhile.
    for action in actions:
        action()
    with ThreadPoolExecutor(len(actions)) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


def in_many_forks(body, times=25):
    for _ in range(times):
        in_a_fork(lambda: (signal.alarm(20), body()))


@isolated(PINHOLD_HISTORY=1)
def test_a_fork_among_threads_that_pin_harms_neither_side():
    host = pinhold.HostAllocator(limit="64MiB", max_idle=0)
    ways, is_real = ways_to_pin(host), host.backend == "cuda"

    def use(pin, value=1):
        for size in (KIB, 256 * KIB):
            with stamped(pin(size), value) as buffer:
                buffer.record_stream(0)
                assert bytes(buffer).count(value) == size

    def look():
        host.trim()
        pinhold.snapshot()

    def child():
        for pin in ways.values():
            with ExitStack() as stack:
                if is_real:
                    stack.enter_context(pytest.raises(pinhold.DriverError, match="forked after"))
                use(pin, 0xEE)
        pinhold.snapshot()

    kept = [stamped(pin(KIB), 2) for pin in ways.values()]
    with churning(look, *(lambda pin=pin: use(pin) for pin in ways.values())):
        in_many_forks(lambda: (kept.clear(), child()))
    assert [set(bytes(buffer)) for buffer in kept] == [{2}] * len(ways)
    kept.clear()
    assert eventually(lambda: is_empty(host))


@isolated(PINHOLD_BACKEND="cpu")
def test_a_fork_among_threads_that_use_device_and_symmetric_memory_harms_neither_side():
    (malloc, free), (pool_malloc, pool_free, _pool) = entry_points(), pool_entry_points()
    kept = malloc(KIB, 0, None)
    ctypes.memset(kept, 1, KIB)

    def child():
        free(kept)
        ctypes.memset(malloc(KIB, 0, None), 0xEE, KIB)
        with pytest.raises(pinhold.StaleHandleError, match="parent process"):
            world.allocate(KIB)
        pinhold.snapshot()

    with world_of_one() as world:
        with churning(
            lambda: free(malloc(KIB, 0, None)),
            lambda: pool_free(pool_malloc(2 * MIB, 0, None)),
            lambda: (world.rendezvous(world.allocate(KIB)), world.trim()),
        ):
            in_many_forks(child)
        assert eventually(lambda: world.stats().held_bytes == 0)
    assert (set(ctypes.string_at(kept, KIB)), device_bytes()) == ({1}, KIB)


@isolated(PINHOLD_BACKEND="cpu")
def test_a_fork_while_another_thread_prints_a_complaint_does_not_hang():
    (malloc, _), sizes = entry_points(), itertools.count(-1, -1)
    with stderr_of_c(), churning(lambda: malloc(next(sizes), 0, None)):
        in_many_forks(lambda: malloc(-1, 0, None), times=50)
