// Turns torch's streams, filters and errors into the core's, and back.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/api/include/torch/version.h>

#include <cstring>
#include <functional>
#include <optional>

#include "abi.h"

// 211 for torch 2.11.
#define PINHOLD_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

#if PINHOLD_TORCH < 211
#include <c10/cuda/CUDAStream.h>
#endif

namespace pinhold {

constexpr const char* kOtherVersion =
    "the bridge and the extension module are from different versions; reinstall pinhold";

#if PINHOLD_TORCH >= 211
inline PoolId id_of(c10::MempoolId_t pool) {
  return {pool.first, pool.second};
}
#endif

// torch never destroys its own streams. Their ids are 0 or odd, and an external one's is its handle.
inline bool is_lasting(c10::Stream stream) {
  return stream.id() == 0 || (stream.id() & 1);
}

// A stream of the CPU stands for the simulated stream whose handle is its id.
inline uintptr_t handle_of(c10::Stream stream) {
  if (stream.device_type() == c10::kCPU) {
    return static_cast<uintptr_t>(stream.id());
  }
#if PINHOLD_TORCH >= 211
  return reinterpret_cast<uintptr_t>(stream.native_handle());
#else
  return reinterpret_cast<uintptr_t>(c10::cuda::CUDAStream(stream).stream());
#endif
}

inline std::optional<c10::Stream> current_stream() {
  auto* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  if (cuda->deviceCount() == 0) {
    return std::nullopt;
  }
  return cuda->getStream(cuda->getDevice());
}

// For calls whose caller cannot take an exception. One counts as a no.
bool quietly(auto call) noexcept {
  try {
    return call();
  } catch (...) {
    return false;
  }
}

[[noreturn]] C10_NOINLINE inline void raise(Status status, const char* message) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != Status::OutOfMemory, message);
  TORCH_CHECK(false, message);
}

inline Status checked(Status status, const char* (*last_error)()) {
  if (C10_UNLIKELY(status == Status::OutOfMemory || status == Status::Failed)) {
    raise(status, last_error());
  }
  return status;
}

inline void warn_of_history(bool is_wanted) {
  if (is_wanted) {
    TORCH_WARN_ONCE(
        "pinhold records no memory history for torch's snapshots: use pinhold.record_history() "
        "and pinhold.dump_snapshot()");
  }
}

// The host allocator's filters take a c10::Stream, and the device allocator's a handle.
template <typename Stream>
Filter wrap(std::function<bool(Stream)> filter) {
  using TorchFilter = decltype(filter);
  // Nothing else tells a graph's `begin` from any other. Its filter is a lambda of that class.
  const bool of_a_graph = std::strstr(filter.target_type().name(), "CUDAGraph") != nullptr;
  return {
      new TorchFilter(std::move(filter)),
      of_a_graph,
      // Earlier ones release a graph's pool once, however many conditional nodes it has.
      PINHOLD_TORCH >= 216,
      [](uintptr_t* handle, int* device) noexcept {
        return quietly([&] {
          const auto stream = current_stream();
          if (stream) {
            *handle = handle_of(*stream);
            *device = stream->device_index();
          }
          return stream.has_value();
        });
      },
      [](void* context) noexcept {
        return quietly([&] {
          const c10::Stream fallback(c10::Stream::DEFAULT, c10::Device(c10::kCUDA, 0));
          const c10::Stream stream = current_stream().value_or(fallback);
          const auto& accepts = *static_cast<TorchFilter*>(context);
          if constexpr (std::is_pointer_v<Stream>) {
            return accepts(reinterpret_cast<Stream>(handle_of(stream)));
          } else {
            return accepts(stream);
          }
        });
      },
      [](void* context) noexcept { delete static_cast<TorchFilter*>(context); },
  };
}

} // namespace pinhold
