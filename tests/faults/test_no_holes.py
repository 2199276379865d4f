"""A kernel that cannot punch holes in a file, as in gVisor."""

import ctypes
import errno
import mmap
import os
import pickle
import platform
import resource
import struct
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pinhold
import pytest
from c_support import pool_entry_points
from fault_support import device_bytes, is_empty, stamped
from support import MIB, filled, in_a_fork, isolated, proc_bytes

FALLOCATE_AND_MADVISE = {"x86_64": (285, 28), "aarch64": (47, 233)}


def refuse_holes():
    """A seccomp filter that answers any fallocate mode, and MADV_REMOVE, as gVisor does."""
    if os.uname().version.endswith("PST 2016"):
        return  # This is gVisor, whose own filters cannot return an error.
    fallocate, madvise = FALLOCATE_AND_MADVISE[platform.machine()]
    load, if_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    number, second_argument, third_argument = 0, 24, 32
    steps = [
        (load, 0, 0, number),
        (if_equal, 0, 3, fallocate),
        (load, 0, 0, second_argument),
        (if_equal, 5, 0, 0),
        (answer, 0, 0, fail | errno.EOPNOTSUPP),
        (if_equal, 0, 3, madvise),
        (load, 0, 0, third_argument),
        (if_equal, 0, 1, mmap.MADV_REMOVE),
        (answer, 0, 0, fail | errno.ENOSYS),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, by_filter, program, 0, 0) == 0


def files():
    found = []
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            found += [link] * ("memfd:pinhold" in os.readlink(link))
    return found


def watch_memory():
    """Returns a function for the bytes in pinhold's present files, even once it has closed them."""
    kept = {link.stat().st_ino: link.open("rb", buffering=0) for link in files()}

    def written(file):
        file.seek(0)
        return sum(len(chunk) - chunk.count(0) for chunk in iter(lambda: file.read(MIB), b""))

    return lambda: sum(map(written, kept.values()))


@isolated()
def test_a_trim_frees_the_memory_that_it_reports():
    refuse_holes()
    host = pinhold.HostAllocator()
    first, kept, last = (filled(host, 8 * MIB, value) for value in (1, 2, 3))
    del first, last
    joined, in_files = filled(host, 20 * MIB, 4), watch_memory()
    assert in_files() == host.stats().reserved_bytes == 28 * MIB
    del joined
    assert host.trim() == 20 * MIB
    assert in_files() == host.stats().reserved_bytes == 8 * MIB
    assert (kept == 2).all()
    del kept
    assert is_empty(host)
    assert in_files() == 0


@isolated()
def test_a_survivor_keeps_its_whole_file():
    refuse_holes()
    host = pinhold.HostAllocator()
    host.allocate(128 * MIB)
    survivor = filled(host, 4 * MIB, 1)
    assert host.trim() == 0
    assert (survivor == 1).all()


@isolated()
def test_a_forked_child_keeps_no_trimmed_memory_and_survives_reading_it():
    refuse_holes()
    host, (trimmed, tell) = pinhold.HostAllocator(), os.pipe()
    array = filled(host, 8 * MIB, 1)
    if (child := os.fork()) == 0:
        os.close(tell)
        os.read(trimmed, 1)
        os._exit(int(array.max()))
    del array
    assert is_empty(host)
    os.close(tell)
    assert os.waitpid(child, 0)[1] == 0


@isolated()
def test_a_shared_buffer_over_several_files_is_opened_held_and_released():
    def receive():
        assert set(bytes(pickle.loads(message))) == {7}

    refuse_holes()
    host = pinhold.HostAllocator()
    parts = [host.allocate(4 * MIB) for _ in range(2)]
    del parts
    message = ForkingPickler.dumps(stamped(host.allocate(10 * MIB, shared=True), 7))
    assert (host.trim(), host.stats().reserved_bytes) == (0, 10 * MIB)
    in_a_fork(receive)
    assert is_empty(host)
    kept = filled(host, 10 * MIB, 9)
    with pytest.raises(pinhold.StaleHandleError):
        receive()
    assert kept.all()


@isolated()
def test_segments_leave_half_of_the_descriptors_to_the_program():
    refuse_holes()
    host = pinhold.HostAllocator()
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    for _ in range(2):
        buffers = [host.allocate(4 * MIB) for _ in range(400)]
        assert host.stats().driver_allocations > 100
        # One more is the allocator's main file.
        assert len(files()) == 100 + 1
        del buffers
        assert is_empty(host)
        assert len(files()) == 1


@isolated(PINHOLD_BACKEND="cpu")
def test_a_segment_that_cannot_be_mapped_keeps_no_descriptor():
    refuse_holes()
    host = pinhold.HostAllocator()
    _kept, before = host.allocate(MIB), len(files())
    most = proc_bytes("/proc/self/status", "VmSize") + 256 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with pytest.raises(pinhold.PinholdError):
        host.allocate(512 * MIB)
    assert len(files()) == before


@isolated(PINHOLD_BACKEND="cpu")
def test_simulated_device_memory_goes_back_too():
    refuse_holes()
    malloc, free, _pool = pool_entry_points()
    ctypes.memset(address := malloc(8 * MIB, 0, None), 1, 8 * MIB)
    in_files = watch_memory()
    assert in_files() == 8 * MIB
    free(address)
    assert in_files() == device_bytes("reserved_bytes") == 0
