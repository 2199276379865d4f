"""`pinhold doctor`: checks this machine, and says how to mend each problem."""

import resource
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold._host import HostAllocator
from pinhold._native import format_bytes
from pinhold._oversubscription import oversubscription
from pinhold._process import allocator_from_variables
from pinhold._sizes import missing_unit
from pinhold.torch import _bridges, _build, _found


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    text: str


def _check_settings() -> Finding:
    _settings.check_diagnostics()
    _settings.device()
    _settings.symmetric()
    _settings.team_timeout()
    host = allocator_from_variables()
    limit, reserve = host.limit(), host.floor()
    sizes = {"limit": limit, "reserve": reserve, "max idle": host.max_idle()}
    shown = [f"{name} {'none' if n is None else format_bytes(n)}" for name, n in sizes.items()]
    text = f"backend {_settings.backend()}, {', '.join(shown)}"
    if max(limit or 0, reserve) > _native.memory()[0]:
        return Finding("warning", f"{text}: more than there is memory. Lower it")
    units = (missing_unit(size, name) for name, size in _settings.host_sizes().items())
    if problem := oversubscription(limit) or next(filter(None, units), None):
        return Finding("warning", problem)
    return Finding("ok", text)


def _check_driver() -> Finding:
    if (survey := _native.survey()) is None:
        return Finding(
            "warning",
            "no NVIDIA driver or visible GPU, so only the cpu backend works. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and start containers with --gpus",
        )
    version, devices = survey
    names = [name if node is None else f"{name} (NUMA node {node})" for name, node, _ in devices]
    text = f"CUDA {version}: {', '.join(names)}"
    if not all(can_register for *_, can_register in devices):
        return Finding(
            "warning",
            f"{text}. A GPU cannot use registered memory, so pinning is slower and packs less "
            "tightly. Hide that GPU with CUDA_VISIBLE_DEVICES if you do not use it",
        )
    return Finding("ok", text)


def _check_pinning() -> Finding:
    allocator = HostAllocator()
    with allocator.allocate("4MiB") as buffer:
        return Finding("ok", f"{format_bytes(buffer.nbytes)} on the {allocator.backend} backend")


def _check_memory() -> Finding:
    total, available = _native.memory()
    text = f"{format_bytes(available)} available of {format_bytes(total)}"
    if available < total // 10:
        return Finding("warning", f"{text}. Free some, or raise the container's memory limit")
    return Finding("ok", text)


def _check_limits() -> Finding:
    locked, file_size = (
        resource.getrlimit(which)[0] for which in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_FSIZE)
    )
    total, _ = _native.memory()
    if 0 <= file_size < total:
        return Finding(
            "warning",
            f"files are limited to {format_bytes(file_size)}, and past that pinning is slower and "
            "packs less tightly. Run ulimit -f unlimited",
        )
    if 0 <= locked < total:
        return Finding(
            "warning",
            f"locked memory is limited to {format_bytes(locked)}. If the driver refuses to pin, "
            "run ulimit -l unlimited, or start the container with --ulimit memlock=-1",
        )
    return Finding("ok", "locked memory and file size are not limited")


def _check_huge_pages() -> Finding:
    if not _settings.huge_pages():
        return Finding("ok", f"switched off by {_settings.HUGE_PAGES}")
    if _native.huge_pages_work():
        return Finding("ok", "available")
    return Finding(
        "warning",
        "not available, so pinning is slower. They need Linux 6.1 or later, and "
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled set to anything but deny",
    )


def _check_torch() -> Finding:
    torch = _found.find_torch()
    return Finding("ok", f"{torch.version}, for CUDA {torch.cuda}")


def _check_compiler() -> Finding:
    if _settings.bridge_dir():
        return Finding("ok", f"not needed with {_settings.BRIDGE_DIR}")
    return Finding("ok", " ".join(_build.find_compiler()))


def _check_bridge(source: Path) -> Finding:
    return Finding("ok", _bridges.load_bridge(source)._name)


def _report(name: str, check: Callable[[], Finding], *, needed: bool = True) -> Finding:
    try:
        finding = check()
    except (PinholdError, ValueError, OSError) as error:
        finding = Finding("error" if needed else "warning", str(error))
    print(f"{finding.level:8} {name:11} {finding.text}", flush=True)
    return finding


def main() -> int:
    """Returns 1 if something cannot work. A machine with no GPU or no torch is only warned."""
    findings = [
        _report("settings", _check_settings),
        _report("driver", _check_driver),
        _report("pinning", _check_pinning),
        _report("memory", _check_memory),
        _report("limits", _check_limits),
        _report("huge pages", _check_huge_pages, needed=False),
        # A bridge that is cached needs no compiler.
        _report("compiler", _check_compiler, needed=False),
    ]
    if _report("torch", _check_torch, needed=False).level == "ok":
        findings.append(_report("bridge", lambda: _check_bridge(_bridges.HOST)))
        _report("device", lambda: _check_bridge(_bridges.DEVICE), needed=False)
        _report("symmetric", lambda: _check_bridge(_bridges.SYMMETRIC), needed=False)
    return int(any(finding.level == "error" for finding in findings))
