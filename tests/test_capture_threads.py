"""CUDA crashes if a capture ends while another thread asks for its id, or records an event in it.

The stand-in counts the questions, so most of these need no race.
"""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pinhold
import pytest
import standin
import torch
from gpu_support import capturing, on_gpu, pinned, pool_of
from pinhold import _native
from pinhold.torch import _compat
from support import KIB, MIB, on_standin, under

RELAXED = 2


def on_another_thread(body):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(body).result()


def begin(stream, case="from Python"):
    """The base class has no wrapped methods, so pinhold hears only what C++ would tell it."""
    graph = torch.cuda.CUDAGraph() if case == "from Python" else torch._C._CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=None, capture_error_mode="relaxed")
    return graph


def end(graph, stream):
    with torch.cuda.stream(stream):
        graph.capture_end()


def load():
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu(64 * MIB).copy_(pinned(64 * MIB, 1), non_blocking=True)
    torch.cuda.memory_stats()
    torch.cuda.host_memory_stats()
    torch.cuda.memory_snapshot()


@on_standin("stock", "host", "device")
def test_a_loader_asks_for_no_id_of_a_capture():
    stream, tensors = torch.cuda.Stream(), [pinned(MIB, 1), on_gpu(MIB)]
    with torch.cuda.stream(stream):
        tensors[1].copy_(tensors[0], non_blocking=True)
    tensors[1].record_stream(stream)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"):
        on_another_thread(load)
        on_gpu(MIB).copy_(pinned(MIB, 2), non_blocking=True)
        del tensors[1]
        on_another_thread(load)
        assert standin.ids_asked_by_other_threads() == 0


@on_standin("host", "device")
def test_nor_does_it_for_a_block_that_waits_for_the_captures_end():
    stream, batch = torch.cuda.Stream(), [pinned(MIB, 1)]
    with torch.cuda.stream(stream):
        on_gpu(MIB).copy_(batch[0], non_blocking=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"):
        on_another_thread(batch.clear)
        on_another_thread(load)
        assert standin.ids_asked_by_other_threads() == 0


@on_standin("stock", "host", "device")
def test_nor_does_a_thread_with_a_capture_of_its_own():
    def capture():
        graph = begin(own := torch.cuda.Stream())
        with torch.cuda.stream(own):
            on_gpu(MIB).copy_(pinned(MIB, 1), non_blocking=True)
        end(graph, own)

    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        on_another_thread(capture)
        assert standin.ids_asked_by_other_threads() == 0


@on_standin("stock", "device", cases=["from Python", "from C++"])
def test_nor_does_a_thread_that_records_the_streams_of_a_capture(case):
    origin, branch, kept = torch.cuda.Stream(), torch.cuda.Stream(), on_gpu(MIB)
    graph = begin(origin, case)
    with torch.cuda.stream(origin):
        on_gpu(MIB)
    branch.wait_stream(origin)
    on_another_thread(lambda: [kept.record_stream(stream) for stream in [origin, branch]])
    origin.wait_stream(branch)
    end(graph, origin)
    assert standin.ids_asked_by_other_threads() == 0


@on_standin("host", "device", STANDIN_GPUS=2)
def test_nor_does_a_thread_that_names_the_streams_of_a_capture_which_is_ending():
    origin, branch, own = (torch.cuda.Stream() for _ in range(3))
    kept, results = [on_gpu(MIB), torch.empty(8, device="cuda:1")], [on_gpu(MIB)]

    def finish():
        graph = begin(own)
        for tensor, stream in itertools.product(kept, [origin, branch]):
            tensor.record_stream(stream)
        with torch.cuda.stream(origin):
            results.clear()
            torch.cuda.memory_snapshot()
        end(graph, own)

    before_capture_ends, asked, ends = _native.before_capture_ends, [], _compat.capture_ends()

    def let_another_thread_in(stream):
        hazards = before_capture_ends(stream)
        ends.pop()
        if not ends:
            _native.before_capture_ends = before_capture_ends
            on_another_thread(finish)
            asked.append(standin.ids_asked_by_other_threads())
        return hazards

    graph = begin(origin)
    with torch.cuda.stream(origin):
        branch.wait_stream(origin)
        origin.wait_stream(branch)
        results.append(pinned(MIB, 1))
    _native.before_capture_ends = let_another_thread_in
    end(graph, origin)
    assert asked == [0]


@on_standin("device", cases=["on another stream", "on the same stream"])
def test_a_capture_has_its_pool_and_its_holds_while_another_thread_ends_one(case):
    first, out = torch.cuda.Stream(), on_gpu(MIB)
    second = first if case == "on the same stream" else torch.cuda.Stream()
    sources, earlier = [on_gpu(MIB).copy_(pinned(MIB, 7))], begin(first)

    def capture():
        graph = begin(second)
        with torch.cuda.stream(second):
            out.copy_(on_gpu(MIB).copy_(sources.pop()))
        end(graph, second)
        return graph

    with _native.EndingCapture(first):
        if second == first:
            end(earlier, first)
        graph = on_another_thread(capture)
    if second != first:
        end(earlier, first)
    others = []
    for stream in [torch.cuda.current_stream(), second]:
        with torch.cuda.stream(stream):
            others += [on_gpu(MIB).copy_(pinned(MIB, 9)) for _ in range(8)]
    graph.replay()
    assert [each.cpu().unique().tolist() for each in [out, *others]] == [[7]] + [[9]] * 16


@contextmanager
def capturing_through_the_driver(stream, graph):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
    assert driver.cuStreamBeginCapture_v2(handle, RELAXED) == 0
    yield driver
    assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0


def is_held_by_a_graph(stream):
    def held():
        return pinhold.host().stats().graph_held_bytes

    before, source = held(), pinned(MIB, 1)
    with torch.cuda.stream(stream):
        on_gpu(MIB).copy_(source, non_blocking=True)
    del source
    return held() == before + MIB


@on_standin("host", "device", STANDIN_REUSE_GRAPHS=1)
def test_a_capture_may_get_the_handle_of_a_graph_that_another_thread_has_just_ended():
    first, second, handle = torch.cuda.Stream(), torch.cuda.Stream(), ctypes.c_void_p()

    def capture():
        with capturing_through_the_driver(second, handle):
            return is_held_by_a_graph(second)

    earlier = begin(first)
    with _native.EndingCapture(first):
        end(earlier, first)
        assert on_another_thread(capture)


@on_standin("host", "device", STANDIN_REUSE_GRAPHS=1)
def test_or_of_one_whose_end_no_allocator_has_heard_of():
    first, second, handle = torch.cuda.Stream(), torch.cuda.Stream(), ctypes.c_void_p()

    def capture():
        with capturing(torch.cuda.CUDAGraph(), second, capture_error_mode="relaxed"):
            return is_held_by_a_graph(second)

    with capturing_through_the_driver(first, handle) as driver:
        ending = _native.EndingCapture(first)
    with ending:
        assert driver.cuGraphDestroy(handle) == 0
        assert on_another_thread(capture)


@on_standin("device", STANDIN_REUSE_GRAPHS=1)
def test_or_of_one_that_failed_in_cpp():
    stream, handle, tensors = torch.cuda.Stream(), ctypes.c_void_p(), [on_gpu(64 * MIB)]
    address, failed = tensors[0].data_ptr(), begin(stream, "from C++")
    with torch.cuda.stream(stream):
        on_gpu(MIB)
    with pytest.raises(RuntimeError):
        stream.synchronize()
    with pytest.raises(RuntimeError):
        end(failed, stream)
    with capturing_through_the_driver(stream, handle):
        on_another_thread(lambda: tensors[0].record_stream(stream))
    tensors.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= 64 * MIB
    assert on_gpu(64 * MIB).data_ptr() != address


@on_standin("stock", "device")
def test_a_stream_of_another_context_may_be_recorded_in_an_invalidated_capture():
    tensor, driver, handle = on_gpu(64 * MIB), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0) == 0
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    assert driver.cuStreamBeginCapture_v2(handle, RELAXED) == 0
    assert driver.cuStreamSynchronize(handle) != 0
    tensor.record_stream(torch.cuda.ExternalStream(handle.value))
    assert driver.cuStreamEndCapture(handle, None) != 0
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@on_standin("stock", "device")
def test_a_subclass_may_wait_for_a_thread_in_the_capture_before_it_ends():
    stream, made = torch.cuda.Stream(), []

    def allocate():
        with torch.cuda.stream(stream):
            made.append(on_gpu(MIB))

    class Graph(torch.cuda.CUDAGraph):
        def capture_end(self):
            on_another_thread(allocate)
            super().capture_end()

    with torch.cuda.graph(graph := Graph(), stream=stream):
        pass
    assert pool_of(made[0]) == graph.pool()


