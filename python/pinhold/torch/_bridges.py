"""Loading the bridges: from PINHOLD_BRIDGE_DIR, the wheel or the cache, or newly built.

A library's name has a hash of its source and its torch, so a wrong one is never found. One that is
built ahead has a label beside it, which says in words what it is for.
"""

import ctypes
import hashlib
import os
import platform
from contextlib import suppress
from pathlib import Path

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold.torch._compat import TorchBuild, find_torch, is_host_only

HOST = Path(__file__).parent / "bridge" / "host_allocator.cpp"
DEVICE = HOST.with_name("device_allocator.cpp")
SYMMETRIC = HOST.with_name("symmetric_allocator.cpp")
# Only the wheel of `make wheel` has it.
PACKAGED = Path(__file__).with_name("prebuilt")


def bridges_for(torch: TorchBuild) -> list[Path]:
    return [HOST] if is_host_only(torch.version) else [SYMMETRIC, DEVICE, HOST]


def needs_cuda_headers(source: Path, torch: TorchBuild) -> bool:
    """In the oldest releases, only `c10::cuda` gives a stream's handle."""
    return source == DEVICE or is_host_only(torch.version)


def load_bridge(source: Path) -> ctypes.CDLL:
    torch = find_torch()
    if folder := _settings.bridge_dir():
        return _load_prebuilt(folder, source, torch)
    # It may also need a newer libstdc++ than the machine has.
    with suppress(OSError):
        return ctypes.CDLL(str(PACKAGED / library_name(source, torch)))
    return load_library(source, cuda=needs_cuda_headers(source, torch))


def load_library(source: Path, *, cuda: bool = False) -> ctypes.CDLL:
    """Loads `source`, compiled once for each build of torch and each change to its text."""
    torch = find_torch()
    # Machines that differ can share a home folder.
    target = _settings.cache_dir() / library_name(source, torch, platform.libc_ver())
    with suppress(OSError):
        return ctypes.CDLL(str(target))
    from pinhold.torch._build import build_and_load

    return build_and_load(source, torch, target, cuda)


def library_name(source: Path, torch: TorchBuild, system: object = None) -> str:
    """A name that differs for whatever must not load the library."""
    build = (torch.version, torch.commit, torch.cuda, torch.cxx11_abi)
    digest = hashlib.sha256(repr((build, os.uname().machine, system)).encode())
    headers = sorted(name for name in os.listdir(source.parent) if name.endswith(".h"))
    for path in [source, *map(source.with_name, headers), Path(__file__).with_name("_build.py")]:
        digest.update(path.read_bytes())
    return f"{source.stem}-{digest.hexdigest()[:20]}.so"


def _load_prebuilt(folder: Path, source: Path, torch: TorchBuild) -> ctypes.CDLL:
    """Writes nothing, and never compiles."""
    library = folder / library_name(source, torch)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        if os.path.exists(library):
            problem = f"its {library.name} cannot be loaded ({error})"
        elif not os.path.isdir(folder):
            problem = "there is no such folder"
        elif others := _labels(folder, source):
            problem = f"its {source.stem} was built for {others}, and this is {label(torch)}"
            if label(torch) in others:
                problem += " with other bridge sources"
        else:
            problem = f"it has no {source.stem} for {label(torch)}"
        raise PinholdError(
            f"{_settings.BRIDGE_DIR} is {folder}, but {problem}. Run pinhold build-bridge "
            "--out DIR with this torch and pinhold, or unset it"
        ) from None


def label(torch: TorchBuild) -> str:
    abi = "" if torch.cxx11_abi else ", old C++ ABI"
    return (
        f"torch {torch.version} (commit {torch.commit[:10]}, CUDA {torch.cuda}{abi}, "
        f"{os.uname().machine}) and pinhold {_native.VERSION}"
    )


def _labels(folder: Path, source: Path) -> str:
    labels = set()
    for library in folder.glob(f"{source.stem}-*.so"):
        with suppress(OSError):
            labels.add(library.with_suffix(".txt").read_text(errors="replace").strip()[:200])
    return "; ".join(sorted(labels))
