"""`pinhold.cupy`. CuPy hands out pinned memory even with no GPU."""

import gc
import pickle
import sys

import pinhold
import pinhold.cupy
import pytest
from probe import installed_probe
from support import MIB, isolated, run


@isolated()
def test_cupy_and_torch_share_one_allocator_and_its_limit():
    import cupy
    import cupyx

    probe, host = installed_probe(limit="8MiB"), pinhold.host()
    pinhold.cupy.install()
    pinhold.cupy.install()
    assert pinhold.torch.status().backend is None
    view = cupyx.zeros_pinned((3, MIB), "u2")[1:]
    assert (view.any(), host.stats().requested_bytes) == (False, 6 * MIB)
    assert probe.allocate(4 * MIB) is None
    del view
    gc.collect()
    assert probe.allocate(4 * MIB)
    assert cupyx.empty_pinned(0).size == 0

    with pytest.raises(pinhold.OutOfMemoryError, match="Raise the limit") as raised:
        cupy.cuda.alloc_pinned_memory(6 * MIB)
    assert isinstance(raised.value, cupy.cuda.runtime.CUDARuntimeError)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_missing_cupy_is_named():
    code = "import sys, pinhold.cupy; sys.modules['cupy'] = None; pinhold.cupy.install()"
    assert "PinholdError: CuPy cannot be imported" in run(sys.executable, "-c", code).stderr


@pytest.mark.kernels
@isolated(PINHOLD_HOST_LIMIT="16MiB")
def test_cupys_transfers_keep_their_staging_and_go_on_past_the_limit():
    import cupy
    import numpy as np
    from gpu_support import stall

    pinhold.cupy.install()
    stall()
    arrays = [cupy.asarray(np.full(2 * MIB, value, "u1")) for value in range(4)]
    assert pinhold.host().stats().requested_bytes == 8 * MIB
    with pytest.warns(Warning, match="synchronous transfer"):
        arrays.append(cupy.asarray(np.full(32 * MIB, 4, "u1")))
    assert [set(array.get().tobytes()) for array in arrays] == [{value} for value in range(5)]
