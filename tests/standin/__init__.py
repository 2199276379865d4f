"""Building the stand-in for the driver, the runtime and NCCL, and asking it what it has seen."""

import ctypes
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from pinhold.torch import _build

_MARK = "STANDIN_LOADED"


def build(folder):
    """Returns the variables with which a process runs on it."""
    library = Path(folder, "libcuda.so.1")
    # The structures are those of torch's own runtime. Its wheel lacks some headers.
    roots = map(Path, find_spec("nvidia").submodule_search_locations)
    own = [f"-isystem{header.parent}" for root in roots for header in root.glob("*/include/cuda.h")]
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread", *own]
    flags += ["-idirafter", _build.find_cuda_headers(), f"-Wl,-soname,{library.name},-Bsymbolic"]
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    subprocess.run([*_build.find_compiler(), *flags, *sources, "-o", library], check=True)
    # An empty file cannot be loaded, so torch does not ask the machine's own NVML about the GPUs.
    library.with_name("libnvidia-ml.so.1").touch()
    return {
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
        "LD_PRELOAD": str(library),
        _MARK: "1",
    }


def is_loaded():
    return _MARK in os.environ


def registrations():
    """The address and length of all that is registered with NCCL."""
    found = []
    take = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(lambda *r: found.append(r))
    ctypes.CDLL("libcuda.so.1").standin_list_registrations(take)
    return sorted(found)


def ids_asked_by_other_threads():
    """How often a capture's id has gone to a thread that did not begin it."""
    return ctypes.CDLL("libcuda.so.1").standin_ids_asked_by_other_threads()
