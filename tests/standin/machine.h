// What the files of the stand-in share. docs/development.md says what it is for.
//
// Copies, fills and stream memory operations run, in stream order, on host memory. Kernels are
// accepted and do nothing. A call that CUDA refuses is refused with the same error, and one that
// would fault or crash there aborts the process.
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace standin {

using Address = uintptr_t;
template <typename T>
using Ref = std::shared_ptr<T>;

// The value of the variable STANDIN_<name>.
int setting(const char* name, int otherwise = 0);
size_t device_bytes();
// Counts a call that takes or gives back memory, once for each page.
void tally(const char* name);
[[noreturn]] void crash(const char* why);

inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) {
    throw error;
  }
}

// Runs the body of an entry point under the machine's one lock.
CUresult call(const std::function<void()>& body);
// Lets the lock go until the condition holds.
void wait_until(const std::function<bool()>& condition);

// Objects by handle. Unless asked for, no handle is used twice, so a stale one is found out.
template <typename Handle, typename T>
class Table {
 public:
  Handle add(Ref<T> object, bool reuses_handles = false) {
    while (reuses_handles && last_ > kFirst && !all.contains(std::bit_cast<Handle>(last_))) {
      last_ -= 8;
    }
    const auto handle = std::bit_cast<Handle>(last_ += 8);
    all[handle] = std::move(object);
    return handle;
  }

  Ref<T> operator[](Handle handle) const {
    const auto found = all.find(handle);
    if (found == all.end()) {
      crash("a handle is not that of a live object");
    }
    return found->second;
  }

  Ref<T> take(Handle handle) {
    auto object = (*this)[handle];
    all.erase(handle);
    return object;
  }

  std::map<Handle, Ref<T>> all;

 private:
  static constexpr Address kFirst = 1 << 20;
  Address last_ = kFirst;
};

// A global that outlives the destructors which call the driver at exit.
template <typename T>
T& lasting() {
  return *new T;
}

// devices.cpp

struct Stream;

struct Context {
  int device;
  CUcontext handle = nullptr;
  Ref<Stream> legacy = nullptr;
};

int device_count();
bool has_context();
Context& current_context();

// streams.cpp

// False while it must wait.
using Work = std::function<bool()>;
struct Capture;

struct Stream {
  Context* context;
  bool is_blocking;
  std::deque<Work> queue = {};
  uint64_t done = 0;
  Ref<Capture> capture = nullptr;
};

Ref<Stream> find_stream(CUstream handle);
// Queues the work, or adds it to the graph that the stream is capturing.
void submit(CUstream handle, Work work, const CUDA_MEMCPY3D* copy = nullptr);
void wait_for_device(int device);

// graphs.cpp

struct Capture {
  cuuint64_t id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraph graph;
  // The origin is the first.
  std::vector<Ref<Stream>> streams = {};
  bool is_broken = false, is_over = false;
};

void join_capture(const Ref<Stream>& stream, const Ref<Capture>& capture);
void add_node(Capture& capture, Work work, const CUDA_MEMCPY3D* copy);
// With no graph, it captures into a new one.
void begin_capture(CUstream handle, CUstreamCaptureMode mode, CUgraph graph);
// Returns the graph of the node's body, which no launch runs.
CUgraph* add_conditional_node(CUgraph parent, CUgraphNode* node);
[[noreturn]] void break_capture(Capture& capture, CUresult error);
// For the calls that CUDA's docs name potentially unsafe.
void forbid_unless_relaxed();
void forbid_in_any_capture(int device);
// The capture that work on the legacy stream would have to wait for.
Ref<Capture> implicit_capture(const Stream& stream);

// memory.cpp

// Stands for the device that the memory is on.
constexpr int kOwner = -1;

// Whether all of the bytes are device memory that `device` may use.
bool can_access(int device, Address address, size_t len);
// With `is_peer_copy`, each side need be accessible only to its own device.
void copy(Address to, Address from, size_t len, CUstream stream, bool is_peer_copy);
void connect_peers(int device, int peer);

// What a legacy IPC handle has: some bytes of a process's file, which last while the process does.
struct SharedBytes {
  pid_t pid;
  int file;
  off_t offset;
  size_t len;

  // New zeros of this process.
  static SharedBytes make(size_t len);
  // With no address, anywhere.
  void* map(Address address = 0) const;
};

// nccl.cpp

bool is_registered(Address address, size_t len);

} // namespace standin
