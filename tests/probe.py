"""Loading probe.cpp."""

import ctypes

import pinhold.torch
from pinhold.torch._bridges import load_library
from support import ROOT

ALWAYS = ctypes.pointer(ctypes.c_bool(True))


def installed_probe(**settings):
    assert pinhold.torch.install(**settings)
    probe, word = load_library(ROOT / "tests/probe.cpp"), ctypes.c_void_p
    probe.allocate.argtypes = probe.address.argtypes = probe.release.argtypes = [word]
    probe.allocate.restype = probe.address.restype = word
    probe.record_event.argtypes, probe.record_event.restype = [word, word], ctypes.c_bool
    for name, count in {"begin_pool": 3, "end_pool": 2, "release_pool": 2}.items():
        if function := getattr(probe, name, None):
            function.argtypes, function.restype = [word] * count, ctypes.c_bool
    probe.last_failure.restype = ctypes.c_char_p
    return probe
