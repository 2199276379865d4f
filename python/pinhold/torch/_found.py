"""The torch that is installed, and whether pinhold can serve it."""

import re
from pathlib import Path
from typing import NamedTuple

from pinhold import _native, _settings
from pinhold._errors import PinholdError

OLDEST_TORCH = (2, 11)


class Torch(NamedTuple):
    """A build of torch."""

    version: str
    commit: str
    cuda: str
    cxx11_abi: bool
    folder: Path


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


def refuse_simulated_device() -> None:
    if _settings.backend() == "cpu" and _native.survey() is not None:
        raise PinholdError(
            f"{_settings.BACKEND} is cpu, and a real GPU's kernels cannot use simulated device "
            "memory: unset it"
        )
