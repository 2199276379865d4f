"""What the tests of faults share."""

import ctypes
import tempfile
from contextlib import contextmanager

import numpy as np
import pinhold
from pinhold import _native, symm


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
