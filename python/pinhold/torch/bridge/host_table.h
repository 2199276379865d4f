// The table for pinned host memory. Mirrors torch_abi/host.rs.
#pragma once

#include "abi.h"

namespace pinhold {

enum class Covers : int { Queued, UntilFree, UntilFreeOnLastingStream, Captured };

struct Host;

struct Timing {
  int64_t total, max, min, count;
};

struct HostStats {
  Gauge active_blocks, active_bytes, reserved_extents, reserved_bytes;
  Timing pin_time, unpin_time;
};

struct HostTable {
  uint32_t version;
  const Host* host;
  Status (*suits_gpus)(const Host*, bool* out);
  Status (*allocate)(const Host*, size_t size, void** data, void** token);
  void (*free)(void* token);
  Status (*record)(const Host*, const void* address, uintptr_t stream, int device, Covers);
  bool (*is_capturing)(const Host*, uintptr_t stream, int device);
  Status (*begin_pool)(const Host*, PoolId, Filter);
  Status (*end_pool)(const Host*, PoolId);
  Status (*release_pool)(const Host*, PoolId);
  Status (*trim)(const Host*);
  Status (*stats)(const Host*, HostStats* out);
  Status (*reset_peaks)(const Host*);
  Status (*reset_totals)(const Host*);
  // The message of this thread's last failure.
  const char* (*last_error)();
};

} // namespace pinhold
