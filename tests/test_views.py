"""Arrays of which pinhold knows only the CUDA array interface."""

from types import SimpleNamespace

import numpy as np
import pinhold
import pytest
from pinhold._views import locate
from support import KIB, filled


def bare(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | changes)


@pytest.mark.parametrize("dtype", ["u1", "f8", "U3", "i2,f4"])
def test_size_and_layout_are_those_that_numpy_finds(dtype):
    a = np.zeros((4, 1, 6), dtype)
    for view in (a, a.T, a[1:], a[::2], a[::-1], a[:, :, :3], a[:1, :, :3], a[:0], a[0, 0, 0, ...]):
        assert locate(bare(view)) == locate(bare(view, strides=view.strides)) == locate(view)


def test_such_an_array_can_be_copied_recorded_and_held(gpu, simulated):
    stream, out, array = gpu.stream(), gpu.buffer(KIB), filled(simulated, KIB, 7)
    stream.copy(out, bare(array))
    simulated.record_stream(bare(array[1::2]), stream)
    work = pinhold.hold(bare(array), until=stream)
    del array
    assert simulated.stats().in_flight_bytes == simulated.stats().held_bytes == KIB
    work.wait()
    assert set(out.read()) == {7}


@pytest.mark.parametrize(
    "fault", [{"data": None}, {"typestr": "half a word"}, {"shape": 8}, {"strides": (1, 1)}]
)
def test_a_malformed_interface_is_named(host, fault):
    with pytest.raises(TypeError, match="__cuda_array_interface__ of the SimpleNamespace"):
        host.record_stream(bare(host.empty(8, "u1"), **fault), 0)
