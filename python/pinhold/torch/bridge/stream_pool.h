// Every stream that torch can hand out, whoever asks for it.
#pragma once

#include <atomic>
#include <vector>

#include "common.h"

namespace pinhold {

constexpr int kPriorities = 4;
constexpr int kStreamsInAPool = 32;

// The handles of a device's side streams, or none if torch has yet to make them. It makes them
// together on first need, for about 70 MiB, and hands none out before the last exists.
//
// They are named by id, as c10/cuda/CUDAStream.cpp assigns them. Asking for each in turn would make
// them, and would skip those that another thread asks for meanwhile.
inline std::vector<uintptr_t> pooled_streams(int device) {
  std::vector<uintptr_t> handles;
  const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
  // This sets up torch's table of streams.
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(gpu);
  // torch refuses the id of a priority that the GPU lacks, and an exception is slow.
  static std::atomic<int> priorities = kPriorities;
  for (int priority = 0; priority < priorities; ++priority) {
    for (int index = 0; index < kStreamsInAPool; ++index) {
      const c10::StreamId id = index << 5 | (priority + 1) << 1 | 1;
      try {
        handles.push_back(handle_of(c10::Stream(c10::Stream::UNSAFE, gpu, id)));
      } catch (const c10::Error&) {
        if (priority == 0 || index > 0) {
          throw;
        }
        priorities = priority;
        return handles;
      }
      if (handles.back() == 0) {
        return {};
      }
    }
  }
  return handles;
}

} // namespace pinhold
