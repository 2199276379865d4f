// The allocator's methods for sending tensors to other processes. Only the device bridge includes this.
#pragma once

#include <ATen/MapAllocator.h>

#include "device_legacy.h"
#include "device_reports.h"

namespace pinhold {
namespace {

// How many counters torch has in each file of them.
constexpr uint64_t kRefCounters = 10000;

// Changes one of the counters by which torch keeps a sent tensor's block. False if its file is gone,
// or there is no descriptor to open it with.
bool change_ref_counter(const char* file, uint64_t index, int64_t added, int64_t most) noexcept {
  return index < kRefCounters && quietly([&] {
    const int flags = at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE;
    const c10::DataPtr all = at::RefcountedMapAllocator::makeDataPtr(
        file, flags, sizeof(int64_t) * kRefCounters, nullptr);
    const std::atomic_ref counter(static_cast<int64_t*>(all.get())[index]);
    for (int64_t seen = counter; !counter.compare_exchange_weak(seen, std::min(seen + added, most));) {
    }
  });
}

struct ReceivedBlock {
  ReceivedBlock(const Message& message, uint32_t device) {
    check(table.open_block(&message, device, &block, &address));
  }

  ReceivedBlock(const ReceivedBlock&) = delete;

  ~ReceivedBlock() {
    table.close_block(block);
  }

  OpenBlock* block = nullptr;
  void* address = nullptr;
};

// torch's allocator is given only a message's handle. So its block is opened just before, with the rest.
thread_local std::shared_ptr<ReceivedBlock> opened_ahead;

class SendingAllocator : public ReportingAllocator {
 public:
  explicit SendingAllocator(CUDAAllocator* previous) : previous_(previous) {}

  caching::ShareableHandle shareIpcHandle(void* address) override {
    caching::ShareableHandle shared{};
    auto take = [&](const TorchBytes& handle) { shared.handle.assign(handle.data, handle.len); };
    void* segment = nullptr;
    const Status status = check(table.export_block(table.all, address, sink<TorchBytes>(take), &segment));
    TORCH_CHECK(status == Status::Ok, "invalid device pointer: ", address);
    if (segment != nullptr) {
      shared = {static_cast<char*>(address) - static_cast<char*>(segment), legacy_handle(segment)};
    }
    return shared;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    const TorchBytes bytes{handle.data(), handle.size()};
    if (table.is_own_handle(bytes) == Status::Ok) {
      const auto opened = opened_ahead
          ? std::move(opened_ahead)
          : std::make_shared<ReceivedBlock>(Message{bytes, 0, nullptr, 0}, c10::cuda::current_device());
      return {opened, opened->address};
    }
    std::call_once(previous_started_, [&] { previous_->init(device_count_); });
    return previous_->getIpcDevPtr(std::move(handle));
  }

 protected:
  CUDAAllocator* const previous_;

 private:
  std::once_flag previous_started_;
};

} // namespace
} // namespace pinhold

// These serve `_receiving.py`. The first two return null, or why they have failed.

PINHOLD_EXPORT const char* pinhold_choose_device(const char* handle, size_t len, int64_t* device) noexcept {
  using namespace pinhold;
  return failure_of([&] { *device = ask<uint32_t>(table.device_for, TorchBytes{handle, len}, *device); });
}

// Opens the block for this thread's next `getIpcDevPtr`.
PINHOLD_EXPORT const char* pinhold_open_ahead(
    const char* handle, size_t len, int64_t device, size_t end, const char* file, uint64_t index) noexcept {
  using namespace pinhold;
  const Message message{{handle, len}, end, file, index};
  return failure_of([&] { opened_ahead = std::make_shared<ReceivedBlock>(message, device); });
}

PINHOLD_EXPORT bool pinhold_has_lost_sender() noexcept {
  using namespace pinhold;
  return opened_ahead && table.has_lost_sender(opened_ahead->block) == Status::Ok;
}

PINHOLD_EXPORT void pinhold_close_ahead() noexcept {
  pinhold::opened_ahead = nullptr;
}

// False if it should be tried again.
PINHOLD_EXPORT bool pinhold_release_counter(const char* file, uint64_t index) noexcept {
  errno = 0;
  return pinhold::change_ref_counter(file, index, -1, INT64_MAX) || errno != EMFILE;
}
