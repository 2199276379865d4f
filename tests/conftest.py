import os

import pinhold
import pytest
from pinhold import _native
from pinhold.testing import SimulatedGpu
from pinhold.torch import _build
from support import ROOT, output_of

for name in [name for name in os.environ if name.startswith("PINHOLD_")]:
    if not name.startswith(("PINHOLD_CACHE_DIR", "PINHOLD_TEST_")):
        del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="count a skipped test as failed")
    parser.addoption("--allocator", choices=["stock", "pinhold"], help="for tests/device")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "device" and not config.getoption("--allocator")) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and _native.survey() is None:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr}"
    return report


@pytest.fixture
def host():
    """On the GPU where there is one."""
    return pinhold.HostAllocator()


@pytest.fixture
def gpu():
    return SimulatedGpu()


@pytest.fixture
def simulated(gpu):
    return pinhold.HostAllocator(backend=gpu)


@pytest.fixture(scope="session")
def fake_gpus(tmp_path_factory):
    """The variables that give a process two GPUs which run nothing."""
    library = tmp_path_factory.mktemp("fake") / "runtime.so"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    output_of(*_build.find_compiler(), ROOT / "tests/fake_runtime.cpp", *flags)
    # An empty file cannot be loaded, so torch does not ask the machine's own NVML about them.
    library.with_name("libnvidia-ml.so.1").touch()
    return {
        "LD_LIBRARY_PATH": f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
        "LD_PRELOAD": library,
        "PINHOLD_BACKEND": "cpu",
        "PYTHONWARNINGS": "ignore::UserWarning",
    }


@pytest.fixture
def torch_gpus(request):
    """The variables with which torch has a GPU: a real one, or else one that runs nothing."""
    return {} if _native.survey() else request.getfixturevalue("fake_gpus")
