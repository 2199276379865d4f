"""Compiling C++ against the installed torch, and caching the result."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pinhold import _settings
from pinhold._errors import PinholdError

BRIDGE = Path(__file__).parent / "bridge" / "host_allocator.cpp"
DEVICE_BRIDGE = BRIDGE.with_name("device_allocator.cpp")
SYMMETRIC_BRIDGE = BRIDGE.with_name("symmetric_allocator.cpp")
OLDEST_TORCH = (2, 11)

_COMPILERS = ("c++", "g++", "clang++")
_COMPILE_SECONDS = 600


@dataclass(frozen=True)
class Torch:
    """A build of torch."""

    version: str
    commit: str
    cuda: str
    cxx11_abi: bool
    folder: Path

    def compile_flags(self) -> list[str]:
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}"
        return ["-std=c++20", "-O2", "-DNDEBUG", abi, "-isystem", str(self.folder / "include")]

    def link_flags(self) -> list[str]:
        # No run path: torch has loaded these by then, and a cached library may outlive this folder.
        libraries = [f"-L{self.folder / 'lib'}", "-lc10", "-ltorch_cpu"]
        return ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", *libraries]


def find_torch() -> Torch:
    """Imports torch, and checks that pinhold can serve it."""
    try:
        import torch
    except ImportError as error:
        raise PinholdError(f"torch cannot be imported ({error}): pip install torch") from error
    version = str(torch.__version__)
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise PinholdError(f"torch {version} is not supported: upgrade to {oldest} or later")
    if torch.version.cuda is None:
        raise PinholdError(
            f"torch {version} is built without CUDA (it is CPU-only, or for other GPUs), so it has "
            "no pinned allocator to replace: install a CUDA build of torch"
        )
    abi, folder = torch.compiled_with_cxx11_abi(), Path(torch.__file__).parent
    return Torch(version, torch.version.git_version or "", torch.version.cuda, abi, folder)


def find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise PinholdError(
                f"the C++ compiler {chosen[0]!r} that CXX names was not found: correct or unset CXX"
            )
        return chosen
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    raise PinholdError(
        "no C++ compiler was found, and pinhold needs one once to build its bridge to this torch: "
        "install g++ 10 or later, or set CXX"
    )


def find_cuda_headers() -> Path:
    """A folder with all of the CUDA runtime's headers. NVIDIA's wheels of CUDA 13 lack some."""
    folders = [
        include
        for package, pattern in [("nvidia", "cu*/include"), ("triton", "backends/nvidia/include")]
        if (spec := importlib.util.find_spec(package))
        for root in spec.submodule_search_locations or []
        for include in sorted(Path(root).glob(pattern))
    ]
    toolkits = [os.environ.get("CUDA_HOME"), sys.prefix, "/usr/local/cuda", "/usr"]
    for toolkit in map(Path, filter(None, toolkits)):
        folders += [toolkit / "include", *toolkit.glob("targets/*/include")]
    needed = ("cuda.h", "cuda_runtime.h", "crt/host_defines.h")
    for folder in folders:
        if all((folder / header).exists() for header in needed):
            return folder
    raise PinholdError(
        "the CUDA runtime's headers were not found, and pinhold needs them once to build its "
        "device bridge: pip install triton, which has them, or set CUDA_HOME to a CUDA toolkit"
    )


def load_bridge() -> ctypes.CDLL:
    return load_library(BRIDGE)


def load_device_bridge() -> ctypes.CDLL:
    return load_library(DEVICE_BRIDGE, cuda=True)


def load_library(source: Path, *, cuda: bool = False) -> ctypes.CDLL:
    """Loads `source`, compiled once for each build of torch and each change to its text.

    With `cuda`, it may use `c10::cuda` and the CUDA runtime.
    """
    torch = find_torch()
    target = _settings.cache_dir() / f"{source.stem}-{_fingerprint(source, torch)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(target))
    with suppress(OSError):
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _build_lock(target.with_suffix(".lock")):
            # Another rank may have built it meanwhile. A file that does not load is replaced.
            with suppress(OSError):
                return ctypes.CDLL(str(target))
            return _build_and_load(source, torch, target, cuda)
    # The cache cannot be written, or is on a mount that runs no code.
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _build_and_load(source, torch, Path(folder, target.name), cuda)
    except OSError as error:
        raise PinholdError(
            f"the bridge to torch cannot be built or loaded in {target.parent} or a temporary "
            f"folder ({error}). Set {_settings.CACHE_DIR} to a folder that can be written, and CXX "
            "to a compiler whose libstdc++ is no newer than the one that Python loads"
        ) from error


def _fingerprint(source: Path, torch: Torch) -> str:
    # Machines that differ can share a home folder.
    system = (platform.machine(), platform.libc_ver())
    build = (torch.version, torch.commit, torch.cuda, torch.cxx11_abi)
    digest = hashlib.sha256(repr((build, system)).encode())
    for path in [source, *sorted(source.parent.glob("*.h")), Path(__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


@contextmanager
def _build_lock(path: Path) -> Iterator[None]:
    """Saves ranks from compiling all at once. The atomic rename is what makes it safe."""
    with path.open("a") as file:
        # Some network file systems have no locks.
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _build_and_load(source: Path, torch: Torch, target: Path, cuda: bool) -> ctypes.CDLL:
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        output = Path(folder, target.name)
        command = [*compiler, *torch.compile_flags(), str(source), *torch.link_flags()]
        if cuda:
            command += ["-idirafter", str(find_cuda_headers()), "-lc10_cuda"]
        failure = _run([*command, "-o", str(output)])
        if failure is not None or not output.exists():
            raise PinholdError(
                f"the compiler {compiler[0]} could not build {source.name} for torch "
                f"{torch.version}. It must support C++20 (set CXX to choose another), and a torch "
                f"newer than this pinhold may need a newer pinhold. It said:\n{failure or ''}"
            )
        with output.open("rb") as file:
            os.fsync(file.fileno())
        output.replace(target)
    return ctypes.CDLL(str(target))


def _run(command: list[str]) -> str | None:
    """Runs a command, and returns the end of its output if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"nothing in {_COMPILE_SECONDS} s"
    return done.stderr.decode(errors="replace")[-2000:] if done.returncode else None
