// Takes a MemPool's segments from its allocator, and tells torch's trackers of them. NCCL's tracker
// is what registers the later segments of a registered pool.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>
#include <string>
#include <vector>

#include "device_table.h"

namespace pinhold {

namespace caching = c10::cuda::CUDACachingAllocator;

// Functions that are added on any thread, and called with no lock held.
template <typename Function>
class Listeners {
 public:
  void add(Function function) {
    const std::lock_guard lock(mutex_);
    functions_.push_back(std::move(function));
  }

  void call(const auto&... arguments) {
    std::unique_lock lock(mutex_);
    const auto functions = functions_;
    lock.unlock();
    for (const auto& function : functions) {
      function(arguments...);
    }
  }

 private:
  std::mutex mutex_;
  std::vector<Function> functions_;
};

struct PoolHooks {
  c10::DeviceIndex device;
  c10::MempoolId_t pool;
  std::shared_ptr<caching::CUDAAllocator> supplier;
  Listeners<caching::AllocatorTraceTracker>& trackers;

  void track(caching::TraceEntry::Action action, void* address, size_t len) const {
    const auto start = reinterpret_cast<size_t>(address);
    trackers.call(
        caching::TraceEntry(action, device, start, len, nullptr, pool, c10::getApproximateTime()));
  }

  // Returns null, or the text of what `call` threw.
  static const char* attempt(void* context, auto call) noexcept {
    thread_local std::string failure;
    try {
      call(*static_cast<const PoolHooks*>(context));
      return nullptr;
    } catch (const c10::Error& error) {
      failure = error.what_without_backtrace();
    } catch (const std::exception& error) {
      failure = error.what();
    } catch (...) {
      failure = "a pool's allocator or tracker threw";
    }
    return failure.c_str();
  }

  Hooks for_core() const {
    return {
        new PoolHooks(*this),
        supplier != nullptr,
        [](void* context, size_t len, void** address) noexcept {
          return attempt(context, [&](const PoolHooks& hooks) {
            try {
              *address = hooks.supplier->raw_alloc(len);
            } catch (const c10::OutOfMemoryError&) {
              *address = nullptr;
            }
          });
        },
        [](void* context, void* address, size_t len) noexcept {
          return attempt(context, [&](const PoolHooks& hooks) {
            hooks.track(caching::TraceEntry::SEGMENT_ALLOC, address, len);
          });
        },
        [](void* context, void* address, size_t len) noexcept {
          attempt(context, [&](const PoolHooks& hooks) {
            hooks.track(caching::TraceEntry::SEGMENT_FREE, address, len);
          });
          return attempt(context, [&](const PoolHooks& hooks) {
            if (hooks.supplier) {
              hooks.supplier->raw_delete(address);
            }
          });
        },
        [](void* context) noexcept { delete static_cast<PoolHooks*>(context); },
    };
  }
};

} // namespace pinhold
