"""The releases of torch that pinhold supports, how they differ, and torch's private names.

No other module tests the version or uses a private name. Importing this does not import torch.
"""

import functools
import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold._lazy import on_first_use

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "torch._subclasses.fake_tensor": ["FakeTensorMode"],
            "torch.utils._python_dispatch": ["TorchDispatchMode"],
            "torch.utils._pytree": ["tree_leaves", "tree_map"],
        },
    )

# Each is tested, and the wheel has its bridges.
RELEASES = (
    "2.8.0",
    "2.9.0",
    "2.9.1",
    "2.10.0",
    "2.11.0",
    "2.12.0",
    "2.12.1",
    "2.13.0",
    "2.14.0",
    "2.14.1",
    "2.15.0",
    "2.16.0",
)
# Earlier ones have host-only mode alone.
FIRST_WITH_DEVICE = "2.11.0"

# The methods of `UntypedStorage` that move it to shared memory, one for each sharing strategy.
SHARE_BY_FD, SHARE_BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"
# Its methods that send a CUDA storage to another process, and open it there.
SHARE_CUDA, OPEN_SHARED_CUDA = "_share_cuda_", "_new_shared_cuda"
# The functions that `use_mem_pool` finds in `torch.cuda.memory`.
ENTER_POOL, LEAVE_POOL = "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool"
# Those of `extension()` that are behind `memory_stats` and every snapshot.
MEMORY_STATS, MEMORY_SNAPSHOT = "_cuda_memoryStats", "_cuda_memorySnapshot"
# The function of `distributed_c10d` that makes each group. Its fourth argument is the backend.
NEW_GROUP = "_new_process_group_helper"
# The one that sets the default group, or None.
SET_DEFAULT_GROUP = "_update_default_pg"
# What a child of multiprocessing logs just before it calls its `run`.
BEFORE_RUN = "child process calling self.run()"
# The switch in the module of `symmetric_memory()` that makes its `empty()` enter a `MemPool`.
USE_IMPLICIT_MEM_POOL = "_use_implicit_mempool"
_REGISTER_EVERYTHING = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)
_COLLECTIVES = ("_c10d_functional.", "_c10d_functional_autograd.", "c10d_functional.")


class TorchBuild(NamedTuple):
    version: str
    commit: str
    cuda: str
    cxx11_abi: bool
    folder: Path


def series(version: str) -> tuple[int, ...]:
    """(2, 11) for '2.11.0+cu130'."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def is_untested(version: str) -> bool:
    return series(version) > series(RELEASES[-1])


def is_host_only(version: str) -> bool:
    return series(version) < series(FIRST_WITH_DEVICE)


def caveat(version: str) -> str | None:
    if is_untested(version):
        return (
            f"torch {version} is newer than {RELEASES[-1]}, the last release that this pinhold "
            "was tested with. If something goes wrong, upgrade pinhold"
        )
    if is_host_only(version):
        return (
            f"torch {version} has host-only mode alone: pinhold's device and symmetric memory need "
            f"{FIRST_WITH_DEVICE} or later"
        )
    return None


def find_torch() -> TorchBuild:
    """Imports torch, and checks that pinhold can serve it."""
    try:
        import torch
    except ImportError as error:
        raise PinholdError(f"torch cannot be imported ({error}): pip install torch") from error
    version = str(torch.__version__)
    if series(version) < series(oldest := RELEASES[0]):
        raise PinholdError(f"torch {version} is not supported: upgrade to {oldest} or later")
    if torch.version.cuda is None:
        raise PinholdError(
            f"torch {version} is built without CUDA (it is CPU-only, or for other GPUs), so it has "
            "no pinned allocator to replace: install a CUDA build of torch"
        )
    abi, folder = torch.compiled_with_cxx11_abi(), Path(torch.__file__).parent
    return TorchBuild(version, torch.version.git_version or "", torch.version.cuda, abi, folder)


def check_device_memory() -> None:
    """Raises unless pinhold's device memory can serve this torch."""
    if is_host_only(version := find_torch().version):
        raise PinholdError(f"{caveat(version)}. Upgrade torch, or use install() alone")
    if _settings.backend() == "cpu" and _native.survey() is not None:
        raise PinholdError(
            f"{_settings.BACKEND} is cpu, and a real GPU's kernels cannot use simulated device "
            "memory: unset it"
        )


def keeps_every_graph() -> bool:
    """Whether debug mode is on for the whole process. In some releases it is only one graph's, and
    only a new graph's warning tells."""
    import torch

    with warnings.catch_warnings(record=True) as seen, suppress(RuntimeError):
        warnings.simplefilter("always")
        torch.cuda.CUDAGraph().debug_dump(os.devnull)
    return any("calling debug_dump" in str(each.message) for each in seen)


def green_context_classes() -> list[Any]:
    """Those that define `set_context`. Which has the one that runs depends on the release."""
    from torch.cuda.green_contexts import GreenContext

    return [kind for kind in GreenContext.__mro__ if "set_context" in vars(kind)]


