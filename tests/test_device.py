"""Device memory with no GPU: installing, the C entry points, and the suite in `device/`."""

import ctypes
import os
import sys
from contextlib import suppress

import pinhold
import pinhold.torch
import pytest
from c_support import entry_points
from pinhold.torch import _build
from pinhold.torch._bridges import load_library
from support import (
    MIB,
    PINHOLD,
    ROOT,
    in_a_fork,
    isolated,
    needs_device_mode,
    on_standin,
    output_of,
    run,
    stderr_of_c,
    under,
)

pytestmark = needs_device_mode
BACKEND = "import torch; print(torch.cuda.get_allocator_backend())"


@pytest.mark.parametrize("allocator", ["pinhold", "stock"])
def test_the_device_suite_passes_on_the_standin(standin_gpus, allocator):
    suite = (sys.executable, "-m", "pytest", "-q", ROOT / "tests/device")
    assert " passed" in output_of(*suite, "--allocator", allocator, **standin_gpus)


def test_run_installs_for_the_device_only_when_asked(tmp_path):
    command = ("--", sys.executable, "-c", BACKEND)
    assert output_of(*PINHOLD, "run", "--device", *command) == "pinhold"
    assert output_of(*PINHOLD, "run", *command) == "native"
    done = run(*PINHOLD, "run", *command, PINHOLD_DEVICE="maybe")
    assert (done.returncode, "PINHOLD_DEVICE is 'maybe'" in done.stderr) == (2, True)


@isolated()
def test_the_device_can_follow_the_host_and_starts_no_cuda():
    import torch

    assert pinhold.torch.install()
    assert not pinhold.torch.status().device
    for device in (True, True, None, False):
        assert pinhold.torch.install(device=device)
        assert pinhold.torch.status().device
    assert not torch.cuda.is_initialized()
    assert [pool.kind for pool in pinhold.pools()] == ["host"]


