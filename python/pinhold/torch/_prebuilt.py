"""Bridges that are built ahead, for machines with no compiler.

A library's name has a hash of its source and its torch, so a wrong one is never found. The label
beside it says in words what it is for.
"""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold.torch._bridges import DEVICE, bridges_for, library_name, needs_cuda_headers
from pinhold.torch._compat import TorchBuild, find_torch


def load_prebuilt(folder: Path, source: Path) -> ctypes.CDLL:
    """Writes nothing, and never compiles."""
    torch = find_torch()
    library = folder / library_name(source, torch)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        if os.path.exists(library):
            problem = f"its {library.name} cannot be loaded ({error})"
        elif not os.path.isdir(folder):
            problem = "there is no such folder"
        elif others := _labels(folder, source):
            problem = f"its {source.stem} was built for {others}, and this is {_label(torch)}"
            if _label(torch) in others:
                problem += " with other bridge sources"
        else:
            problem = f"it has no {source.stem} for {_label(torch)}"
        raise PinholdError(
            f"{_settings.BRIDGE_DIR} is {folder}, but {problem}. Run pinhold build-bridge "
            "--out DIR with this torch and pinhold, or unset it"
        ) from None


def _label(torch: TorchBuild) -> str:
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


def main(out: str) -> int:
    """`pinhold build-bridge`."""
    try:
        _build_all(Path(os.path.expanduser(out)).absolute())
    except (PinholdError, OSError) as error:
        print(f"pinhold build-bridge: {error}", file=sys.stderr)
        return 1
    return 0


def _build_all(folder: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from pinhold.torch._build import build, find_compiler, find_cuda_headers

    torch = find_torch()
    sources = bridges_for(torch)
    find_compiler()
    try:
        find_cuda_headers()
    except PinholdError as error:
        if DEVICE not in sources:
            raise
        sources.remove(DEVICE)
        print(f"pinhold build-bridge: device=True will not work: {error}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)

    def build_one(source: Path) -> Path:
        target = folder / library_name(source, torch)
        library = build(source, torch, target, needs_cuda_headers(source, torch))
        library.with_suffix(".txt").write_text(f"{_label(torch)}\n")
        return library

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
        for library in compilers.map(build_one, sources):
            print(library)
    print(f"These are for {_label(torch)}. Use them with {_settings.BRIDGE_DIR}={folder}")