def extension() -> Any:
    import torch

    return torch._C


def graph_base_class() -> Any:
    """`CUDAGraph`'s methods call its, also those that a program has bound already."""
    return extension()._CUDAGraph


def capture_ends() -> list[str]:
    """The methods of `CUDAGraph` that end a capture. Each but the last calls the next."""
    import torch

    names = ["capture_end", "capture_end_pre"]
    return [name for name in names if hasattr(torch.cuda.CUDAGraph, name)]


def pool_segments(*pools: Any) -> list[dict[str, Any]]:
    if not (ids := {pool.id for pool in pools}):
        return []
    # In torch 2.11, `pool.snapshot()` corrupts Python's heap once the pool's id is above 256.
    return [segment for segment in all_segments() if segment["segment_pool_id"] in ids]


def all_segments() -> list[dict[str, Any]]:
    """Without the history, where torch can leave that out."""
    import torch

    options = {} if is_host_only(torch.__version__) else {"include_traces": False}
    return list(torch.cuda.memory_snapshot(**options))  # type: ignore[no-untyped-call]


def device_index(device: Any) -> int:
    """Starts CUDA, but creates no context."""
    import torch

    if not (count := torch.cuda.device_count()):
        raise PinholdError("torch sees no GPU: run pinhold doctor")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if not 0 <= (index := torch.cuda._get_device_index(device, optional=True)) < count:  # type: ignore[attr-defined]
        raise ValueError(f"there is no device {index}: torch sees {count}")
    return index


def has_context(device: int) -> bool:
    return bool(extension()._cuda_hasPrimaryContext(device))


def pluggable_allocator(malloc: int, free: int) -> Any:
    import torch

    return torch._C._cuda_customAllocator(malloc, free)


def call_once_cuda_has_started(function: Callable[[], object]) -> None:
    import torch

    torch.cuda._lazy_call(function)  # type: ignore[no-untyped-call]


def sharing_method(storage: Any) -> str | None:
    """The one that has put the storage in shared memory, and so would leave it where it is."""
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return SHARE_BY_NAME
    return SHARE_BY_FD


def symmetric_memory() -> tuple[Any, Any]:
    """The module, and the class of its handles."""
    import torch.distributed._symmetric_memory as module

    return module, module._SymmetricMemory  # type: ignore[attr-defined]


def is_destroyed(group: Any) -> bool:
    import torch.distributed as dist

    return group not in dist.distributed_c10d._world.pg_map


def cuda_backend(group: Any) -> Any:
    import torch

    cuda = torch.device("cuda")
    return group._get_backend(cuda) if cuda in group._device_types else None


def nccl_groups() -> list[Any]:
    import torch.distributed as dist

    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []
    return [group for group in groups if hasattr(cuda_backend(group), "register_mem_pool")]


def variable_that_registers_all() -> str | None:
    """One that is set, and has NCCL groups register the default pool too."""
    off = ("", "0", "n", "no", "f", "false")
    names = (it for it in _REGISTER_EVERYTHING if os.environ.get(it, "").strip().lower() not in off)
    return next(names, None)


def nccl_registers_every_pool() -> bool:
    """Whether each NCCL group registers the segments of all `MemPool`s by itself."""
    return series(find_torch().version) >= (2, 15) or bool(variable_that_registers_all())


def may_have_communicator(backend: Any) -> bool:
    """Not every release's backend can tell."""
    return bool(getattr(backend, "_is_initialized", lambda: True)())


def is_wait(target: object) -> bool:
    return str(target).startswith(_COLLECTIVES) and ".wait_tensor" in str(target)


def is_collective(target: object) -> bool:
    name = str(target)
    return name.startswith(_COLLECTIVES) and not is_wait(name) and "._wrap" not in name


def storage_key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_wrapper_subclass(tensor: Any) -> bool:
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    return is_traceable_wrapper_subclass(tensor)


def attributes_of(module: Any) -> dict[str, Any]:
    """With its own parameters and buffers, under each name that they have."""
    return {**vars(module), **module._parameters, **module._buffers}


def below_autograd() -> AbstractContextManager[object]:
    import torch

    return torch._C._AutoDispatchBelowAutograd()


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """What runs the operator as other operators, if it can be run so."""
    import torch

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_overload = isinstance(operator, torch._ops.OpOverload)
    if (
        is_overload
        and torch._C._dispatch_has_kernel(name := operator.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    ):
        return functools.partial(operator._op_dk, key)
    return None


def call_of_run(process: Any) -> tuple[Any, Any, Any]:
    """The function, arguments and options that do the work of a `Process`'s `run`."""
    code = getattr(process.run, "__code__", None)
    if code and code.co_qualname == "BaseProcess.run" and process._target:
        return process._target, process._args, process._kwargs
    return process.run, (), {}
