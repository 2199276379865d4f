"""What a process leaves in its core dump."""

import re
from pathlib import Path

import pinhold
from fault_support import ways_to_pin
from support import MIB, isolated


def dumped_mappings():
    """For each mapping of pinhold's pages, whether the kernel would put it in a core dump."""
    host = pinhold.HostAllocator()
    host.allocate(4 * MIB)
    _buffers = [ways_to_pin(host)[way](8 * MIB) for way in ("plain", "pool", "shared")]
    smaps = Path("/proc/self/smaps").read_text()
    flags = re.findall(r"memfd:pinhold.*?VmFlags:([^\n]*)", smaps, re.S)
    return {"dd" not in line.split() for line in flags}


@isolated()
def test_pinned_pages_are_left_out_under_the_default_filter():
    Path("/proc/self/coredump_filter").write_text("0x33")
    assert dumped_mappings() == {False}


@isolated()
def test_a_filter_that_asks_for_shared_files_gets_them():
    Path("/proc/self/coredump_filter").write_text("0x3b")
    assert dumped_mappings() == {True}
