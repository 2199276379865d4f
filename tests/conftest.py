import os

import pinhold
import pytest
from pinhold.testing import SimulatedGpu

for name in ("BACKEND", "CHECK", "DEVICE", "HOST_LIMIT", "HOST_RESERVE", "HUGE_PAGES", "REPORT"):
    os.environ.pop(f"PINHOLD_{name}", None)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="count a skipped test as failed")
    parser.addoption("--allocator", choices=["stock", "pinhold"], help="for tests/device")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "device" and not config.getoption("--allocator")) or None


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
