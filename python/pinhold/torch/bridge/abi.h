// What the tables of C functions share, through which the bridges reach the Rust core. Mirrors
// torch_abi/mod.rs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pinhold {

constexpr uint32_t kTableVersion = 5;

enum class Status : int { Ok, NotOurs, OutOfMemory, Failed };

struct Gauge {
  int64_t current, peak, added, removed;
};

struct PoolId {
  uint64_t first, second;
};

// The core owns `context`, and may call each function on any thread.
struct Filter {
  void* context;
  bool announces_capture, releases_each_begin;
  bool (*current_stream)(uintptr_t* stream, int* device) noexcept;
  bool (*accepts)(void* context) noexcept;
  void (*destroy)(void* context) noexcept;
};

} // namespace pinhold
