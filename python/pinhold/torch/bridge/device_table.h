// The table for device memory. Mirrors torch_abi/device.rs.
#pragma once

#include "abi.h"

namespace pinhold {

struct Devices;
struct Checkpoint;

struct Device {
  const Devices* all;
  int ordinal;
};

struct Queue {
  uintptr_t handle;
  int device;
  bool lasting;
};

struct Gauges {
  Gauge allocated_blocks, allocated_bytes, requested_bytes, active_blocks, active_bytes;
  Gauge reserved_pages, reserved_bytes, stranded_ranges, stranded_bytes;
};

struct DeviceFigures {
  // All, small and large, in the order of torch's StatType.
  Gauges sizes[3];
  int64_t retries, refusals, drains, maps, unmaps;
};

struct Usage {
  size_t block, allocated, reserved;
};

struct Origin {
  PoolId pool;
  void* stream;
  uint64_t capture;
};

struct PoolRow {
  PoolId pool;
  // In the order of torch's StatType.
  Gauge reserved[3];
};

// The core owns `context`. Each function returns null, or why it failed.
struct Hooks {
  void* context;
  bool supplies;
  const char* (*supply)(void* context, size_t len, void** address) noexcept;
  const char* (*added)(void* context, void* address, size_t len, void* stream) noexcept;
  const char* (*removing)(void* context, void* address, size_t len, void* stream) noexcept;
  void (*destroy)(void* context) noexcept;
};

enum class Action : int { Allocate, Free, Reuse, MapPage, UnmapPage, AddSegment, RemoveSegment };

struct Place {
  size_t address, size;
  PoolId pool;
  void* stream;
};

constexpr size_t kMostStreams = 256;

// The core calls these under a device's lock.
struct Client {
  size_t (*streams)(int device, uintptr_t* handles) noexcept;
  void (*trace)(int device, Action, const Place&) noexcept;
};

// Takes the items of a list, which last only for the call.
template <typename T>
struct Sink {
  void* context;
  void (*push)(void* context, const T&) noexcept;
};

enum class BlockState : int { Free, Held, Owned };

struct Piece {
  size_t len, requested;
  BlockState state;
};

struct SegmentRow {
  int device;
  PoolId pool;
  void* stream;
  size_t address, len;
  uint64_t serial;
  bool small, paged;
  const Piece* pieces;
  size_t piece_count;
};

// The default pool's id stands for every pool in `trim` and `segments`.
struct DeviceTable {
  uint32_t version;
  const Devices* all;
  // The message of this thread's last failure.
  const char* (*last_error)();
  Status (*set_client)(Client);
  Status (*allocate)(Device, size_t size, const Queue&, void** address);
  Status (*allocate_at)(Device, size_t size, const Queue&, void* address);
  Status (*free)(const Devices*, void* address);
  Status (*record)(Device, void* address, const Queue&);
  Status (*include_stream)(Device, const Queue&);
  Status (*thread_has_context)(Device, bool* out);
  Status (*start_tracing)(Device);
  Status (*usage)(const Devices*, void* address, int* ordinal, Usage* out);
  Status (*origin)(const Devices*, const void* address, int* ordinal, Origin* out);
  Status (*trim)(const Devices*, PoolId);
  Status (*grant_peer)(Device, uint32_t peer);
  Status (*set_fraction)(Device, double fraction);
  Status (*fraction)(Device, double* out);
  Status (*headroom)(Device, size_t* out);
  Status (*stats)(Device, DeviceFigures* out);
  Status (*reserved_by_pool)(Device, Sink<PoolRow>);
  Status (*reset_peaks)(Device);
  Status (*reset_totals)(Device);
  Status (*segments)(const Devices*, PoolId, Sink<SegmentRow>);
  Status (*begin_pool)(Device, PoolId, Filter);
  Status (*end_pool)(Device, PoolId, bool* was_recording);
  Status (*release_pool)(Device, PoolId);
  Status (*open_pool)(Device, PoolId, Hooks);
  Status (*use_count)(Device, PoolId, size_t* out);
  Status (*set_lending)(Device, PoolId, bool lends);
  Status (*forbid_splitting)(Device, PoolId);
  Status (*owned_blocks)(Device, PoolId, Sink<void*>);
  Status (*checkpoint)(Device, PoolId, Checkpoint** out);
  Status (*restore)(Device, const Checkpoint*, Sink<void*> freed, Sink<void*> owned);
  Status (*drop_checkpoint)(Checkpoint*);
};

} // namespace pinhold
