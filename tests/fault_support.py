"""What the tests of faults share."""

import tempfile
from contextlib import contextmanager

import numpy as np
import pinhold
from pinhold import symm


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
