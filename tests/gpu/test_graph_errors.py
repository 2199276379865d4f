"""Captures that raise, fail or have a hazard."""

import gc
from contextlib import nullcontext
from functools import partial

import pinhold
import pinhold.torch
import pytest
import torch
from gpu_support import (
    all_given_back,
    capturing,
    cupy_upload,
    graph_pools,
    on_gpu,
    pinned,
    scribble,
    values,
)
from support import KIB, MIB, filled, isolated

checked = isolated(PINHOLD_CHECK="hazards")


def check_a_capture_works(out, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        out.copy_(pinned(len(out), 7), non_blocking=True)
    scribble(len(out))
    graph.replay()
    assert values(out) == {7}
    return graph


def test_a_body_that_raises_leaves_a_shared_pool_right(host):
    out = on_gpu(MIB)
    good = check_a_capture_works(out)

    def capture_badly():
        with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=good.pool()):
            out.copy_(pinned(MIB, 1), non_blocking=True)
            raise KeyError

    with pytest.raises(KeyError):
        capture_badly()
    check_a_capture_works(out, pool=good.pool())
    gc.collect()
    assert [(pool.use_count, pool.recording) for pool in graph_pools().values()] == [(1, False)]
    good.reset()
    assert all_given_back(host)


@isolated()
def test_a_failed_capture_leaves_nothing_and_the_next_works():
    pinhold.torch.install()
    out, early = on_gpu(MIB), pinned(MIB, 1)

    def capture_badly(source):
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(torch.cuda.CUDAGraph()):
            out.copy_(source(), non_blocking=True)
            torch.cuda.synchronize()

    for source in (lambda: pinned(MIB, 1), lambda: early, lambda: out):
        with pytest.raises(RuntimeError, match="captur"):
            capture_badly(source)
        assert all_given_back(pinhold.host())
        check_a_capture_works(out)
        out.copy_(pinned(MIB, 2), non_blocking=True)
        assert values(out) == {2}
        assert all_given_back(pinhold.host())


@checked
def test_a_hazard_is_raised_once_the_capture_has_ended():
    import cupy

    pinhold.torch.install()
    outs, graph, host = [on_gpu(KIB) for _ in range(2)], torch.cuda.CUDAGraph(), pinhold.host()

    def overwrite(context, source, upload=lambda out, h: out.copy_(h, non_blocking=True)):
        with context:
            h = source()
            for value, out in enumerate(outs, 1):
                h[:] = value
                upload(out, h)

    place = r"bytes 0 to 1024 .* allocated at .*gpu_support.py:\d+ in pinned"
    with pytest.raises(pinhold.CaptureError, match=place):
        overwrite(torch.cuda.graph(graph), lambda: pinned(KIB, 0))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    graph.replay()
    assert [values(out) for out in outs] == [{2}, {2}]

    early = pinned(KIB, 0)
    with pytest.raises(pinhold.CaptureError, match=f"{early.data_ptr():#x}"):
        overwrite(capturing(torch.cuda.CUDAGraph(), torch.cuda.Stream()), lambda: early)

    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    overwrite(nullcontext(), lambda: filled(host, KIB, 0), partial(cupy_upload, host, stream))
    with pytest.raises(pinhold.CaptureError, match="in filled"), pinhold.ending_capture(stream):
        stream.end_capture()
    assert not stream.is_capturing()
    check_a_capture_works(outs[0])
    del graph
    assert all_given_back(host)


@checked
def test_unread_parts_destinations_and_gaps_between_rows_are_no_hazard():
    from cupy.cuda import runtime

    pinhold.torch.install()
    out, h, graph = on_gpu(4 * KIB).zero_(), pinned(8 * KIB, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for value, part in enumerate([slice(KIB, 2 * KIB), slice(KIB), slice(2 * KIB, 3 * KIB)], 1):
            out[part].copy_(h[part].fill_(value), non_blocking=True)
        h[3 * KIB : 4 * KIB].copy_(out[:KIB], non_blocking=True)
        h[3 * KIB : 4 * KIB] = 9
        rows, stream = h[4 * KIB :].view(4, KIB).fill_(4), torch.cuda.current_stream()
        to, kind = out[3 * KIB :].data_ptr(), runtime.memcpyHostToDevice
        runtime.memcpy2DAsync(to, 256, rows.data_ptr(), KIB, 256, 4, kind, stream.cuda_stream)
        pinhold.host().record_stream(rows, stream)
        rows[:, 256:] = 9
    graph.replay()
    assert [values(part) for part in out.split(KIB)] == [{2}, {1}, {3}, {4}]
