// The table for symmetric memory. Mirrors torch_abi/symmetric.rs.
#pragma once

#include "abi.h"

namespace pinhold {

struct Endpoint;
struct Owner;
struct Team;

// Each function returns null, or why it failed. A text is valid until the next call.
struct CardStore {
  void* context;
  const char* (*set)(void* context, size_t rank, const char* card) noexcept;
  const char* (*get)(void* context, size_t rank, const char** card) noexcept;
};

struct Owned {
  void* address;
  Owner* owner;
};

struct Side {
  char *buffer, *signal_pad;
};

// `rendezvous_part` replaces the size by what every member has, and the last handle by the next.
struct Part {
  void* address;
  size_t size;
  uint64_t handle;
};

enum class Action : int { Barrier, Put, Take };

struct Signal {
  uint64_t handle;
  Action action;
  size_t rank;
  uint16_t channel;
  uintptr_t stream;
  int device;
};

// What a function writes to `out` must start as zeros.
struct SymmetricTable {
  uint32_t version;
  uint64_t timeout_ms;
  Status (*open)(uint32_t device, const Endpoint** out);
  Status (*include_streams)(const Endpoint*, const uintptr_t* streams, size_t count);
  Status (*allocate)(const Endpoint*, size_t size, Owned* out);
  Status (*constant)(const Endpoint*, const void* words, size_t count, uint64_t ms, Owned* out);
  void (*free)(Owner*);
  Status (*join)(const Endpoint*, CardStore*, size_t rank, size_t size, uint64_t ms, Team** out);
  void (*leave)(Team*);
  Status (*rendezvous)(const Team*, const void* address, size_t pad, uint64_t ms, uint64_t* out);
  Status (*rendezvous_part)(const Team*, Part*, size_t pad, uint64_t ms);
  Status (*unpair)(const Team*, uint64_t handle);
  Status (*addresses)(const Team*, uint64_t handle, Side* out);
  Status (*enqueue)(const Team*, const Signal*, uint64_t ms);
  // The message of this thread's last failure.
  const char* (*last_error)();
};

} // namespace pinhold
