"""Stages batches of ragged sizes through pinned memory, and prints what that cost.

It copies to the GPU where there is one, and otherwise to a simulated one.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pinhold
from pinhold.testing import SimulatedGpu

MIB = 2**20
LARGEST = 8 * MIB
Batch = npt.NDArray[np.uint8]
# Queues a copy of a batch, and returns a function that waits for it and reads it back.
Upload = Callable[[Batch], Callable[[], bytes]]


def on_the_simulator() -> tuple[pinhold.HostAllocator, Upload]:
    gpu = SimulatedGpu()
    stream = gpu.stream()

    def upload(batch: Batch) -> Callable[[], bytes]:
        out = gpu.buffer(batch.nbytes)
        stream.copy(out, batch)

        def read() -> bytes:
            stream.synchronize()
            return out.read()

        return read

    return pinhold.HostAllocator(backend=gpu), upload


def on_the_gpu() -> tuple[pinhold.HostAllocator, Upload]:
    """Uses the bare driver, so as to need neither torch nor CuPy."""
    host, cuda = pinhold.HostAllocator(backend="cuda"), ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)

    def upload(batch: Batch) -> Callable[[], bytes]:
        out, size = ctypes.c_void_p(), ctypes.c_size_t(batch.nbytes)
        call("cuMemAlloc_v2", ctypes.byref(out), size)
        call("cuMemcpyHtoDAsync_v2", out, ctypes.c_void_p(batch.ctypes.data), size, None)
        host.record_stream(batch, 0)

        def read() -> bytes:
            result = ctypes.create_string_buffer(size.value)
            call("cuMemcpyDtoH_v2", result, out, size)
            call("cuMemFree_v2", out)
            return result.raw

        return read

    return host, upload


def main() -> None:
    has_gpu = pinhold.host().backend == "cuda"
    host, upload = on_the_gpu() if has_gpu else on_the_simulator()
    print(f"backend: {host.backend}" + ("" if has_gpu else " (no GPU, so copies are simulated)"))

    sizes = np.random.default_rng(0).integers(MIB, LARGEST, size=(16, 4))
    for step in sizes:
        pending = []
        for value, size in enumerate(step):
            batch = host.empty(size, np.uint8)
            batch[:] = value
            pending.append(upload(batch))
            del batch  # Safe at once: the stream holds the bytes until it has read them.
        for value, (size, read) in enumerate(zip(step, pending, strict=True)):
            if read() != bytes([value]) * size:
                raise SystemExit("a batch arrived corrupted")

    stats = host.stats()
    print(f"staged and checked: {sizes.sum() / MIB:.0f} MiB in {sizes.size} batches")
    print(f"most in flight:     {sizes.sum(axis=1).max() / MIB:.0f} MiB")
    print(f"peak pinned:        {stats.peak_reserved_bytes / MIB:.0f} MiB")
    print(f"driver allocations: {stats.driver_allocations}")
    host.trim()
    print(f"pinned after trim:  {host.stats().reserved_bytes / MIB:.0f} MiB")


if __name__ == "__main__":
    main()
