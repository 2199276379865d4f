"""Bad calls and hard conditions, at every way in. Most run on the GPU where there is one."""

import ctypes
import errno
import os
import pickle
import resource
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pinhold
import pytest
from pinhold import _doctor, _native, symm
from pinhold._cli import main
from ranks import fill, on_ranks, values
from support import (
    KIB,
    MIB,
    eventually,
    filled,
    in_a_fork,
    isolated,
    stderr_of_c,
)
from test_device import entry_points

# Each side of where a signed word overflows, and where rounding up overflows an unsigned one.
HUGE = [2**62, 2**63 - 2 * MIB, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2 * MIB, 2**64 - 1, 2**64]
NO_DESCRIPTORS = os.strerror(errno.EMFILE)


@contextmanager
def world_of_one(**options):
    with (
        tempfile.TemporaryDirectory() as folder,
        symm.init(rank=0, world_size=1, store=folder, **options) as world,
    ):
        yield world


def ways_to_pin(host):
    """Functions from a size to a buffer."""
    pool = host.create_pool("named")

    def in_a_pool(size):
        with pool.use():
            return host.allocate(size)

    return {
        "plain": host.allocate,
        "pool": in_a_pool,
        "shared": lambda size: host.allocate(size, shared=True),
        "register": lambda size: host.register(np.zeros(size, "u1")),
    }


def stamped(buffer, value):
    np.frombuffer(buffer, "u1")[:] = value
    return buffer


def is_empty(host):
    host.trim()
    stats = host.stats()
    return (stats.requested_bytes, stats.held_bytes, stats.reserved_bytes) == (0, 0, 0)


def device_bytes(figure="requested_bytes"):
    return sum(getattr(pool.stats, figure) for pool in pinhold.pools() if pool.kind == "device")


def pool_entry_points():
    """What `mem_pool` gives to torch, and the object that keeps them."""
    pool, word = _native.DevicePool(), ctypes.c_void_p
    pool.open(0, (0, 1), "named", None)
    malloc, free = pool.entry_points()
    malloc = ctypes.CFUNCTYPE(word, ctypes.c_ssize_t, ctypes.c_int, word)(malloc)
    free = ctypes.CFUNCTYPE(None, word, ctypes.c_ssize_t, ctypes.c_int, word)(free)
    return malloc, lambda address: free(address, 0, 0, None), pool


# Double and foreign frees


@isolated()
def test_a_foreign_free_is_named_and_frees_nothing():
    malloc, free = entry_points()
    small, large = malloc(KIB, 0, None), malloc(5 * MIB, 0, None)
    host, pageable = pinhold.HostAllocator(), ctypes.create_string_buffer(64)
    with world_of_one() as world, stderr_of_c() as errors:
        pinned, symmetric = host.allocate(KIB), world.allocate(KIB)
        inside = [small + 1, small + 512, large + 512, large + 2 * MIB, large + 5 * MIB - 1]
        foreign = [pinned.ptr, symmetric.ptr, ctypes.addressof(pageable), 1, *HUGE[:-1]]
        for stray in inside + foreign:
            free(stray)
            assert f"ignores {stray:#x}:" in errors().splitlines()[-1]
        assert host.stats().requested_bytes == world.stats().requested_bytes == KIB
    assert device_bytes() == KIB + 5 * MIB
    assert not {small, large} & {malloc(size, 0, None) for size in (KIB, 5 * MIB)}


@isolated()
def test_racing_double_frees_give_a_block_to_one_next_owner():
    for malloc, free, *_pool in (entry_points(), pool_entry_points()):
        kept = malloc(KIB, 0, None)
        blocks = [malloc(size, 0, None) for size in (KIB, 2 * MIB) * 20]
        with stderr_of_c() as errors, ThreadPoolExecutor(2) as threads:
            list(threads.map(free, sorted(blocks * 2)))
            assert all(f"ignores {block:#x}:" in errors() for block in blocks)
        assert device_bytes() == KIB
        again = {malloc(size, 0, None) for size in (KIB, 2 * MIB) * 40}
        assert len(again - {kept, None}) == 80
        for block in (kept, *again):
            free(block)
        assert device_bytes() == 0


# Sizes near 2^63


