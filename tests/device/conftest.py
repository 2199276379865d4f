"""These tests need a process of their own, so they run only with `--allocator`.

Those that hold for torch's own allocator run on it too, which shows that they ask for nothing else.
"""

import gc

import pinhold.torch
import pytest
import torch
from gpu_support import load_kernels
from support import has_gpu


def pytest_collection_modifyitems(config, items):
    unmet = {
        "kernels": not has_gpu(),
        "standin": has_gpu(),
        "bridge": config.getoption("--allocator") == "stock",
    }
    items[:] = [i for i in items if not any(unmet.get(mark.name) for mark in i.iter_markers())]


@pytest.fixture(scope="session", autouse=True)
def _allocator(pytestconfig):
    if pytestconfig.getoption("--allocator") == "pinhold":
        pinhold.torch.install(device=True)
    torch.cuda.init()


@pytest.fixture(autouse=True)
def _empty():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()


@pytest.fixture
def loaded_kernels(_empty):
    load_kernels()
    torch.cuda.reset_peak_memory_stats()
