"""Buffers and arrays, on whichever backend the machine has."""

import copy
import ctypes
import gc
import os

import numpy as np
import pinhold
import pytest
import torch
from support import KIB, MIB

VIEWS = {
    "memoryview": memoryview,
    "numpy.frombuffer": lambda buffer: np.frombuffer(buffer, np.uint8),
    "numpy.asarray": np.asarray,
    "numpy.ndarray": lambda buffer: np.ndarray(len(buffer), np.uint8, buffer=buffer),
    "numpy.ndarray of a view": lambda b: np.ndarray(len(b), np.uint8, buffer=memoryview(b)),
    "numpy.from_dlpack": np.from_dlpack,
    "torch.frombuffer": lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8),
    "torch.from_dlpack": torch.from_dlpack,
    "ctypes": lambda buffer: (ctypes.c_uint8 * len(buffer)).from_buffer(buffer),
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_a_view_outlives_free(host, make_view):
    with host.allocate(KIB) as buffer:
        view = make_view(buffer)
        memoryview(buffer)[:] = b"\7" * KIB
    host.trim()
    host.empty(KIB, np.uint8)[:] = 9
    assert list(view) == [7] * KIB
    assert host.stats().requested_bytes == KIB
    del view, buffer
    gc.collect()
    assert host.stats().requested_bytes == 0


def test_free_is_immediate_once_views_are_gone(host):
    buffer = host.allocate(MIB)
    np.frombuffer(buffer, np.uint8)[:] = 1
    buffer.free()
    buffer.free()
    assert host.stats().requested_bytes == 0


@pytest.mark.parametrize(
    "use", [memoryview, np.from_dlpack, lambda b: b.ptr, lambda b: b.record_stream(0)]
)
def test_a_freed_buffer_says_so(host, use):
    buffer = host.allocate(1)
    buffer.free()
    with pytest.raises(pinhold.StaleHandleError, match="freed"):
        use(buffer)


def test_blocks_are_aligned(host):
    buffers = [host.allocate(n) for n in (0, 1, 257, 4095, 4096, 300, 4097, MIB + 1)]
    for buffer in buffers:
        assert buffer.ptr % (4096 if buffer.nbytes >= 4096 else 256) == 0
        assert len(bytes(buffer)) == len(buffer) == buffer.nbytes


def test_a_buffer_outlives_its_allocator():
    array = pinhold.HostAllocator().empty(MIB, np.uint8)
    gc.collect()
    array[:] = 3
    assert array.sum() == 3 * MIB


def test_files_can_be_read_into_a_buffer(host, tmp_path):
    data = os.urandom(MIB)
    (tmp_path / "data").write_bytes(data)
    with host.allocate(MIB) as buffer, open(tmp_path / "data", "rb", buffering=0) as file:
        file.readinto(buffer)
        assert bytes(buffer) == data


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(5, "f2"), ((), "i8"), ((2, 0, 3), "u1"), (np.array([2, 3]), "i4,f8"), ([2], str)],
)
def test_empty_agrees_with_numpy(host, shape, dtype):
    ours, theirs = host.empty(shape, dtype), np.empty(shape, dtype)
    assert (ours.shape, ours.dtype, ours.flags.writeable) == (theirs.shape, theirs.dtype, True)
    assert host.stats().requested_bytes == theirs.nbytes


def test_empty_refuses_what_cannot_be(host):
    with pytest.raises(ValueError, match="negative"):
        host.empty((-1, -1), "u1")
    with pytest.raises(TypeError, match="Python objects"):
        host.empty(1, object)
    with pytest.raises(pinhold.OutOfMemoryError):
        host.empty((2**40, 2**40), "u1")


def test_a_buffer_is_not_silently_copied(host):
    with pytest.raises(TypeError, match=r"bytes\(buffer\)"):
        copy.copy(host.allocate(1))


def test_what_is_no_stream_is_refused(host):
    buffer = host.allocate(1)
    for stream in (None, True, "0", 1.0, buffer):
        with pytest.raises(TypeError, match="stream must be"):
            buffer.record_stream(stream)
    with pytest.raises(ValueError, match="not a stream handle"):
        buffer.record_stream(-1)


def test_memory_from_elsewhere_is_refused(host):
    for foreign in (np.zeros(8), torch.zeros(8), bytearray(8), pinhold.HostAllocator().allocate(8)):
        with pytest.raises(ValueError, match="not in a live allocation"):
            host.record_stream(foreign, 0)
    with pytest.raises(TypeError, match="not int"):
        host.record_stream(host.allocate(8).ptr, 0)
