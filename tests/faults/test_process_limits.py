"""A process that has no descriptor left, or may lock little memory."""

import ctypes
import errno
import mmap
import os
import pickle
import resource
import tempfile
from contextlib import contextmanager, suppress
from multiprocessing.reduction import ForkingPickler

import pinhold
import pytest
from c_support import entry_points
from fault_support import device_bytes, is_empty, stamped, ways_to_pin, world_of_one
from pinhold import _doctor, symm
from ranks import fill, on_ranks, values
from support import KIB, MIB, eventually, filled, isolated, stderr_of_c

NO_DESCRIPTORS = os.strerror(errno.EMFILE)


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


@isolated()
def test_the_machines_memory_bounds_a_request_with_no_descriptor():
    host = pinhold.HostAllocator()
    host.allocate(KIB)
    # No mapping can be this large, so the test is safe even where the bound is lost.
    with spare_descriptors(0), pytest.raises(pinhold.OutOfMemoryError, match="machine or"):
        host.allocate(2**62)


@isolated()
def test_registering_with_no_descriptor_to_look_a_mapping_up_says_so():
    host = pinhold.HostAllocator()
    host.allocate(KIB)
    with tempfile.TemporaryFile() as file:
        file.truncate(8 * KIB)
        view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with spare_descriptors(0), pytest.raises(pinhold.DriverError, match=NO_DESCRIPTORS):
            host.register(view)
        host.register(view).free()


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
    level, text = _doctor.limits()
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


@isolated(PINHOLD_BACKEND="cpu")
def test_the_locked_memory_limit_is_named():
    host = pinhold.HostAllocator()
    limit_locked_memory(8 * MIB)
    assert ctypes.CDLL(None).mlockall(2) == 0
    with pytest.raises(pinhold.OutOfMemoryError, match="ulimit -l"):
        host.allocate(64 * MIB)
