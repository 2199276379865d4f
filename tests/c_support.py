"""The C entry points, as Python functions."""

import ctypes

import pinhold.torch
from pinhold import _native

WORD = ctypes.c_void_p


def _wrapped(malloc, free):
    malloc = ctypes.CFUNCTYPE(WORD, ctypes.c_ssize_t, ctypes.c_int, WORD)(malloc)
    free = ctypes.CFUNCTYPE(None, WORD, ctypes.c_ssize_t, ctypes.c_int, WORD)(free)
    return malloc, lambda address: free(address, 0, 0, None)


def entry_points():
    library = ctypes.CDLL(pinhold.torch.library_path())
    return _wrapped(("pinhold_malloc", library), ("pinhold_free", library))


def pool_entry_points():
    """What `mem_pool` gives to torch, and the object that keeps them."""
    pool = _native.DevicePool()
    pool.open(0, (0, 1), "named", None)
    return *_wrapped(*pool.entry_points()), pool