@on_standin("stock", "device")
def test_a_thread_that_allocates_in_the_capture_does_ask():
    stream = torch.cuda.Stream()

    def allocate():
        with torch.cuda.stream(stream):
            on_gpu(MIB)

    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        on_another_thread(allocate)
        assert standin.ids_asked_by_other_threads() > 0


@under("stock", "host", "device", cases=["from Python", "from C++"])
def test_a_loader_may_record_the_streams_of_many_captures(case):
    origin, branch, own = (torch.cuda.Stream() for _ in range(3))
    out, is_over = on_gpu(KIB), threading.Event()

    def record():
        with torch.cuda.stream(own):
            kept = on_gpu(KIB)
            while not is_over.is_set():
                for tensor, stream in itertools.product([kept, on_gpu(KIB)], [origin, branch]):
                    tensor.record_stream(stream)

    def capture_and_replay(value):
        source, graph = pinned(KIB, value), begin(origin, case)
        with torch.cuda.stream(origin):
            out.copy_(on_gpu(KIB).copy_(source, non_blocking=True))
            branch.wait_stream(origin)
            origin.wait_stream(branch)
        end(graph, origin)
        graph.replay()
        return out.cpu().unique().item()

    values = [each % 256 for each in range(300)]
    with ThreadPoolExecutor(1) as thread:
        loader = thread.submit(record)
        try:
            assert [capture_and_replay(value) for value in values] == values
        finally:
            is_over.set()
        loader.result()


@under("stock", "host", "device")
def test_a_loader_is_not_told_that_a_capture_has_failed():
    stream, batches = torch.cuda.Stream(), [on_gpu(MIB)]
    graph = begin(stream)
    with pytest.raises(RuntimeError):
        stream.synchronize()
    on_another_thread(lambda: batches.pop().record_stream(stream))
    with pytest.raises(RuntimeError, match="previous error during capture"):
        end(graph, stream)
    assert on_gpu(MIB).copy_(pinned(MIB, 3)).cpu().unique().item() == 3
