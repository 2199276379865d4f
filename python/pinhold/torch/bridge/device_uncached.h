// With caching off, each block is a cudaMalloc of its own, as on stock torch. That is what lets
// compute-sanitizer see a kernel leave its tensor.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/util/env.h>

#include "device_trace.h"

namespace pinhold {

inline bool variable_forbids_caching() {
  static const bool forbids = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  return forbids;
}

C10_NOINLINE inline void* allocate_uncached(size_t size) {
  void* address = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&address, size));
  trace_allocation(address);
  return address;
}

inline void free_uncached(void* address) {
  trace_deallocation(address);
  C10_CUDA_CHECK_WARN(cudaFree(address));
}

} // namespace pinhold
