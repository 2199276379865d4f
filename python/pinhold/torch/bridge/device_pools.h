// The allocator's methods for graphs' pools and MemPools. Only the device bridge includes this.
#pragma once

#include "device_blocks.h"
#include "device_hooks.h"

namespace pinhold {
namespace {

using c10::MempoolId_t;

struct PoolCheckpoint final : caching::AllocatorState {
  ~PoolCheckpoint() override {
    table.drop_checkpoint(checkpoint);
  }

  Checkpoint* checkpoint = nullptr;
  DeviceIndex device = 0;
};

class PoolingAllocator : public caching::CUDAAllocator {
 public:
  void beginAllocateToPool(
      DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
    check(table.begin_pool(on(device), id_of(pool), wrap(std::move(filter))));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    TORCH_CHECK(
        check(table.end_pool(on(device), id_of(pool))) == Status::Ok,
        "pinhold: pool (", pool.first, ", ", pool.second, ") is not recording");
  }

  // Destructors call this and `setUseOnOOM`.
  void releasePool(DeviceIndex device, MempoolId_t pool) noexcept override {
    table.release_pool(on(device), id_of(pool));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) noexcept override {
    table.set_use_on_oom(on(device), id_of(pool), use);
  }

  void createOrIncrefPool(
      DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> allocator) override {
    const PoolHooks hooks{device, pool, std::move(allocator), trackers};
    check(table.open_pool(on(device), id_of(pool), hooks.for_core()));
    if (keeps_all_segments_) {
      keep_segments(pool);
    }
  }

  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    check(table.set_no_split(on(device), id_of(pool)));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return static_cast<int>(ask<size_t>(table.use_count, on(device), id_of(pool)));
  }

  bool checkPoolLiveAllocations(
      DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& expected) override {
    std::unordered_set<void*> live;
    auto take = [&](void* address) { live.insert(address); };
    check(table.owned_blocks(on(device), id_of(pool), sink<void*>(take)));
    return live == expected;
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool)
      override {
    auto state = std::make_shared<PoolCheckpoint>();
    state->device = device;
    check(table.checkpoint(on(device), id_of(pool), &state->checkpoint));
    return state;
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* ours = dynamic_cast<const PoolCheckpoint*>(state.get());
    TORCH_CHECK(ours && ours->device == device, "pinhold: the checkpoint is not of this device");
    caching::CheckpointDelta delta;
    auto freed = [&](void* address) { delta.ptrs_freed.push_back(address); };
    auto owned = [&](void* address) { delta.dataptrs_allocd.push_back(owner_of(address, device)); };
    check(table.restore(on(device), ours->checkpoint, sink<void*>(freed), sink<void*>(owned)));
    return delta;
  }

#if PINHOLD_HAS_CAPTURE_MARKS
  void markCaptureBegin(DeviceIndex) override {
    ++captures_;
  }

  void markCaptureEnd(DeviceIndex) override {
    --captures_;
  }
#endif

#if PINHOLD_HAS_CAPTURE_CONTEXT
  // As torch's own allocator does, this spares eager callers a call of the driver.
  bool isCaptureContext(DeviceIndex device) override {
    return captures_ > 0 && CUDAAllocator::isCaptureContext(device);
  }
#endif

 protected:
  // For a pool that NCCL registers. The default pool's id stands for all, later ones too.
  void keep_segments(MempoolId_t pool) {
    if (pool == MempoolId_t{0, 0}) {
      keeps_all_segments_ = true;
    }
    if (check(table.keep_segments(table.all, id_of(pool))) != Status::Ok) {
      TORCH_WARN(
          "pinhold: NCCL cannot register the MemPool (", pool.first, ", ", pool.second,
          "), which has grown since tensors were freed in it. If other ranks did register theirs, "
          "a collective on it may hang. Register the pool before using it, or make it with "
          "pinhold.torch.mem_pool or the backend's mem_allocator.");
    }
  }

 private:
  std::atomic<bool> keeps_all_segments_ = false;
  // On all devices.
  std::atomic<int> captures_ = 0;
};

} // namespace
} // namespace pinhold
