import gc

import pinhold
import pinhold.torch
import pytest
import torch


@pytest.fixture(autouse=True)
def host():
    """The process-wide allocator, installed in torch and empty."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pinhold.torch.install()
    host = pinhold.host()
    assert host.backend == "cuda"
    host.limit = None
    host.reserve(0)
    gc.collect()
    # Loading a kernel can wait for others, so the one that stalls streams is loaded now.
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    host.trim()
    return host