@pytest.mark.parametrize("limit", [None, 8 * MIB, 2**63 - 1, 2**63, 2**64 - 2])
def test_a_huge_request_is_refused_under_any_limit(limit):
    host = pinhold.HostAllocator(limit, max_idle=limit)
    pool, kept = host.create_pool("bounded", limit), filled(host, KIB, 1)
    assert (host.limit, host.max_idle, pool.limit) == (limit,) * 3
    before = host.stats()

    def in_the_pool(size):
        with pool.use():
            host.allocate(size)

    for size in HUGE:
        for request in (
            host.allocate,
            in_the_pool,
            lambda size: host.allocate(size, shared=True),
            lambda size: host.empty((2, size // 2), "u1"),
        ):
            with pytest.raises(pinhold.OutOfMemoryError, match=r"requested \d+\.00 EiB"):
                request(size)
        is_over = limit is not None and min(size, 2**64 - 1) > limit
        with pytest.raises(ValueError if is_over else pinhold.OutOfMemoryError, match="EiB"):
            host.reserve(size)
    assert host.stats() == before
    in_the_pool(3 * MIB)
    assert (kept == 1).all()
    del kept
    assert is_empty(host)


@pytest.mark.parametrize("size", HUGE[:3])
def test_a_huge_view_is_not_registered(host, size):
    array = np.zeros(KIB, "u1")
    with pytest.raises(ValueError, match=r"not in this process's memory|not mapped"):
        host.register(np.lib.stride_tricks.as_strided(array, (size,)))
    host.register(array).free()
    assert is_empty(host)


@isolated()
def test_a_huge_request_for_device_or_symmetric_memory_is_refused():
    for malloc, free, *_pool in (entry_points(), pool_entry_points()):
        for size in HUGE[:-1]:
            with stderr_of_c() as errors:
                # The same complaint is not printed twice running.
                malloc(8, -1, None)
                assert malloc(size, 0, None) is None
                assert ("out of memory" if size < 2**63 else "negative") in errors()
        block = malloc(KIB, 0, None)
        assert device_bytes() == KIB
        free(block)
        assert device_bytes() == 0
    with world_of_one() as world:
        for size in HUGE:
            with pytest.raises(pinhold.OutOfMemoryError, match=r"requested \d+\.00 EiB"):
                world.allocate(size)
        assert world.stats().reserved_bytes == 0
        assert world.allocate(KIB).nbytes == KIB


def test_a_huge_reserve_is_refused_by_the_command_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--limit", str(2**63 - 1), "--reserve", str(2**63), "--", "/no/program"])
    assert "a reserve of 8.00 EiB does not fit" in capsys.readouterr().err


# A destroyed stream


@pytest.mark.parametrize("way", ["plain", "pool", "shared", "register"])
@pytest.mark.parametrize("size", [KIB, 2 * MIB])
def test_a_copy_holds_its_block_after_its_stream_is_destroyed(gpu, simulated, way, size):
    pin, stream, out = ways_to_pin(simulated)[way], gpu.stream(), gpu.buffer(size)
    buffer = stamped(pin(size), 1)
    stream.copy(out, buffer)
    del stream, buffer
    for _ in range(4):
        stamped(pin(size), 0xEE)
    simulated.trim()
    assert (simulated.stats().stream_held_bytes, set(out.read())) == (size, {0})
    # This fits only once the copy has run.
    simulated.limit = 4 * MIB
    filled(simulated, 4 * MIB, 0xEE)
    assert set(out.read()) == {1}
    assert is_empty(simulated)


def test_a_live_buffer_can_wait_for_a_destroyed_stream(gpu, simulated):
    stream, out, buffer = gpu.stream(), gpu.buffer(KIB), stamped(simulated.allocate(KIB), 1)
    stream.copy(out, buffer)
    del stream
    assert not buffer.is_idle()
    buffer.wait()
    assert (buffer.is_idle(), set(out.read())) == (True, {1})


def test_a_graph_outlives_the_stream_that_captured_it(gpu, simulated):
    stream, out = gpu.stream(), gpu.buffer(KIB)
    with stream.capture() as graph:
        stream.copy(out, filled(simulated, KIB, 1))
    del stream
    filled(simulated, KIB, 0xEE)
    graph.replay()
    assert set(out.read()) == {1}
    graph.destroy()
    assert is_empty(simulated)


def test_the_handle_of_a_destroyed_simulated_stream_is_refused(gpu, simulated):
    _, handle = gpu.stream().__cuda_stream__()
    with world_of_one(backend=gpu) as world:
        for allocate in (*ways_to_pin(simulated).values(), world.allocate):
            with allocate(KIB) as buffer, pytest.raises(pinhold.DriverError, match="stream"):
                buffer.record_stream(handle)
        assert eventually(lambda: world.stats().held_bytes == 0)
    assert is_empty(simulated)


@isolated(PINHOLD_BACKEND="cpu")
def test_device_memory_that_is_cached_for_a_destroyed_stream_is_not_lost():
    (malloc, free), stream = entry_points(), _native.Gpu.default().stream()
    most, handle = _native.DevicePool.device_bytes(0) * 3 // 5, stream.handle()
    block = malloc(most, 0, handle)
    del stream
    with stderr_of_c() as errors:
        free(block)
        assert (device_bytes(), errors()) == (0, "")
        assert malloc(most, 0, None)
        assert malloc(KIB, 0, handle) is None
        assert "stream" in errors()


@pytest.mark.kernels
@pytest.mark.parametrize("way", ["pool", "shared", "register"])
def test_a_real_stream_may_be_destroyed_with_its_copy_queued(host, way):
    import cupy
    import torch
    from gpu_support import stall

    pin, out = ways_to_pin(host)[way], cupy.empty(MIB, np.uint8)
    stream, buffer = cupy.cuda.Stream(non_blocking=True), stamped(pin(MIB), 1)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stall()
    out.set(np.frombuffer(buffer, "u1"), stream)
    buffer.record_stream(stream)
    del stream, buffer
    stamped(pin(MIB), 0xEE)
    torch.cuda.synchronize()
    assert (out.get() == 1).all()
    assert eventually(lambda: is_empty(host))


# Exhausted descriptors


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextmanager
def spare_descriptors(count):
    usual, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, usual[1]))
    try:
        with suppress(OSError):
            while True:
                taken.append(os.dup(2))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def refusals_until_it_works(attempt):
    """The errors of `attempt` with no descriptor to spare, then with one, and so on."""
    refusals = []
    for count in range(64):
        try:
            with spare_descriptors(count):
                attempt()
            return refusals
        except pinhold.PinholdError as error:
            refusals.append(str(error))
    raise AssertionError(refusals[-1])


