// pinhold as the backend of torch.distributed._symmetric_memory.
//
// The mutex is never held during a wait for another rank, which may take the GIL.

#include <c10/util/Registry.h>

#include <atomic>
#include <map>
#include <set>

#include "stream_pool.h"
#include "symmetric_memory.h"

// As in c10/cuda/CUDACachingAllocator.h, which needs CUDA's headers.
namespace c10 {
class C10_API FreeMemoryCallback {
 public:
  virtual ~FreeMemoryCallback() = default;
  virtual bool Execute() = 0;
};
C10_DECLARE_REGISTRY(FreeCudaMemoryCallbacksRegistry, FreeMemoryCallback);
} // namespace c10

namespace pinhold {
namespace {

constexpr const char* kName = "PINHOLD";

class Gpu {
 public:
  Gpu(EndpointRef endpoint, int device) : endpoint(endpoint), device_(device) {}

  // Does for torch's tensors what _torch_use.py does for pinhold's, which has the reasons.
  void include_streams() {
    if (!has_streams_) {
      const auto streams = pooled_streams(device_);
      check(table.include_streams(endpoint, streams.data(), streams.size()));
      if (!streams.empty()) {
        has_streams_ = true;
      }
    }
  }

  const EndpointRef endpoint;

 private:
  const int device_;
  std::atomic<bool> has_streams_ = false;
};

// By name and device.
using Groups = std::map<std::pair<std::string, int>, std::shared_ptr<Group>>;

// A tensor that a MemPool has put in a block. The pool caches the block, so the next tensor at that
// address may be one that another rank has somewhere else.
struct Pooled {
  size_t size;
  // The groups in which this tensor has had its rendezvous.
  std::set<std::string> paired_in;
};

// By the group's name, and the offset.
using Handles = std::map<std::pair<std::string, size_t>, c10::intrusive_ptr<Memory>>;

struct Block {
  std::shared_ptr<void> memory;
  size_t size;
  int device;
  std::string default_group;
  Handles handles;
  // By the offset.
  std::map<size_t, Pooled> pooled;
};

class SymmetricAllocator final : public symm::SymmetricMemoryAllocator {
 public:
  void* alloc(size_t size, int device, const std::optional<std::string>& group) override {
    if (device < 0) {
      device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
    }
    Owned made{};
    check(table.allocate(gpu(device).endpoint, size, &made));
    Block block{Memory::own(made), size, device, group.value_or(""), {}, {}};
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
    if (!quietly([&] { gpu(entry.mapped().device).include_streams(); })) {
      // Unknown streams may be using it.
      lock.lock();
      blocks_.insert(std::move(entry));
      return;
    }
    for (const auto& [_, handle] : entry.mapped().handles) {
      handle->free_device_pointers();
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
    const bool has_one = found != block->handles.end() && found->second->group().is(source);
    const auto previous = has_one ? found->second : nullptr;
    const auto pooled = block->pooled.find(offset);
    const bool is_pooled = pooled != block->pooled.end();
    if (previous && (!is_pooled || pooled->second.paired_in.contains(key.first))) {
      return previous;
    }
    Part part{address, is_pooled ? pooled->second.size : 0, previous ? previous->handle() : 0};
    // The caller's tensor keeps the block.
    lock.unlock();
    const auto group = group_of(source, key.first, block->device);
    const size_t pad = symm::get_signal_pad_size();
    if (is_pooled) {
      // Earlier rendezvous may end here, and their fence must cover every stream.
      gpu(block->device).include_streams();
      check(table.rendezvous_part(group->team, &part, pad, table.timeout_ms));
    } else {
      check(table.rendezvous(group->team, address, pad, table.timeout_ms, &part.handle));
      part.size = block->size - offset;
    }
    const auto memory = previous && previous->handle() == part.handle
        ? previous
        : c10::make_intrusive<Memory>(group, part.handle, is_pooled ? 0 : offset, part.size);
    lock.lock();
    const auto replaced = std::exchange(block->handles[key], memory);
    const auto covered = is_pooled ? note_paired(*block, key) : Handles{};
    lock.unlock();
    if (replaced && replaced != memory) {
      replaced->free_device_pointers();
    }
    for (const auto& [_, old] : covered) {
      old->unpair();
    }
    return memory;
  }

  // A MemPool has given out some memory, which may be a block's.
  void note_pooled(void* address, size_t size) {
    std::lock_guard lock(mutex_);
    if (const auto [block, offset] = block_at(address); block != nullptr) {
      auto& pooled = block->pooled;
      pooled.erase(pooled.lower_bound(offset), pooled.lower_bound(offset + size));
      pooled[offset].size = size;
    }
  }

  // torch's own allocator has missed, and is about to ask the driver.
  void release_for_other_allocator() {
    const int device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
    std::unique_lock lock(mutex_);
    if (const auto found = gpus_.find(device); found != gpus_.end()) {
      lock.unlock();
      table.release_for_other_allocator(found->second.endpoint);
    }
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
  // Takes away the handles of earlier tensors that started inside this one, lest they pile up.
  static Handles note_paired(Block& block, const Handles::key_type& key) {
    const auto& [group, offset] = key;
    Pooled& tensor = block.pooled[offset];
    tensor.paired_in.insert(group);
    Handles covered;
    auto& all = block.handles;
    for (auto next = all.upper_bound(key);
         next != all.end() && next->first < std::pair(group, offset + tensor.size);) {
      covered.insert(all.extract(next++));
    }
    return covered;
  }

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
    EndpointRef endpoint = nullptr;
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
    const auto group = std::make_shared<Group>(source, name, gpu(device).endpoint, device);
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

// Never deleted: tensors are freed until the process ends.
const auto& allocator = *new auto(c10::make_intrusive<SymmetricAllocator>());

struct ReleaseOnMiss final : c10::FreeMemoryCallback {
  // True would say that torch's cache has gained a block.
  bool Execute() override {
    quietly([] { allocator->release_for_other_allocator(); });
    return false;
  }
};

} // namespace
} // namespace pinhold

// Returns null, or why torch was left as it was.
PINHOLD_EXPORT const char* pinhold_install_symmetric(
    const pinhold::SymmetricTable* table) noexcept {
  using namespace pinhold;
  if (table->base.version != PINHOLD_ABI_VERSION) {
    return kOtherVersion;
  }
  pinhold::table = *table;
  const bool is_set = quietly([&] {
    symm::register_availability(kName, allocator);
    symm::set_backend(kName);
    if (auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry(); !callbacks->Has(kName)) {
      callbacks->Register(kName, [] { return std::make_unique<ReleaseOnMiss>(); });
    }
  });
  return is_set ? nullptr
                : "torch's symmetric memory has already been used, and its backend cannot change "
                  "after that. Call install(symmetric=True) first";
}

PINHOLD_EXPORT void pinhold_note_pooled(void* address, size_t size) noexcept {
  pinhold::quietly([&] { pinhold::allocator->note_pooled(address, size); });
}
