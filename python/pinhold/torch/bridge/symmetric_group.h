// A process group as a team.
#pragma once

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <memory>
#include <string>

#include "common.h"

namespace pinhold {

inline SymmetricTable table;

inline void check(Status status) {
  checked(status, table.base);
}

// The group's store, through which each rank publishes its info.
struct RankInfoStore {
  static std::string key(size_t rank) {
    return "pinhold/torch-rank-info/" + std::to_string(rank);
  }

  TorchStore for_core() {
    return {
        this,
        [](void* context, size_t rank, const char* info) noexcept {
          auto& self = *static_cast<RankInfoStore*>(context);
          return failure_of([&] { self.store->set(key(rank), std::string(info)); });
        },
        [](void* context, size_t rank, const char** info) noexcept {
          auto& self = *static_cast<RankInfoStore*>(context);
          return failure_of([&] {
            if (self.store->check({key(rank)})) {
              self.last_read = self.store->get_to_str(key(rank));
              *info = self.last_read.c_str();
            }
          });
        },
    };
  }

  const c10::intrusive_ptr<c10d::Store> store;
  std::string last_read;
};

using Source = c10::intrusive_ptr<c10d::ProcessGroup>;

struct Group {
  // Waits for the other members.
  Group(const Source& group, std::string name, EndpointRef endpoint, int device)
      : source(group), name(std::move(name)), endpoint(endpoint), device(device),
        rank(group->getRank()), size(group->getSize()) {
    RankInfoStore infos{group->getStore(), {}};
    TorchStore store = infos.for_core();
    check(table.join(endpoint, &store, rank, size, table.timeout_ms, &team));
  }

  Group(const Group&) = delete;

  ~Group() {
    table.leave(team);
  }

  // A later group may have the same name.
  bool is(const Source& group) const {
    return source._unsafe_get_target() == group.get();
  }

  const c10::weak_intrusive_ptr<c10d::ProcessGroup> source;
  const std::string name;
  const EndpointRef endpoint;
  const int device, rank, size;
  Team* team = nullptr;
};

} // namespace pinhold