def names_descriptors(refusals, backend):
    """CUDA's own errors do not say that descriptors are what it lacks."""
    causes = [NO_DESCRIPTORS] + ["CUDA error", "cannot be shared"] * (backend == "cuda")
    return all(any(cause in refusal for cause in causes) for refusal in refusals)


@isolated()
def test_pinning_names_a_lack_of_descriptors_and_leaks_none():
    def pin(way):
        host = pinhold.HostAllocator()
        try:
            if way == "reserve":
                host.reserve(4 * MIB)
            else:
                stamped(ways_to_pin(host)[way](KIB), 1)
        finally:
            host.reserve(0)
            assert is_empty(host)

    pin("shared")
    backend, before = pinhold.HostAllocator().backend, descriptors()
    for way in ("plain", "pool", "shared", "reserve"):
        refusals = refusals_until_it_works(lambda way=way: pin(way))
        # CUDA's own allocator may need no descriptor.
        assert refusals or (backend == "cuda" and way != "shared")
        assert names_descriptors(refusals, backend), refusals
        assert descriptors() == before


@isolated()
def test_an_allocator_in_use_grows_and_trims_with_no_descriptor():
    host = pinhold.HostAllocator()
    kept = filled(host, KIB, 1)
    with spare_descriptors(0):
        assert filled(host, 9 * MIB, 2).all()
        host.reserve(16 * MIB)
        host.reserve(0)
        assert (kept == 1).all()
        del kept
        assert is_empty(host)


