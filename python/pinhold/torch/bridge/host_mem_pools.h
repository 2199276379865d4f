// torch's HostMemPools, which stay with its own allocator. Their blocks must be apart from all
// others, as for a NUMA node, and each of the core's pools takes from the default one.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <atomic>
#include <map>
#include <mutex>

#include "common.h"

namespace pinhold {

// That allocator must know of the captures that such a pool is used in. It refuses some that the
// core accepts, so it hears of none until a pool is first used.
class MemPoolRoutes {
 public:
  using StreamFilter = std::function<bool(c10::Stream)>;

  explicit MemPoolRoutes(at::HostAllocator& torchs) : torchs_(torchs) {}

  // The flag spares all other programs the search for a library's thread-local storage.
  bool is_routed() const {
    return is_in_use_.load(std::memory_order_relaxed) && routes_ > 0;
  }

  void begin_route(c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    is_in_use_ = true;
    for (auto& [id, filter] : std::exchange(untold_captures_, {})) {
      torchs_.begin_allocate_to_pool(id, std::move(filter));
      end_untold_use(id);
    }
    torchs_.begin_allocate_current_thread_to_pool(pool);
    ++routes_;
  }

  // The route may be from before the install.
  void end_route(c10::MempoolId_t pool) {
    torchs_.end_allocate_current_thread_to_pool(pool);
    routes_ -= routes_ > 0;
  }

  void begin_capture(c10::MempoolId_t pool, StreamFilter filter) {
    const std::lock_guard lock(mutex_);
    // It refuses a HostMemPool as a graph's pool.
    if (is_in_use_ || torchs_.is_host_mem_pool(pool)) {
      return torchs_.begin_allocate_to_pool(pool, std::move(filter));
    }
    untold_captures_[pool] = std::move(filter);
    ++untold_uses_[pool];
  }

  // These two return false for what torch's allocator knows of, and so must be told.
  bool end_untold_capture(c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    return untold_captures_.erase(pool) > 0;
  }

  bool release_untold_use(c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    return end_untold_use(pool);
  }

 private:
  // These end first, so that a shared pool lasts in torch's allocator until its last graph goes.
  bool end_untold_use(c10::MempoolId_t pool) {
    const auto uses = untold_uses_.find(pool);
    if (uses == untold_uses_.end()) {
      return false;
    }
    if (--uses->second == 0) {
      untold_uses_.erase(uses);
      untold_captures_.erase(pool);
    }
    return true;
  }

  static inline thread_local int routes_ = 0;

  at::HostAllocator& torchs_;
  std::atomic<bool> is_in_use_ = false;
  std::mutex mutex_;
  std::map<c10::MempoolId_t, StreamFilter> untold_captures_;
  std::map<c10::MempoolId_t, int> untold_uses_;
};

} // namespace pinhold
