"""Compiling C++ against the installed torch."""

import ctypes
import fcntl
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinhold import _settings
from pinhold._errors import PinholdError
from pinhold.torch._compat import TorchBuild

_COMPILERS = ("c++", "g++", "clang++")
_COMPILE_SECONDS = 600

_has_announced = False


def compile_flags(torch: TorchBuild) -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}"
    return ["-std=c++20", "-O2", "-DNDEBUG", abi, "-isystem", str(torch.folder / "include")]


def _link_flags(torch: TorchBuild) -> list[str]:
    # No run path: torch has loaded these by then, and a cached library may outlive its folder.
    libraries = [f"-L{torch.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    return ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", *libraries]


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
        "install g++ 10 or later, set CXX, or run pinhold build-bridge where there is one"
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
        "bridge: pip install triton, which has them, or set CUDA_HOME to a CUDA toolkit"
    )


def build_and_load(source: Path, torch: TorchBuild, target: Path, cuda: bool) -> ctypes.CDLL:
    """Builds `target` in the cache, or if it must in a temporary folder."""
    with suppress(OSError):
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _build_lock(target.with_suffix(".lock")):
            # Another rank may have built it meanwhile. A file that does not load is replaced.
            with suppress(OSError):
                return ctypes.CDLL(str(target))
            _announce(torch)
            return ctypes.CDLL(str(build(source, torch, target, cuda)))
    # The cache cannot be written, or is on a mount that runs no code.
    try:
        with tempfile.TemporaryDirectory() as folder:
            _announce(torch)
            return ctypes.CDLL(str(build(source, torch, Path(folder, target.name), cuda)))
    except OSError as error:
        raise PinholdError(
            f"the bridge to torch cannot be built or loaded in {target.parent} or a temporary "
            f"folder ({error}). Set {_settings.CACHE_DIR} to a folder that can be written, and CXX "
            "to a compiler whose libstdc++ is no newer than the one that Python loads"
        ) from error


def _announce(torch: TorchBuild) -> None:
    """For someone who is waiting at a terminal. A log has no use for it."""
    global _has_announced
    if not _has_announced and os.isatty(2):
        _has_announced = True
        line = f"pinhold: compiling for torch {torch.version}, which takes up to a minute, once\n"
        os.write(2, line.encode())


@contextmanager
def _build_lock(path: Path) -> Iterator[None]:
    """Saves ranks from compiling all at once. The atomic rename is what makes it safe."""
    with path.open("a") as file:
        # Some network file systems have no locks.
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def build(source: Path, torch: TorchBuild, target: Path, cuda: bool) -> Path:
    """With `cuda`, the source may use `c10::cuda` and the CUDA runtime."""
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        output = Path(folder, target.name)
        command = [*compiler, *compile_flags(torch), str(source), *_link_flags(torch)]
        if cuda:
            command += ["-idirafter", str(find_cuda_headers())]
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
    return target


def _run(command: list[str]) -> str | None:
    """Runs a command, and returns the end of its output if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"nothing in {_COMPILE_SECONDS} s"
    return done.stderr.decode(errors="replace")[-2000:] if done.returncode else None
