// Times whichever device allocator torch has, through c10::Allocator.

#include <c10/core/Allocator.h>

#include <chrono>
#include <vector>

// Nanoseconds for one allocate and free. The sizes are taken in turn, and `alive` blocks stay alive.
extern "C" __attribute__((visibility("default"))) double device_loop(
    const size_t* sizes, int count, int alive, int rounds) {
  c10::Allocator* allocator = c10::GetAllocator(c10::kCUDA);
  std::vector<c10::DataPtr> blocks(alive + 1);
  const auto run = [&] {
    for (int round = 0, size = 0, block = 0; round < rounds; ++round) {
      blocks[block] = allocator->allocate(sizes[size]);
      size = size + 1 == count ? 0 : size + 1;
      block = block == alive ? 0 : block + 1;
      blocks[block].clear();
    }
  };
  run();
  const auto start = std::chrono::steady_clock::now();
  run();
  const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / rounds;
}
