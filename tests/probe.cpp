// Calls torch's pinned allocator as torch's own operators do, on a machine with no GPU.

#include <ATen/core/CachingHostAllocator.h>

#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

static at::HostAllocator& allocator() {
  return *at::getHostAllocator(at::kCUDA);
}

static std::string failure;

EXPORT const char* last_failure() {
  return failure.c_str();
}

EXPORT at::DataPtr* allocate(size_t size) {
  try {
    return new at::DataPtr(allocator().allocate(size));
  } catch (const c10::OutOfMemoryError& error) {
    failure = std::string("OutOfMemoryError: ") + error.what_without_backtrace();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  }
  return nullptr;
}

EXPORT void* address(at::DataPtr* block) {
  return block->get();
}

EXPORT void release(at::DataPtr* block) {
  delete block;
}

// Passes no context, as for a tensor made by from_numpy.
EXPORT bool record_event(void* address, int64_t stream) {
  return allocator().record_event(address, nullptr, c10::Stream(c10::Stream::UNSAFE, at::kCPU, stream));
}

EXPORT void begin_pool(uint64_t id) {
  allocator().begin_allocate_to_pool({id, 0}, [](c10::Stream) { return true; });
}

EXPORT void end_and_release_pool(uint64_t id) {
  allocator().end_allocate_to_pool({id, 0});
  allocator().release_pool({id, 0});
}
