"""The torch that is installed, and whether pinhold can serve it."""

from pathlib import Path
from typing import NamedTuple

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold.torch import _releases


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
    if _releases.is_too_old(version):
        oldest = _releases.RELEASES[0]
        raise PinholdError(f"torch {version} is not supported: upgrade to {oldest} or later")
    if torch.version.cuda is None:
        raise PinholdError(
            f"torch {version} is built without CUDA (it is CPU-only, or for other GPUs), so it has "
            "no pinned allocator to replace: install a CUDA build of torch"
        )
    abi, folder = torch.compiled_with_cxx11_abi(), Path(torch.__file__).parent
    return Torch(version, torch.version.git_version or "", torch.version.cuda, abi, folder)


def check_device_memory() -> None:
    """Raises unless pinhold's device memory can serve this torch."""
    if _releases.is_host_only(version := find_torch().version):
        raise PinholdError(f"{_releases.caveat(version)}. Upgrade torch, or use install() alone")
    if _settings.backend() == "cpu" and _native.survey() is not None:
        raise PinholdError(
            f"{_settings.BACKEND} is cpu, and a real GPU's kernels cannot use simulated device "
            "memory: unset it"
        )
