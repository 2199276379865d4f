"""Putting the bridge into torch."""

import ctypes
import os
import threading
from typing import Any

from pinhold import _native, _settings
from pinhold._errors import PinholdError
from pinhold._oversubscription import warn_if_oversubscribed
from pinhold._process import process_allocator
from pinhold._sizes import Size, parse_bound, parse_limit, parse_size
from pinhold.torch._bridges import DEVICE, HOST, SYMMETRIC, load_bridge
from pinhold.torch._found import refuse_simulated_device
from pinhold.torch._graphs import wrap_capture_ends

_REGISTER_EVERYTHING = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)

_lock = threading.Lock()
reason: str | None = "install() has not been called"
has_device = has_symmetric = False


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def install(
    *,
    limit: Size | None = None,
    reserve: Size | None = None,
    max_idle: Size | None = None,
    required: bool = True,
    device: bool | None = None,
    symmetric: bool = False,
) -> bool:
    """Makes `pinhold.host()` torch's pinned allocator, without starting CUDA.

    With `device`, pinhold serves device memory too, and CUDA must not have started. With
    `symmetric`, it is the backend of `torch.distributed._symmetric_memory`, which must not have
    been used. `limit`, `reserve` and `max_idle` are for host memory, and `reserve` is pinned on
    first use. A setting that is not given stays as it is, so a second call is harmless.

    Where pinhold cannot apply, torch is left untouched, and this raises PinholdError
    or, with `required=False`, returns False.
    """
    global reason, has_device, has_symmetric
    allocator = process_allocator()
    new_limit = allocator.limit() if limit is None else parse_limit(limit, "limit")
    floor = allocator.floor() if reserve is None else parse_size(reserve, "reserve")
    ceiling = allocator.max_idle() if max_idle is None else parse_bound(max_idle, "max_idle")
    if floor:
        _check_fits(floor, new_limit)
    _settings.check_diagnostics()
    device = _settings.device() if device is None else device
    timeout = _settings.team_timeout() if symmetric else 0
    try:
        # Not under the lock: under `pinhold run`, importing torch calls this function.
        bridge = None if reason is None else load_bridge(HOST)
        device_bridge = _load_device_bridge() if device and not has_device else None
        symmetric_bridge = _load_symmetric_bridge() if symmetric and not has_symmetric else None
        with _lock:
            # These two are first, because they can come too late.
            if device_bridge is not None and not has_device:
                _attach_device(device_bridge)
                has_device = True
            if symmetric_bridge is not None and not has_symmetric:
                table = _native.symmetric_table(timeout)
                _attach(symmetric_bridge.pinhold_install_symmetric, table)
                has_symmetric = True
            if bridge is not None and reason is not None:
                _attach(bridge.pinhold_install_host, allocator.bridge_table())
                wrap_capture_ends()
                reason = None
    except PinholdError as error:
        if reason is not None:
            reason = str(error)
        if required:
            raise
        return False
    if limit is not None or reserve is not None:
        # The floor must fit in the limit after each step.
        allocator.set_floor(min(floor, allocator.floor()))
        allocator.set_limit(new_limit)
        allocator.set_floor(floor)
        warn_if_oversubscribed(new_limit)
    allocator.set_max_idle(ceiling)
    return True


def _check_fits(floor: int, limit: int | None) -> None:
    total, _ = _native.memory()
    for name, bound in [("the limit", limit), ("this machine's or container's memory", total)]:
        if bound is not None and floor > bound:
            raise ValueError(
                f"a reserve of {_native.format_bytes(floor)} does not fit in {name} of "
                f"{_native.format_bytes(bound)}: lower the reserve"
            )


def _load_device_bridge() -> ctypes.CDLL:
    refuse_simulated_device()
    for name in _REGISTER_EVERYTHING:
        if os.environ.get(name, "").strip().lower() not in ("", "0", "n", "no", "f", "false"):
            raise PinholdError(
                f"{name} makes NCCL register all device memory, and pinhold moves idle pages: "
                "unset it, and use pinhold.torch.register_pool"
            )
    return load_bridge(DEVICE)


def _load_symmetric_bridge() -> ctypes.CDLL:
    refuse_simulated_device()
    return load_bridge(SYMMETRIC)


def _attach_device(bridge: ctypes.CDLL) -> None:
    from pinhold.torch._streams import report_new_streams

    _attach(bridge.pinhold_install_device, _native.device_table())
    report_new_streams(bridge)


def _attach(attach: Any, table: int) -> None:
    attach.argtypes, attach.restype = [ctypes.c_void_p], ctypes.c_char_p
    if failure := attach(table):
        raise PinholdError(f"cannot install pinhold: {failure.decode()}")
