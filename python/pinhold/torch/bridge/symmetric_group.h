// A process group as a team.
#pragma once

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <memory>
#include <string>

#include "common.h"
#include "symmetric_table.h"

namespace pinhold {

inline SymmetricTable table;

inline void check(Status status) {
  checked(status, table.last_error);
}

class Cards {
 public:
  explicit Cards(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  CardStore functions() {
    return {
        this,
        [](void* context, size_t rank, const char* card) noexcept {
          auto& self = *static_cast<Cards*>(context);
          return self.attempt([&] { self.store_->set(key(rank), std::string(card)); });
        },
        [](void* context, size_t rank, const char** card) noexcept {
          auto& self = *static_cast<Cards*>(context);
          return self.attempt([&] {
            if (self.store_->check({key(rank)})) {
              self.text_ = self.store_->get_to_str(key(rank));
              *card = self.text_.c_str();
            }
          });
        },
    };
  }

 private:
  static std::string key(size_t rank) {
    return "pinhold/torch-card/" + std::to_string(rank);
  }

  const char* attempt(auto call) noexcept {
    try {
      call();
      return nullptr;
    } catch (const std::exception& error) {
      return (text_ = error.what()).c_str();
    } catch (...) {
      return "an unknown error";
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  std::string text_;
};

using Source = c10::intrusive_ptr<c10d::ProcessGroup>;

struct Group {
  // Waits for the other members.
  Group(const Source& group, std::string name, const Endpoint* endpoint, int device)
      : source(group), name(std::move(name)), endpoint(endpoint), device(device),
        rank(group->getRank()), size(group->getSize()) {
    Cards cards(group->getStore());
    CardStore store = cards.functions();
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
  const Endpoint* const endpoint;
  const int device, rank, size;
  Team* team = nullptr;
};

} // namespace pinhold
