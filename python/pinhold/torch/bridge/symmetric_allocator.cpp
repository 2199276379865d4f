// pinhold as the backend of torch.distributed._symmetric_memory.
//
// The mutex is never held during a wait for another rank, which may take the GIL.

#include <map>

#include "symmetric_memory.h"

namespace pinhold {
namespace {

constexpr const char* kName = "PINHOLD";
constexpr int kPriorities = 4;
constexpr int kStreamsInAPool = 32;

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
    check(table.allocate(endpoint_on(device), size, &made));
    Block block{Memory::own(made), size, device, group.value_or(""), {}};
    std::lock_guard lock(mutex_);
    blocks_.emplace(static_cast<char*>(made.address), std::move(block));
    return made.address;
  }

  void free(void* address) override {
    std::unique_lock lock(mutex_);
    const auto entry = blocks_.extract(static_cast<char*>(address));
    lock.unlock();
    if (entry) {
      for (const auto& [_, handle] : entry.mapped().handles) {
        handle->retire();
      }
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
    if (const auto found = block->handles.find(key); found != block->handles.end()) {
      return found->second;
    }
    // The caller's tensor keeps the block.
    lock.unlock();
    const auto group = group_named(key.first, block->device);
    uint64_t handle = 0;
    const size_t pad = symm::get_signal_pad_size();
    check(table.rendezvous(group->team, address, pad, table.timeout_ms, &handle));
    const auto memory = c10::make_intrusive<Memory>(group, handle, offset, block->size - offset);
    lock.lock();
    return block->handles.emplace(key, memory).first->second;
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

  // torch tells this allocator of no stream, so frees wait for all that it has. It hands out those
  // of each priority in a cycle, which a whole round leaves where it was.
  const Endpoint* endpoint_on(int device) {
    if (std::lock_guard lock(mutex_); endpoints_.contains(device)) {
      return endpoints_[device];
    }
    const Endpoint* endpoint = nullptr;
    check(table.open(device, &endpoint));
    const auto* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
    const c10::Device where(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
    for (int i = 0; i < kPriorities * kStreamsInAPool; ++i) {
      const auto stream = cuda->getNewStream(where, -(i / kStreamsInAPool));
      check(table.include_stream(endpoint, handle_of(stream), device));
    }
    std::lock_guard lock(mutex_);
    return endpoints_[device] = endpoint;
  }

  std::shared_ptr<Group> group_named(const std::string& name, int device) {
    const auto source = c10d::resolve_process_group(name);
    std::unique_lock lock(mutex_);
    auto group = groups_[{name, device}];
    lock.unlock();
    if (!group || group->source._unsafe_get_target() != source.get()) {
      const auto replaced = group;
      group = std::make_shared<Group>(source, endpoint_on(device), device);
      std::lock_guard writing(mutex_);
      groups_[{name, device}] = group;
    }
    return group;
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<int, const Endpoint*> endpoints_;
  std::map<std::pair<std::string, int>, std::shared_ptr<Group>> groups_;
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
