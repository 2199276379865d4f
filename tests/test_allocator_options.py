"""torch's own settings of its allocator, on a GPU or the stand-in."""

import os
import re
import warnings
from contextlib import contextmanager

import pinhold
import pytest
import torch
from gpu_support import on_gpu
from support import MIB, needs_device_mode, stderr_of_c, under

pytestmark = needs_device_mode
CAP = "per_process_memory_fraction:0.01"
WITHOUT_MEANING = (
    "backend:native, expandable_segments:True, max_split_size_mb:128, large_segment_size_mb:20, "
    "max_non_split_rounding_mb:64, roundup_power2_divisions:[256:1,>:8], "
    "release_lock_on_cudamalloc:True, graph_capture_record_stream_reuse:False, "
    "pinned_use_cuda_host_register:True, pinned_num_register_threads:8"
)


def set_options(text):
    torch._C._accelerator_setAllocatorSettings(text)


@contextmanager
def options_warned_of():
    options = []
    # torch turns a warning into Python's in most calls, and prints it in the rest.
    with warnings.catch_warnings(record=True) as seen, stderr_of_c() as printed:
        warnings.simplefilter("always")
        yield options
        said = " ".join(str(each.message) for each in seen) + printed()
    options += re.findall(r"pinhold ignores the allocator option (\w+)", said)


def is_capped_at_a_hundredth():
    total = torch.cuda.mem_get_info()[1]
    on_gpu(total // 200)
    with pytest.raises(RuntimeError):
        on_gpu(total // 20)
    last = torch.cuda.device_count() - 1
    return torch.cuda.get_per_process_memory_fraction(last) == pytest.approx(0.01)


@under("stock", "device", cases=["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_cap_is_honoured_although_it_is_set_after_the_import(variable):
    os.environ[variable] = f"backend:native,{CAP}"
    assert is_capped_at_a_hundredth()


@under("device", cases=["before CUDA starts", "after"])
def test_a_cap_that_the_program_sets_is_honoured(when):
    if when == "after":
        on_gpu(8)
    set_options(CAP)
    assert is_capped_at_a_hundredth()
    torch.cuda.set_per_process_memory_fraction(0.5)
    set_options("max_split_size_mb:128")
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)


@under("device", PYTORCH_ALLOC_CONF=WITHOUT_MEANING)
def test_options_that_have_no_meaning_pass_in_silence():
    with options_warned_of() as options:
        on_gpu(8), torch.empty(8, pin_memory=True)
        set_options(WITHOUT_MEANING)
    assert (options, torch.cuda.get_allocator_backend()) == ([], "pinhold")


@under(
    "host",
    "device",
    PYTORCH_CUDA_ALLOC_CONF="garbage_collection_threshold:0.6,pinned_reserve_segment_size_mb:8",
)
def test_every_other_option_warns_once_if_it_is_about_pinholds_memory():
    later = "expandable_segments:False,graph_capture_record_stream_reuse:True"
    with options_warned_of() as options:
        on_gpu(8), torch.empty(8, pin_memory=True)
        for _ in range(2):
            set_options(f"{later},garbage_collection_threshold:0.7")
    of_device = ["garbage_collection_threshold", "pinned_reserve_segment_size_mb"]
    assert options == (of_device if pinhold.torch.status().device else of_device[1:2])


@under("device", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def test_another_backend_is_warned_of():
    with options_warned_of() as options:
        on_gpu(8)
    assert (options, torch.cuda.get_allocator_backend()) == (["backend"], "pinhold")


@under("stock", "device", PYTORCH_NO_CUDA_MEMORY_CACHING=1)
def test_the_variable_turns_caching_off():
    tensors = [on_gpu(size) for size in (0, 8, 8 * MIB)]
    tensors[1].record_stream(torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(8))
    assert (torch.cuda.memory_reserved(), tensors[2].data_ptr() > 0) == (0, True)


@under("stock", "device")
def test_a_program_turns_caching_off_and_on():
    cached = on_gpu(8 * MIB)
    torch.cuda.memory.caching_allocator_enable(False)
    uncached = on_gpu(32 * MIB)
    assert torch.cuda.memory_allocated() == len(cached)
    del cached
    torch.cuda.memory.caching_allocator_enable(True)
    del uncached
    kept = on_gpu(MIB)
    assert torch.cuda.memory_allocated() == len(kept)
