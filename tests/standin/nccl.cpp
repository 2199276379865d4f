// NCCL, for communicators of one rank. It keeps their registrations, which tests can list.
//
// Its types have no part in a C function's name, so this needs no release's header.

#include <algorithm>
#include <cstring>

#include "machine.h"

namespace standin {
namespace {

constexpr int kSuccess = 0, kInvalidArgument = 4;

struct Registration {
  void* communicator;
  Address address;
  size_t len;
};

struct UniqueId {
  char bytes[128];
};

auto& communicators = lasting<Table<void*, void>>();
auto& registrations = lasting<Table<void*, Registration>>();

int attempt(const std::function<void()>& body) {
  return call(body) == CUDA_SUCCESS ? kSuccess : kInvalidArgument;
}

// Writes an answer about a live communicator.
int answer(void* communicator, int* out, int value) {
  return attempt([&] {
    communicators[communicator];
    *out = value;
  });
}

} // namespace

bool is_registered(Address address, size_t len) {
  return std::ranges::any_of(registrations.all, [&](const auto& entry) {
    const Registration& each = *entry.second;
    return address < each.address + each.len && each.address < address + len;
  });
}

} // namespace standin

using namespace standin;

extern "C" {

// Calls `take` with the address and length of each registration.
void standin_list_registrations(void (*take)(Address, size_t)) {
  std::vector<Registration> all;
  call([&] {
    for (const auto& [_, each] : registrations.all) {
      all.push_back(*each);
    }
  });
  std::ranges::for_each(all, [&](const auto& each) { take(each.address, each.len); });
}

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return kSuccess;
}

int ncclCommInitRankConfig(void** communicator, int ranks, UniqueId, int rank, void*) {
  return attempt([&] {
    require(ranks == 1 && rank == 0);
    *communicator = communicators.add(nullptr);
  });
}

int ncclCommInitRankScalable(void** communicator, int ranks, int rank, int, UniqueId* ids, void*) {
  return ncclCommInitRankConfig(communicator, ranks, *ids, rank, nullptr);
}

int ncclCommSplit(void*, int, int, void** communicator, void*) {
  return ncclCommInitRankConfig(communicator, 1, {}, 0, nullptr);
}

int ncclCommCount(void* communicator, int* count) {
  return answer(communicator, count, 1);
}

int ncclCommUserRank(void* communicator, int* rank) {
  return answer(communicator, rank, 0);
}

int ncclCommGetAsyncError(void* communicator, int* error) {
  return answer(communicator, error, kSuccess);
}

int ncclCommFinalize(void* communicator) {
  return attempt([&] { communicators[communicator]; });
}

int ncclCommDestroy(void* communicator) {
  return attempt([&] {
    communicators.take(communicator);
    std::erase_if(registrations.all, [&](const auto& entry) {
      return entry.second->communicator == communicator;
    });
  });
}

int ncclCommAbort(void* communicator) {
  return ncclCommDestroy(communicator);
}

int ncclCommRegister(void* communicator, Address address, size_t len, void** handle) {
  return attempt([&] {
    communicators[communicator];
    require(can_access(kOwner, address, len));
    const Registration made{communicator, address, len};
    *handle = registrations.add(std::make_shared<Registration>(made));
  });
}

int ncclCommDeregister(void* communicator, void* handle) {
  return attempt([&] { require(registrations.take(handle)->communicator == communicator); });
}

int ncclCommWindowRegister(void* communicator, Address address, size_t len, void** window, int) {
  return ncclCommRegister(communicator, address, len, window);
}

int ncclCommWindowDeregister(void* communicator, void* window) {
  return ncclCommDeregister(communicator, window);
}

int ncclGroupStart() {
  return kSuccess;
}

int ncclGroupEnd() {
  return kSuccess;
}

// With one rank the result is the input.
int ncclAllReduce(Address from, Address to, size_t, int, int, void*, CUstream stream) {
  return attempt([&] {
    require(from == to);
    submit(stream, [] { return true; });
  });
}

int ncclAllGather(Address from, Address to, size_t count, int type, void*, CUstream stream) {
  // By ncclDataType_t.
  constexpr size_t kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return attempt([&] { copy(to, from, count * kBytes[type], stream, false); });
}
}