@isolated()
def test_a_shared_buffer_that_cannot_be_opened_is_kept_for_another_try():
    host = pinhold.HostAllocator()
    message = ForkingPickler.dumps(stamped(host.allocate(MIB, shared=True), 1))
    with spare_descriptors(0):
        for attempt in (lambda: pickle.loads(message), lambda: host.allocate(1, shared=True)):
            with pytest.raises(pinhold.DriverError, match=NO_DESCRIPTORS):
                attempt()
        filled(host, MIB, 0xEE)
        assert (host.stats().requested_bytes, host.stats().peer_held_bytes) == (0, MIB)
    assert set(bytes(pickle.loads(message))) == {1}
    assert is_empty(host)


@isolated(PINHOLD_BACKEND="cpu")
def test_pinhold_malloc_names_a_lack_of_descriptors():
    malloc, _ = entry_points()
    with stderr_of_c() as errors:
        with spare_descriptors(0):
            assert malloc(MIB, 0, None) is None
        assert NO_DESCRIPTORS in errors()
    assert device_bytes("reserved_bytes") == 0
    assert malloc(MIB, 0, None)


@isolated()
def test_a_world_names_each_descriptor_that_it_lacks_and_leaks_none():
    def use_a_world():
        with symm.init(rank=0, world_size=1, store=folder, timeout=20) as world:
            world.rendezvous(world.allocate(KIB))
            return world.backend

    with tempfile.TemporaryDirectory() as folder:
        backend = use_a_world()
        assert eventually(lambda: not pinhold.pools())
        before = descriptors()
        refusals = refusals_until_it_works(use_a_world)
        assert refusals
        assert names_descriptors(refusals, backend), refusals
        assert eventually(lambda: descriptors() <= before)


@on_ranks(2)
def test_a_rendezvous_that_lacks_descriptors_fails_everywhere_and_can_be_repeated(world):
    array = fill(world.empty(KIB, "u1"), world.rank)
    world.barrier()
    if world.rank == 0:
        with spare_descriptors(0), pytest.raises(pinhold.PinholdError) as caught:
            world.rendezvous(array)
        assert names_descriptors([str(caught.value)], world.backend), caught.value
    else:
        with pytest.raises(pinhold.TeamError, match="rank 0"):
            world.rendezvous(array)
    assert values(world.rendezvous(array).peer(1 - world.rank)) == {1 - world.rank}
    world.barrier()
    del array
    assert eventually(lambda: world.stats().held_bytes == 0)


# A low locked-memory limit


def limit_locked_memory(size):
    """Also gives up CAP_IPC_LOCK, with which root would be exempt."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    capabilities = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    capabilities[0] &= ~(1 << 14)
    assert libc.capset(header, capabilities) == 0
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size if hard < 0 else min(size, hard), hard))


@isolated()
def test_no_way_in_needs_locked_memory_and_doctor_names_the_limit():
    limit_locked_memory(0)
    host, (malloc, _) = pinhold.HostAllocator(), entry_points()
    host.reserve(16 * MIB)
    for pin in ways_to_pin(host).values():
        with stamped(pin(20 * MIB), 1) as buffer:
            buffer.record_stream(0)
            buffer.wait()
    host.reserve(0)
    assert eventually(lambda: is_empty(host))
    assert malloc(20 * MIB, 0, None)
    with world_of_one() as world:
        world.rendezvous(world.allocate(20 * MIB))
    level, text = _doctor._check_limits()
    assert (level, "limited to 0 B" in text, "ulimit -l" in text) == ("warning", True, True)


@isolated(PINHOLD_BACKEND="cpu")
def test_a_process_that_locks_all_its_memory_is_refused_at_the_limit_and_goes_on():
    host, libc, future = pinhold.HostAllocator(), ctypes.CDLL(None), 2
    ways, kept = ways_to_pin(host), filled(host, KIB, 1)
    ways["shared"](1)
    limit_locked_memory(8 * MIB)
    assert libc.mlockall(future) == 0
    for request in (ways["plain"], ways["pool"], ways["shared"], host.reserve):
        with pytest.raises(pinhold.PinholdError, match=r"mapping .*pages failed"):
            request(64 * MIB)
    assert libc.munlockall() == 0
    assert filled(host, 64 * MIB, 2).all()
    assert (kept == 1).all()
    del kept
    assert is_empty(host)


# Threads that exit with cached blocks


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


# Fork while another thread allocates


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
