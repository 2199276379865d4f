// Memory from cudaMalloc, for programs that export it or hook that call themselves.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "common.h"

namespace pinhold {

// Null for lack of memory.
inline void* runtime_segment(c10::DeviceIndex device, size_t len) {
  const c10::cuda::CUDAGuard guard(device);
  void* address = nullptr;
  const cudaError_t error = cudaMalloc(&address, len);
  if (error == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    return nullptr;
  }
  C10_CUDA_CHECK(error);
  return address;
}

// Whether cudaMalloc is in another library than the rest of the runtime, as under torch_memory_saver.
inline bool is_malloc_hooked() {
  const auto library_of = [](auto function) {
    Dl_info place{};
    dladdr(reinterpret_cast<void*>(function), &place);
    return place.dli_fbase;
  };
  cudaError_t (*const allocate)(void**, size_t) = &cudaMalloc;
  return library_of(allocate) != library_of(&cudaPeekAtLastError);
}

// As torch's allocator writes it: the earliest version that all supported releases read, and a type.
inline std::string legacy_handle(void* segment) {
  cudaIpcMemHandle_t handle{};
  if (const cudaError_t error = cudaIpcGetMemHandle(&handle, segment); error != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    TORCH_CHECK(
        false,
        "pinhold: this CUDA tensor cannot be sent, because cudaIpcGetMemHandle refuses its segment (",
        cudaGetErrorString(error),
        "). If its MemPool's allocator does not use cudaMalloc, send a copy from outside that pool.");
  }
  return std::string{2, 'c'}.append(handle.reserved, sizeof handle.reserved);
}

// Some libraries call exit() when cudaIpcGetMemHandle fails, and print only the runtime's error. pinhold
// does not see that call, but the error is still the thread's last.
inline void explain_failed_exports_at_exit(const std::atomic<bool>& is_legacy) {
  const auto explain = [](int status, void* is_legacy) {
    if (status != 0 && !*static_cast<const std::atomic<bool>*>(is_legacy) &&
        cudaPeekAtLastError() == cudaErrorInvalidValue) {
      std::fputs(
          "pinhold: the process is exiting after CUDA's error \"invalid argument\". If that came from "
          "cudaIpcGetMemHandle, as in a custom all-reduce, the call needs memory from cudaMalloc: set "
          "PYTORCH_ALLOC_CONF=expandable_segments:False, or give vLLM --disable-custom-all-reduce\n",
          stderr);
    }
  };
  on_exit(explain, const_cast<std::atomic<bool>*>(&is_legacy));
}

} // namespace pinhold
