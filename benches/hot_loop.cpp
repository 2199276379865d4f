// Times whichever allocator torch has, through at::HostAllocator.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <thread>
#include <vector>

namespace {

enum class Recording { None, DefaultStream, StreamEach };

// Blocks on their way from one thread to another, as from a DataLoader's pinning thread.
class Queue {
 public:
  void push(at::DataPtr block) {
    while (pushed_ - popped_ == blocks_.size()) {
      std::this_thread::yield();
    }
    blocks_[pushed_ % blocks_.size()] = std::move(block);
    ++pushed_;
  }

  at::DataPtr pop() {
    while (pushed_ == popped_) {
      std::this_thread::yield();
    }
    at::DataPtr block = std::move(blocks_[popped_ % blocks_.size()]);
    ++popped_;
    return block;
  }

 private:
  std::array<at::DataPtr, 4> blocks_;
  alignas(64) std::atomic<size_t> pushed_ = 0;
  alignas(64) std::atomic<size_t> popped_ = 0;
};

} // namespace

// Nanoseconds for one allocate and free on the slowest thread. In pairs, one thread allocates, and the
// other records and frees. The requests take turns among `sizes` sizes, in sixteenths from `size` down.
extern "C" __attribute__((visibility("default"))) double hot_loop(
    size_t size, int threads, int rounds, Recording recording, bool in_pairs, int sizes) {
  at::HostAllocator* allocator = at::getHostAllocator(at::kCUDA);
  auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
  std::vector<double> times(threads);
  std::vector<Queue> queues(threads / 2);
  std::barrier warm(threads);
  std::vector<std::thread> pool;
  for (int index = 0; index < threads; ++index) {
    pool.emplace_back([&, index] {
      const c10::Device device(at::kCUDA, 0);
      cuda->setDevice(device);
      const c10::Stream stream = recording == Recording::StreamEach
          ? cuda->getStreamFromGlobalPool(device)
          : cuda->getStream(device);
      const auto run = [&](int count) {
        for (int i = 0, step = 0; i < count; ++i, step = step + 1 == sizes ? 0 : step + 1) {
          const size_t bytes = size - step * (size / 16);
          if (in_pairs && index % 2 == 0) {
            queues[index / 2].push(allocator->allocate(bytes));
            continue;
          }
          at::DataPtr block = in_pairs ? queues[index / 2].pop() : allocator->allocate(bytes);
          if (recording != Recording::None) {
            allocator->record_event(block.get(), block.get_context(), stream);
          }
        }
      };
      run(rounds / 10);
      warm.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      run(rounds);
      const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
      times[index] = spent.count() / rounds;
    });
  }
  for (auto& thread : pool) {
    thread.join();
  }
  return *std::max_element(times.begin(), times.end());
}
