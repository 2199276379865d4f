// Listens to torch's device allocator as NCCL's process groups and libraries with caches do.

#include <c10/cuda/CUDACachingAllocator.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace caching = c10::cuda::CUDACachingAllocator;

EXPORT void track(void (*hear)(int action, size_t address, size_t size, void* stream, size_t pool)) {
  caching::attachAllocatorTraceTracker([=](const caching::TraceEntry& entry) {
    // torch's lock is recursive, so this is allowed.
    caching::getDeviceStats(entry.device_);
    hear(entry.action_, entry.addr_, entry.size_, entry.stream_, entry.mempool_.second);
  });
}

EXPORT void pickle_snapshot(std::string (*pickled)(), void (*take)(const char*, size_t)) {
  const std::string text = pickled();
  take(text.data(), text.size());
}

static c10::DataPtr cached;

EXPORT void cache(size_t size) {
  cached = caching::get()->allocate(size);
}

namespace c10 {
struct DropCached final : FreeMemoryCallback {
  bool Execute() override {
    return std::exchange(cached, DataPtr()).get() != nullptr;
  }
};
REGISTER_FREE_MEMORY_CALLBACK("drop_cached", DropCached)
} // namespace c10
