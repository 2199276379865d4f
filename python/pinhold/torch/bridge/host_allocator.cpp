// Forwards torch's at::HostAllocator calls to the Rust core. It holds no policy.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>

#include "host_table.h"

namespace pinhold {
namespace {

// Above torch's own allocator, which has 0.
constexpr uint8_t kPriority = 1;

void add(at::Stat& sum, const Gauge& gauge) {
  sum.current += gauge.current;
  sum.peak += gauge.peak;
  sum.allocated += gauge.added;
  sum.freed += gauge.removed;
}

void add(at::DurationStat& sum, const Timing& timing) {
  sum.total += timing.total;
  sum.count += timing.count;
  sum.max = std::max(sum.max, timing.max);
  // 0 means that there was no call.
  sum.min = sum.min && timing.min ? std::min(sum.min, timing.min) : sum.min + timing.min;
}

// Tensors and graphs from before the install belong to the previous allocator, so it still hears
// of everything but new allocations.
class HostAllocator final : public at::HostAllocator {
 public:
  HostAllocator(const HostTable& table, at::HostAllocator* previous)
      : table_(table), previous_(previous) {}

  at::DataPtr allocate(size_t size) override {
    void *data = nullptr, *token = nullptr;
    if (size != 0) {
      check(table_.allocate(table_.host, size, &data, &token));
    }
    at::DataPtr block(data, token, table_.free, at::kCPU);
    // A captured kernel may read a block that was made in its capture, and never say so.
    if (C10_UNLIKELY(captures_.load(std::memory_order_relaxed) > 0) && data) {
      auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
      if (cuda->deviceCount() > 0) {
        record(data, cuda->getStream(cuda->getDevice()), Covers::Captured);
      }
    }
    return block;
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    // torch never destroys its own streams. Their ids are 0 or odd, and an external one's is its
    // handle.
    const bool lasting = stream.id() == 0 || (stream.id() & 1);
    const auto covers = lasting ? Covers::UntilFreeOnLastingStream : Covers::UntilFree;
    return record(address, stream, covers) ||
        (stream.device_type() == at::kCUDA && previous_->record_event(address, context, stream));
  }

  void empty_cache() override {
    check(table_.trim(table_.host));
    previous_->empty_cache();
  }

  at::HostStats get_stats() override {
    HostStats ours{};
    check(table_.stats(table_.host, &ours));
    at::HostStats stats = previous_->get_stats();
    add(stats.active_requests, ours.active_blocks);
    add(stats.active_bytes, ours.active_bytes);
    add(stats.allocations, ours.reserved_extents);
    add(stats.allocated_bytes, ours.reserved_bytes);
    add(stats.host_alloc_time, ours.pin_time);
    add(stats.host_free_time, ours.unpin_time);
    stats.num_host_alloc += ours.reserved_extents.added;
    stats.num_host_free += ours.reserved_extents.removed;
    return stats;
  }

  void reset_accumulated_stats() override {
    check(table_.reset_totals(table_.host));
    previous_->reset_accumulated_stats();
  }

  void reset_peak_stats() override {
    check(table_.reset_peaks(table_.host));
    previous_->reset_peak_stats();
  }

  // The filter is never called here, since it can outlive its graph. The driver knows as much.
  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> filter)
      override {
    previous_->begin_allocate_to_pool(pool, std::move(filter));
    ++captures_;
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    previous_->end_allocate_to_pool(pool);
    // A capture may have begun before the install.
    for (int open = captures_; open > 0 && !captures_.compare_exchange_weak(open, open - 1);) {
    }
  }

  void release_pool(c10::MempoolId_t pool) override {
    previous_->release_pool(pool);
  }

  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

 private:
  // A stream of the CPU stands for the simulated stream whose handle is its id.
  bool record(const void* address, c10::Stream stream, Covers covers) {
    const auto handle = stream.device_type() == at::kCPU
        ? static_cast<uintptr_t>(stream.id())
        : reinterpret_cast<uintptr_t>(stream.native_handle());
    const int device = stream.device_index();
    return check(table_.record(table_.host, address, handle, device, covers)) == Status::Ok;
  }

  Status check(Status status) const {
    if (C10_UNLIKELY(status == Status::OutOfMemory || status == Status::Failed)) {
      raise(status);
    }
    return status;
  }

  [[noreturn]] C10_NOINLINE void raise(Status status) const {
    TORCH_CHECK_WITH(OutOfMemoryError, status != Status::OutOfMemory, table_.last_error());
    TORCH_CHECK(false, table_.last_error());
  }

  const HostTable table_;
  at::HostAllocator* const previous_;
  // Captures that torch has begun and not ended. A failed one may never end, which costs only time.
  std::atomic<int> captures_{0};
};

} // namespace
} // namespace pinhold

// Returns null, or why torch was left as it was.
extern "C" __attribute__((visibility("default"))) const char* pinhold_install_host(
    const pinhold::HostTable* table) noexcept {
  if (table->version != pinhold::kTableVersion) {
    return "the bridge and the extension module are from different versions; reinstall pinhold";
  }
  at::HostAllocator* previous = at::getHostAllocator(at::kCUDA);
  if (previous == nullptr) {
    return "this torch has no pinned allocator for CUDA; install a CUDA build of torch";
  }
  // Never deleted: tensors are freed until the process ends.
  auto* allocator = new pinhold::HostAllocator(*table, previous);
  at::setHostAllocator(at::kCUDA, allocator, pinhold::kPriority);
  if (at::getHostAllocator(at::kCUDA) != allocator) {
    return "another library has replaced torch's pinned allocator at a higher priority";
  }
  return nullptr;
}
