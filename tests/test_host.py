"""HostAllocator's settings, limit and life in a process."""

import random
import sys
import threading
from pathlib import Path

import numpy as np
import pinhold
import pytest
from support import KIB, MIB, ROOT, in_a_fork, isolated, output_of, proc_bytes, run


def test_the_limit_error_gives_the_figures_and_the_allocator_goes_on():
    host = pinhold.HostAllocator(limit="8MiB")
    kept = host.allocate(6 * MIB)
    expected = "host memory: requested 4.00 MiB, owned 6.00 MiB, held 0 B .* limit 8.00 MiB"
    with pytest.raises(MemoryError, match=expected) as caught:
        host.allocate(4 * MIB)
    assert isinstance(caught.value, pinhold.PinholdError)
    host.limit = "10MiB"
    assert host.allocate(4 * MIB).ptr != kept.ptr
    host.limit = None
    assert host.allocate(64 * MIB).nbytes == 64 * MIB


@pytest.mark.parametrize("size", ["100%", 2**63, 2**200])
def test_more_than_the_machine_can_spare_is_refused(host, size):
    with pytest.raises(pinhold.OutOfMemoryError, match="machine or container"):
        host.allocate(size)
    assert host.stats().driver_allocations == 0


def test_trim_gives_pages_back_down_to_the_reserve(host):
    host.reserve("16MiB")
    host.empty(128 * MIB, np.uint8)[:] = 1
    resident = proc_bytes("/proc/self/status", "RssShmem")
    assert host.trim() == 112 * MIB
    assert resident - proc_bytes("/proc/self/status", "RssShmem") >= 100 * MIB
    stats = host.stats()
    assert (stats.reserved_bytes, stats.peak_reserved_bytes) == (16 * MIB, 128 * MIB)
    with pytest.raises(ValueError, match="does not fit"):
        host.limit = "8MiB"


def test_a_backend_is_checked():
    assert pinhold.HostAllocator(backend="CPU").backend == "cpu"
    with pytest.raises(ValueError, match="auto, cuda, cpu"):
        pinhold.HostAllocator(backend="rocm")


@isolated(CUDA_VISIBLE_DEVICES="")
def test_with_no_gpu_auto_is_cpu_and_cuda_is_an_error():
    assert pinhold.HostAllocator().backend == "cpu"
    with pytest.raises(pinhold.DriverError, match="no NVIDIA driver or no visible GPU"):
        pinhold.HostAllocator(backend="cuda")


def test_a_broken_driver_is_an_error_and_no_fall_back(tmp_path):
    (tmp_path / "cuda.c").write_text(
        "int cuInit(unsigned flags) { return 803; }"
        'int cuGetErrorString(int code, const char** text) { *text = "mismatch"; return 0; }'
    )
    output_of("cc", "-shared", "-fPIC", tmp_path / "cuda.c", "-o", tmp_path / "libcuda.so.1")
    code = "import pinhold; pinhold.host().allocate(1)"
    done = run(sys.executable, "-c", code, LD_LIBRARY_PATH=tmp_path)
    assert "pinhold.DriverError: cuInit failed: mismatch (CUDA error 803)" in done.stderr


@isolated(PINHOLD_BACKEND="cpu", PINHOLD_HOST_LIMIT="1GiB", PINHOLD_HOST_RESERVE="8MiB")
def test_variables_set_up_the_process_wide_allocator():
    host = pinhold.host()
    assert host is pinhold.host()
    assert (host.limit, host.stats().reserved_bytes) == (2**30, 0)
    host.allocate(1)
    assert (host.backend, host.stats().reserved_bytes) == ("cpu", 8 * MIB)
    assert "torch" not in sys.modules


@isolated()
def test_memory_comes_from_the_driver_when_files_are_limited():
    import resource

    host = pinhold.HostAllocator()
    first = host.allocate(2 * MIB)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * MIB, 5 * MIB))
    second = host.empty(4 * MIB, np.uint8)
    second[:] = 1
    assert host.stats().reserved_bytes == first.nbytes + second.sum()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_drops_and_allocates_without_harm():
    host = pinhold.HostAllocator(backend="cpu")
    kept, buffer = [host.empty(n, np.uint8) for n in (KIB, 4 * MIB)], host.allocate(1)
    kept[0][:] = kept[1][:] = 5
    host.empty(2 * KIB, np.uint8)[:] = 6
    before = host.stats()

    def child():
        assert (kept[1] == 5).all()
        with pytest.raises(pinhold.StaleHandleError, match="parent process"):
            buffer.record_stream(0)
        kept.clear()
        host.trim()
        for size in (KIB, 2 * KIB, 4 * MIB):
            host.empty(size, np.uint8)[:] = 0

    in_a_fork(child)
    assert host.stats() == before
    assert all((array == 5).all() for array in kept)
    assert (host.empty(2 * KIB, np.uint8) == 6).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forking_while_other_threads_allocate_never_hangs():
    host, done = pinhold.HostAllocator(backend="cpu"), threading.Event()

    def churn():
        while not done.is_set():
            host.allocate(MIB).record_stream(0)
            host.trim()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(50):
            in_a_fork(lambda: (host.allocate(MIB).record_stream(0), host.trim()))
    finally:
        done.set()
        thread.join()
    assert host.stats().requested_bytes == 0


def test_exit_with_live_buffers_and_threads_is_clean():
    code = """
import threading, time, pinhold
kept = pinhold.HostAllocator().allocate("4MiB")
def churn():
    while True:
        pinhold.host().allocate(4096).record_stream(0)
for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
time.sleep(0.2)
"""
    done = run(sys.executable, "-c", code)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_staging_example_names_its_backend(host):
    assert f"backend: {host.backend}" in output_of(sys.executable, ROOT / "examples/staging.py")


@isolated()
def test_stitches_of_scattered_pages_leave_the_process_its_mappings():
    host, rng = pinhold.HostAllocator(limit="8GiB", backend="cpu"), random.Random(0)
    blocks = [host.allocate(2 * MIB) for _ in range(4096)]
    rng.shuffle(blocks)
    del blocks[2048:]
    for step in range(60):
        host.allocate((3000 + 2 * step) * MIB)
        assert len(Path("/proc/self/maps").read_text().splitlines()) < 20_000
