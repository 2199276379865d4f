// Calls torch's pinned allocator as torch's own operators do, even with no GPU.

#include <ATen/core/CachingHostAllocator.h>
#include <torch/csrc/api/include/torch/version.h>

#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

static at::HostAllocator& allocator() {
  return *at::getHostAllocator(at::kCUDA);
}

static std::string failure;

EXPORT const char* last_failure() {
  return failure.c_str();
}

static bool succeeds(auto call) {
  try {
    call();
    return true;
  } catch (const c10::OutOfMemoryError& error) {
    failure = std::string("OutOfMemoryError: ") + error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return false;
}

EXPORT at::DataPtr* allocate(size_t size) {
  at::DataPtr* block = nullptr;
  succeeds([&] { block = new at::DataPtr(allocator().allocate(size)); });
  return block;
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

#if TORCH_VERSION_MINOR >= 11
// Routes the requests that are made while `*accepting` is true.
EXPORT bool begin_pool(uint64_t first, uint64_t second, const bool* accepting) {
  return succeeds([&] {
    allocator().begin_allocate_to_pool({first, second}, [=](c10::Stream) { return *accepting; });
  });
}

EXPORT bool end_pool(uint64_t first, uint64_t second) {
  return succeeds([&] { allocator().end_allocate_to_pool({first, second}); });
}

EXPORT bool release_pool(uint64_t first, uint64_t second) {
  return succeeds([&] { allocator().release_pool({first, second}); });
}
#endif

// As another library might.
EXPORT void outrank_pinhold() {
  at::setHostAllocator(at::kCUDA, &allocator(), 9);
}