@pytest.mark.parametrize(
    ("prelude", "variables", "cause"),
    [
        ("torch.cuda.init()", {}, "CUDA has already started"),
        (
            "",
            {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": 1},
            "use pinhold.torch.register_pool",
        ),
    ],
)
def test_a_refused_install_leaves_torch_as_it_was(standin_gpus, prelude, variables, cause):
    code = f"""
import pinhold.torch, torch
{prelude}
assert pinhold.torch.install(device=True, required=False) is False
assert not pinhold.torch.status().installed and torch.cuda.get_allocator_backend() == "native"
assert pinhold.torch.install()
assert pinhold.torch.install(device=True, required=False) is False
assert pinhold.torch.status().installed and not pinhold.torch.status().device
pinhold.torch.install(device=True)
"""
    errors = run(sys.executable, "-c", code, **standin_gpus, **variables).stderr
    assert cause in errors.partition("\npinhold.PinholdError: ")[2], errors


@under("stock", cases=["symmetric", "host"])
def test_an_install_that_fails_late_is_undone(step):
    import torch
    import torch.distributed._symmetric_memory as symm_mem

    def state():
        backends = torch.cuda.get_allocator_backend(), symm_mem.get_backend("cuda")
        patched = torch.cuda.CUDAGraph.capture_end, torch.cuda.Stream.__new__
        return backends, patched, pinhold.host().limit, pinhold.torch.status().device

    if step == "symmetric":
        with suppress(RuntimeError):
            symm_mem._SymmetricMemory.has_multicast_support(torch.autograd.DeviceType.CUDA, 0)
    else:
        load_library(ROOT / "tests/probe.cpp").outrank_pinhold()
    before = state()
    with pytest.raises(pinhold.PinholdError, match=r"already been used|higher priority"):
        pinhold.torch.install(device=True, symmetric=True, limit="1GiB")
    assert state() == before
    tensor = torch.empty(8, device="cuda")
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() > len(tensor)
    with suppress(RuntimeError):
        torch.empty(8, pin_memory=True)
    assert not any(pool.kind == "device" or pool.stats.reserved_bytes for pool in pinhold.pools())


@under("device", cases=["pooled", "ExternalStream", "get_stream_from_external", "stream_ptr"])
def test_pages_change_streams_with_no_wait_unless_a_stream_is_external(kind):
    import torch

    # Nothing may follow an external handle until it is used, so this one need be no stream's.
    handle = torch.cuda.Stream().cuda_stream if kind == "pooled" else 1 << 40
    if kind == "stream_ptr":
        torch.cuda.Stream(stream_ptr=handle)
    else:
        getattr(torch.cuda, kind, torch.cuda.ExternalStream)(handle)
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() == (64 if kind == "pooled" else 3 * 64) * MIB


@on_standin("device", STANDIN_NO_DRIVER=1)
def test_torch_gets_no_simulated_memory_that_nobody_asked_for():
    import torch

    for request in (lambda: torch.empty(8, device="cuda"), lambda: pinhold.torch.mem_pool("kv")):
        with pytest.raises(
            (RuntimeError, pinhold.DriverError), match=r"torch has a GPU, but libcuda"
        ):
            request()
    with pytest.warns(UserWarning, match="torch keeps its own pinned"), suppress(RuntimeError):
        torch.empty(8, pin_memory=True)
    assert pinhold.host().stats().reserved_bytes == 0


def test_a_stub_named_libcuda_so_is_never_loaded(tmp_path):
    source = tmp_path / "stub.cpp"
    source.write_text('extern "C" int cuInit(unsigned) { __builtin_trap(); }')
    output_of(*_build.find_compiler(), source, "-shared", "-fPIC", "-o", tmp_path / "libcuda.so")
    code = "import pinhold; pinhold.host().allocate(1); print(open('/proc/self/maps').read())"
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert str(tmp_path) not in output_of(sys.executable, "-c", code, LD_LIBRARY_PATH=path)


@isolated(PINHOLD_BACKEND="cpu")
def test_the_entry_points_cache_by_device_and_stream():
    malloc, free = entry_points()
    address = malloc(3 * MIB, 0, 1 << 20)
    ctypes.memset(address, 7, 3 * MIB)
    free(address)
    elsewhere = [malloc(3 * MIB, 0, None), malloc(3 * MIB, 1, 1 << 20)]
    assert (address in elsewhere, malloc(3 * MIB, 0, 1 << 20)) == (False, address)
    pools = [(pool.device, pool.stats.requested_bytes) for pool in pinhold.pools()]
    assert pools == [(0, 6 * MIB), (1, 3 * MIB)]


@isolated(PINHOLD_BACKEND="cpu")
def test_the_entry_points_explain_bad_calls():
    malloc, free = entry_points()
    address = malloc(8, 0, None)
    with stderr_of_c() as errors:
        assert malloc(0, 0, None) is None
        free(None)
        in_a_fork(lambda: free(address))
        assert errors() == ""
        for size, device, cause in [
            (-1, 0, "cannot be negative"),
            (2**63 - 1, 0, "CUDA out of memory"),
            (8, 2, "there is no GPU 2"),
            (8, -1, "there is no GPU -1"),
        ]:
            assert malloc(size, device, None) is None
            assert cause in errors().splitlines()[-1]
        free(address)
        for stray in (address, address + 8):
            free(stray)
            assert f"ignores {stray:#x}" in errors().splitlines()[-1]
    assert malloc(8, 0, None) == address


@isolated(CUDA_VISIBLE_DEVICES="")
def test_pools_say_what_they_lack():
    with pytest.raises(pinhold.DriverError, match="needs a GPU"):
        pinhold.torch.mem_pool("kv")
    for function in (pinhold.torch.register_pool, pinhold.torch.deregister_pool):
        with pytest.raises(TypeError, match=r"must be a torch\.cuda\.MemPool"):
            function("kv")
