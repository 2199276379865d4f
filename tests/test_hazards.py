"""PINHOLD_CHECK=hazards, on the simulated GPU."""

import pinhold
import pytest
from support import filled


@pytest.fixture
def checked(gpu, monkeypatch):
    monkeypatch.setenv("PINHOLD_CHECK", "hazards")
    return pinhold.HostAllocator(backend=gpu)


def overwrite_in_a_capture(gpu, stream, arrays):
    with stream.capture():
        for array in arrays:
            stream.copy(gpu.buffer(8), array)
            array += 1
            stream.copy(gpu.buffer(8), array)


def test_a_hazard_names_the_buffer_and_its_line_after_the_capture_has_ended(gpu, checked):
    stream, out, array = gpu.stream(), gpu.buffer(8), filled(checked, 8, 1)
    named = rf"bytes 0 to 8 .* at {array.ctypes.data:#x}, allocated at .*support.py:\d+ in filled"
    with pytest.raises(pinhold.CaptureError, match=named):
        overwrite_in_a_capture(gpu, stream, [array])
    stream.copy(out, array)
    stream.synchronize()
    assert out.read() == b"\2" * 8
    sites = [b["allocated_at"] for pool in pinhold.snapshot() for b in pool["blocks"]]
    assert any(site and site.endswith("in filled") for site in sites)


def test_many_hazards_make_a_short_message(gpu, checked):
    with pytest.raises(pinhold.CaptureError, match="and 90 more") as raised:
        overwrite_in_a_capture(gpu, gpu.stream(), [filled(checked, 8, 1) for _ in range(100)])
    assert str(raised.value).count("allocated at") == 10


def test_unread_parts_destinations_and_later_writes_are_no_hazard(gpu, checked):
    stream, array, outs = gpu.stream(), filled(checked, 6, 0), [gpu.buffer(2), gpu.buffer(2)]
    with stream.capture() as graph:
        array[:2] = 1
        stream.copy(outs[0], array[:2])
        array[2:4] = 2
        stream.copy(outs[1], array[2:4])
        stream.copy(array[4:], outs[0])
        array[4:] = 9
    array[:2] = 3
    graph.replay()
    assert (outs[1].read(), array.tolist()) == (b"\2\2", [3, 3, 2, 2, 3, 3])


def test_the_check_is_off_unless_asked_for(gpu, simulated):
    array = filled(simulated, 8, 1)
    overwrite_in_a_capture(gpu, gpu.stream(), [array])
    assert (array == 2).all()


@pytest.mark.parametrize("text", [" Hazards ", "HAZARDS,"])
def test_the_variable_is_read_leniently(gpu, monkeypatch, text):
    monkeypatch.setenv("PINHOLD_CHECK", text)
    host = pinhold.HostAllocator(backend=gpu)
    with pytest.raises(pinhold.CaptureError):
        overwrite_in_a_capture(gpu, gpu.stream(), [filled(host, 8, 1)])


@pytest.mark.parametrize("text", ["hazard", "1", "hazards,leaks"])
def test_an_unknown_check_is_refused(monkeypatch, text):
    monkeypatch.setenv("PINHOLD_CHECK", text)
    with pytest.raises(ValueError, match=f"PINHOLD_CHECK is '{text}', but must be hazards"):
        pinhold.HostAllocator()
