// Times whichever allocator torch has, through at::HostAllocator.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <thread>
#include <vector>

// Nanoseconds for one allocate and free on the slowest thread.
extern "C" __attribute__((visibility("default"))) double hot_loop(
    size_t size, int threads, int rounds, bool record) {
  at::HostAllocator* allocator = at::getHostAllocator(at::kCUDA);
  auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
  std::vector<double> times(threads);
  std::barrier warm(threads);
  std::vector<std::thread> pool;
  for (double& time : times) {
    pool.emplace_back([&] {
      const c10::Device device(at::kCUDA, 0);
      cuda->setDevice(device);
      const c10::Stream stream = cuda->getStream(device);
      const auto run = [&](int count) {
        for (int i = 0; i < count; ++i) {
          at::DataPtr block = allocator->allocate(size);
          if (record) {
            allocator->record_event(block.get(), block.get_context(), stream);
          }
        }
      };
      run(rounds / 10);
      warm.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      run(rounds);
      const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
      time = spent.count() / rounds;
    });
  }
  for (auto& thread : pool) {
    thread.join();
  }
  return *std::max_element(times.begin(), times.end());
}
