// torch's handle of one rendezvous. Like pinhold's own, it goes stale with its tensor.
#pragma once

#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>

#include <mutex>
#include <vector>

#include "symmetric_group.h"

namespace pinhold {

namespace symm = c10d::symmetric_memory;

class Memory final : public symm::SymmetricMemory {
 public:
  Memory(std::shared_ptr<Group> group, uint64_t handle, size_t offset, size_t size)
      : group_(std::move(group)), handle_(handle), offset_(offset), size_(size) {}

  std::vector<void*> get_buffer_ptrs() override {
    auto both = pointers();
    both.resize(group_->size);
    return both;
  }

  std::vector<void*> get_signal_pad_ptrs() override {
    const auto both = pointers();
    return {both.begin() + group_->size, both.end()};
  }

  // Written on first use, because that waits for the GPU and most handles never need it.
  void** get_buffer_ptrs_dev() override {
    const auto both = pointers();
    if (std::lock_guard lock(mutex_); on_device_) {
      return static_cast<void**>(on_device_.get());
    }
    Owned made{};
    check(table.constant(group_->endpoint, both.data(), both.size(), table.timeout_ms, &made));
    const auto owned = own(made);
    std::lock_guard lock(mutex_);
    on_device_ = on_device_ ? on_device_ : owned;
    return static_cast<void**>(on_device_.get());
  }

  void** get_signal_pad_ptrs_dev() override {
    return get_buffer_ptrs_dev() + group_->size;
  }

  size_t get_buffer_size() override {
    return size_;
  }

  // torch's collectives ignore the offset, so the pointers include it.
  size_t get_offset() override {
    return 0;
  }

  bool has_multicast_support() override {
    return false;
  }

  void* get_multicast_ptr() override {
    return nullptr;
  }

  void barrier(int channel, size_t timeout_ms) override {
    enqueue(SignalKind::Barrier, 0, channel, timeout_ms);
  }

  void put_signal(int rank, int channel, size_t timeout_ms) override {
    enqueue(SignalKind::Put, rank, channel, timeout_ms);
  }

  void wait_signal(int rank, int channel, size_t timeout_ms) override {
    enqueue(SignalKind::Wait, rank, channel, timeout_ms);
  }

  int get_rank() override {
    return group_->rank;
  }

  int get_world_size() override {
    return group_->size;
  }

  c10::Device get_device() override {
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(group_->device)};
  }

  // Virtual only in newer versions of torch.
  std::string get_group_name() {
    return group_->name;
  }

  bool world_within_direct_access() override {
    return true;
  }

  const Group& group() const {
    return *group_;
  }

  uint64_t handle() const {
    return handle_;
  }

  // Makes it stale, though its block lives on.
  void unpair() {
    table.unpair(group_->team, handle_);
    free_device_pointers();
  }

  // Its tensor is gone.
  void free_device_pointers() {
    std::shared_ptr<void> dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(on_device_);
  }

  static std::shared_ptr<void> own(Owned owned) {
    return {owned.address, [owner = owned.owner](void*) { table.free(owner); }};
  }

 private:
  // Each member's buffer, and then each one's signal pad. Throws if they are not valid.
  std::vector<void*> pointers() const {
    const size_t size = group_->size;
    std::vector<void*> both(2 * size);
    check(table.addresses(group_->team, handle_, both.data(), both.data() + size));
    for (size_t member = 0; member < size; ++member) {
      both[member] = static_cast<char*>(both[member]) + offset_;
    }
    return both;
  }

  void enqueue(SignalKind kind, int rank, int channel, size_t timeout_ms) {
    TORCH_CHECK_VALUE(rank >= 0, "the rank is ", rank, ", but cannot be negative");
    const bool fits = channel >= 0 && channel <= UINT16_MAX;
    TORCH_CHECK_VALUE(fits, "channel is ", channel, ", but must be from 0 to 65535");
    const auto stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(get_device());
    const Signal signal{handle_, kind, size_t(rank), uint16_t(channel), core_stream(stream)};
    check(table.enqueue(group_->team, &signal, timeout_ms ? timeout_ms : table.timeout_ms));
  }

  const std::shared_ptr<Group> group_;
  const uint64_t handle_;
  const size_t offset_, size_;
  std::mutex mutex_;
  std::shared_ptr<void> on_device_;
};

} // namespace pinhold
