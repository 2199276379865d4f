// pinhold as the backend of torch.distributed._symmetric_memory.
//
// The mutex is never held during a wait for another rank, which may take the GIL.

#include <atomic>
#include <map>

#include "symmetric_memory.h"

namespace pinhold {
namespace {

constexpr const char* kName = "PINHOLD";
constexpr int kPriorities = 4;
constexpr int kStreamsInAPool = 32;
constexpr c10::StreamId kFirstPooledStream = 3;

class Gpu {
 public:
  Gpu(const Endpoint* endpoint, int device) : endpoint(endpoint), device_(c10::kCUDA, device) {}

  // Does for torch's tensors what _stream_pool.py does for pinhold's, which has the reasons.
  bool include_streams() {
    const auto* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
    const auto has_none = [&] {
      cuda->getStream(device_);
      return handle_of(c10::Stream(c10::Stream::UNSAFE, device_, kFirstPooledStream)) == 0;
    };
    if (has_streams_ || quietly(has_none)) {
      return true;
    }
    std::vector<uintptr_t> streams;
    for (int i = 0; i < kPriorities * kStreamsInAPool; ++i) {
      streams.push_back(handle_of(cuda->getNewStream(device_, -(i / kStreamsInAPool))));
    }
    check(table.include_streams(endpoint, streams.data(), streams.size()));
    return has_streams_ = true;
  }

  const Endpoint* const endpoint;

 private:
  const c10::Device device_;
  std::atomic<bool> has_streams_ = false;
};

// By name and device.
using Groups = std::map<std::pair<std::string, int>, std::shared_ptr<Group>>;

struct Block {
  std::shared_ptr<void> memory;
  size_t size;
  int device;
  std::string default_group;
  // By the group's name, and the offset.
  std::map<std::pair<std::string, size_t>, c10::intrusive_ptr<Memory>> handles;
};

class SymmetricAllocator final : public symm::SymmetricMemoryAllocator {
 public:
  void* alloc(size_t size, int device, const std::optional<std::string>& group) override {
    if (device < 0) {
      device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
    }
    Owned made{};
    check(table.allocate(gpu(device).endpoint, size, &made));
    Block block{Memory::own(made), size, device, group.value_or(""), {}};
    std::lock_guard lock(mutex_);
    blocks_.emplace(static_cast<char*>(made.address), std::move(block));
    return made.address;
  }

  void free(void* address) override {
    std::unique_lock lock(mutex_);
    auto entry = blocks_.extract(static_cast<char*>(address));
    lock.unlock();
    if (!entry) {
      return;
    }
    if (!quietly([&] { return gpu(entry.mapped().device).include_streams(); })) {
      // Unknown streams may be using it.
      lock.lock();
      blocks_.insert(std::move(entry));
      return;
    }
    for (const auto& [_, handle] : entry.mapped().handles) {
      handle->retire();
    }
  }

  size_t get_alloc_size(void* address) override {
    std::lock_guard lock(mutex_);
    const Block* block = block_at(address).first;
    TORCH_CHECK(block, "the memory at ", address, " is not from pinhold's symmetric allocator");
    return block->size;
  }

  // torch's collectives call this every time, so a repeat is only a lookup.
  c10::intrusive_ptr<symm::SymmetricMemory> rendezvous(
      void* address, const std::optional<std::string>& group_name) override {
    std::unique_lock lock(mutex_);
    const auto [block, offset] = block_at(address);
    if (block == nullptr) {
      return {};
    }
    const bool is_named = group_name && !group_name->empty();
    const std::pair key(is_named ? *group_name : block->default_group, offset);
    TORCH_CHECK(!key.first.empty(), "rendezvous needs a group, and none was given");
    const auto source = c10d::resolve_process_group(key.first);
    const auto found = block->handles.find(key);
    if (found != block->handles.end() && found->second->group().is(source)) {
      return found->second;
    }
    // The caller's tensor keeps the block.
    lock.unlock();
    const auto group = group_of(source, key.first, block->device);
    uint64_t handle = 0;
    const size_t pad = symm::get_signal_pad_size();
    check(table.rendezvous(group->team, address, pad, table.timeout_ms, &handle));
    const auto memory = c10::make_intrusive<Memory>(group, handle, offset, block->size - offset);
    lock.lock();
    const auto replaced = std::exchange(block->handles[key], memory);
    lock.unlock();
    return memory;
  }

  // Virtual only in newer versions of torch.
  bool has_allocation(void* address) {
    std::lock_guard lock(mutex_);
    return block_at(address).first != nullptr;
  }

  bool has_multicast_support(int) override {
    return false;
  }

  c10::DeviceType supported_device_type() override {
    return c10::kCUDA;
  }

  std::string name() override {
    return kName;
  }

 private:
  std::pair<Block*, size_t> block_at(void* address) {
    auto entry = blocks_.upper_bound(static_cast<char*>(address));
    if (entry == blocks_.begin()) {
      return {};
    }
    auto& [start, block] = *--entry;
    const size_t offset = static_cast<char*>(address) - start;
    return {offset == 0 || offset < block.size ? &block : nullptr, offset};
  }

  Gpu& gpu(int device) {
    if (std::lock_guard lock(mutex_); gpus_.contains(device)) {
      return gpus_.at(device);
    }
    const Endpoint* endpoint = nullptr;
    check(table.open(device, &endpoint));
    std::lock_guard lock(mutex_);
    return gpus_.try_emplace(device, endpoint, device).first->second;
  }

  std::shared_ptr<Group> group_of(const Source& source, const std::string& name, int device) {
    // Declared first, so that those of destroyed groups are dropped with the mutex let go.
    Groups before;
    std::unique_lock lock(mutex_);
    if (const auto found = groups_.find({name, device});
        found != groups_.end() && found->second->is(source)) {
      return found->second;
    }
    lock.unlock();
    const auto group = std::make_shared<Group>(source, gpu(device).endpoint, device);
    lock.lock();
    before = groups_;
    std::erase_if(groups_, [](const auto& entry) { return entry.second->source.expired(); });
    return groups_[{name, device}] = group;
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<int, Gpu> gpus_;
  Groups groups_;
};

} // namespace
} // namespace pinhold

// Returns null, or why torch was left as it was.
extern "C" __attribute__((visibility("default"))) const char* pinhold_install_symmetric(
    const pinhold::SymmetricTable* table) noexcept {
  using namespace pinhold;
  if (table->version != kTableVersion) {
    return kOtherVersion;
  }
  pinhold::table = *table;
  // Never deleted: tensors are freed until the process ends.
  const auto* allocator = new auto(c10::make_intrusive<SymmetricAllocator>());
  const bool is_set = quietly([&] {
    symm::register_availability(kName, *allocator);
    symm::set_backend(kName);
    return true;
  });
  return is_set ? nullptr
                : "torch's symmetric memory has already been used, and its backend cannot change "
                  "after that. Call install(symmetric=True) first";
}
