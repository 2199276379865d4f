// The allocator's methods for sending tensors to other processes. Only the device bridge includes this.
#pragma once

#include "device_legacy.h"
#include "device_reports.h"
#include "ref_counters.h"

namespace pinhold {
namespace {

struct ReceivedBlock {
  ReceivedBlock(const Message& message, uint32_t device)
      : counter_file(message.counter_file ? message.counter_file : ""), counter_index(message.counter_index) {
    check(table.open_block(&message, device, &block, &address));
  }

  ReceivedBlock(const ReceivedBlock&) = delete;

  // torch subtracts from the counter next. That may be 0 already, if the message has been opened twice here
  // or has failed to open.
  ~ReceivedBlock() {
    table.close_block(block);
    change_ref_counter(counter_file.c_str(), counter_index, 0, 1, INT64_MAX);
  }

  const std::string counter_file;
  const uint64_t counter_index;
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

// These serve `_receiving.py`.

// Corrects `device`, and opens the block for this thread's next `getIpcDevPtr`. Returns null, or why not.
PINHOLD_EXPORT const char* pinhold_open_ahead(
    const char* handle, size_t len, int64_t* device, size_t end, const char* file, uint64_t index) noexcept {
  using namespace pinhold;
  const Message message{{handle, len}, end, file, index};
  return failure_of([&] {
    *device = ask<uint32_t>(table.device_for, message.handle, *device);
    opened_ahead = std::make_shared<ReceivedBlock>(message, *device);
  });
}

PINHOLD_EXPORT cudaStreamCaptureMode pinhold_exchange_capture_mode(cudaStreamCaptureMode mode) noexcept {
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  return mode;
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
  return pinhold::change_ref_counter(file, index, -1, 0, INT64_MAX);
}
