"""CUDA crashes if a capture ends while another thread asks for its id.

The stand-in counts such calls, so these need no race. `rust/suite/tests/drivers` has the race.
"""

from concurrent.futures import ThreadPoolExecutor

import standin
import torch
from gpu_support import on_gpu, pinned
from pinhold import _native
from support import MIB, on_standin


def on_another_thread(body):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(body).result()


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
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")
            on_gpu(MIB).copy_(pinned(MIB, 1), non_blocking=True)
            graph.capture_end()

    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        on_another_thread(capture)
        assert standin.ids_asked_by_other_threads() == 0


@on_standin("stock", "device")
def test_nor_does_a_thread_that_names_the_stream_of_a_capture_which_is_ending():
    stream, results = torch.cuda.Stream(), [on_gpu(MIB), on_gpu(MIB)]

    def finish():
        results[0].record_stream(stream)
        with torch.cuda.stream(stream):
            results.pop()
            torch.cuda.memory_stats()
            torch.cuda.memory_snapshot()

    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        on_gpu(MIB).copy_(results[0])
        # The first thing that `capture_end` does.
        _native.before_capture_ends(stream)
        on_another_thread(finish)
        assert standin.ids_asked_by_other_threads() == 0


@on_standin("stock", "device")
def test_a_thread_that_allocates_in_the_capture_does_ask():
    stream = torch.cuda.Stream()

    def allocate():
        with torch.cuda.stream(stream):
            on_gpu(MIB)

    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        on_another_thread(allocate)
        assert standin.ids_asked_by_other_threads() > 0
