"""What kind of machine this is, and what each of its traits changes for pinhold."""

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pinhold import _native
from pinhold._errors import PinholdError
from pinhold._native import format_bytes

# What gVisor gives for `uname -v`. Only its newer releases name it in `uname -r`.
_GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"


class Machine(NamedTuple):
    uname: os.uname_result
    gpus: Sequence[Mapping[str, Any]] = ()
    cgroup_limit: int | None = None
    zfs_arc: int | None = None


def read() -> Machine:
    try:
        _, gpus = _native.survey() or ("", [])
    except PinholdError:
        # The check of the driver reports it.
        gpus = []
    return Machine(os.uname(), gpus, *_native.cgroup_limit_and_zfs_arc())


def describe(machine: Machine) -> Iterator[tuple[str, str]]:
    """A topic and a text for the system, and for each trait that it has."""
    uname = machine.uname
    yield "system", f"Linux {uname.release} on {uname.machine}, Python {platform.python_version()}"
    if uname.version == _GVISOR_VERSION or "gvisor" in uname.release.lower():
        yield (
            "sandbox",
            "gVisor. It cannot punch holes in a file, so each segment takes a descriptor. Past "
            "half of ulimit -n, pinning is slower and its memory cannot be shared",
        )
    if "microsoft" in uname.release.lower() or "WSL" in uname.release:
        yield (
            "wsl",
            "WSL. Its driver can offer RDMA pages that it cannot map, so device pages are made "
            "without the RDMA flag if a trial page fails",
        )
    if names := _gpus_that("is_integrated", machine):
        yield (
            "integrated",
            f"{names}: device memory is the host's. The driver's free figure leaves out page "
            "cache, so pinhold asks the driver for the pages before it refuses",
        )
    if names := _gpus_that("uses_host_page_tables", machine):
        yield (
            "page tables",
            f"{names}: the GPU uses the host's page tables, so registering locks no pages. pinhold "
            "locks its own with mlock, up to ulimit -l. Any others can be swapped out",
        )
    if machine.cgroup_limit is not None:
        yield (
            "container",
            f"a cgroup limits memory to {format_bytes(machine.cgroup_limit)}. A size in percent is "
            "a share of that, and a request past it is refused before the OOM killer would act",
        )
    if machine.zfs_arc is not None:
        yield (
            "zfs",
            f"ZFS's cache (the ARC) can shrink by {format_bytes(machine.zfs_arc)}. MemAvailable "
            "leaves that out, and pinhold counts it as available",
        )


def _gpus_that(trait: str, machine: Machine) -> str:
    return ", ".join(dict.fromkeys(gpu["name"] for gpu in machine.gpus if gpu[trait]))
