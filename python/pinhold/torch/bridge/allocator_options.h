// The options of PYTORCH_ALLOC_CONF. Each is honoured, has no meaning under pinhold, or is warned
// of once. docs/reference.md has the same list.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/util/env.h>

#include <array>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "common.h"

namespace pinhold {

using Options = std::map<std::string, std::string>;

enum class Memory { Host, Device };

// Text that is malformed is for torch to refuse. A list's value is its closing bracket.
inline Options parse_options(const std::string& text) {
  Options options;
  quietly([&] {
    const c10::CachingAllocator::ConfigTokenizer tokens(text);
    for (size_t key = 0; key < tokens.size(); key = tokens.skipKey(key) + 2) {
      options[tokens[key]] = tokens[tokens.skipKey(key)];
    }
  });
  return options;
}

// What to do instead, or null if there is no need.
inline const char* advice_on(const std::string& option, const std::string& value) {
  // These tune how torch divides segments, or how fast it pins.
  static const std::set<std::string> kWithoutMeaning{
      "expandable_segments_reserve",
      "expandable_segments_reserve_by_class",
      "large_segment_size_mb",
      "max_non_split_rounding_mb",
      "max_split_size_mb",
      "pinned_free_catch_all",
      "pinned_max_round_threshold_mb",
      "pinned_num_register_threads",
      "pinned_use_background_threads",
      "pinned_use_cuda_host_register",
      "pinned_use_hip_host_register",
      "release_lock_on_cudamalloc",
      "release_lock_on_hipmalloc",
      "roundup_power2_divisions",
  };
  static const std::map<std::string, const char*> kAdvice{
      {"backend", "pinhold is the backend. For torch's, install it without device=True"},
      {"garbage_collection_threshold",
       "it reuses idle pages before it grows, and releases them only on a shortage or "
       "empty_cache()"},
      {"pinned_max_cached_size_mb", "set its max_idle or limit instead"},
      {"pinned_reserve_segment_size_mb", "set its reserve instead"},
  };
  const bool is_so_already = value == (option == "backend" ? "native" : "False");
  const bool is_honoured = option == "expandable_segments" ||
      option == "per_process_memory_fraction" || option == "graph_capture_record_stream_reuse";
  if (is_so_already || is_honoured || kWithoutMeaning.contains(option)) {
    return nullptr;
  }
  const auto advice = kAdvice.find(option);
  return advice == kAdvice.end() ? "it has no such setting" : advice->second;
}

// Warns of those that are about this kind of memory.
inline void warn_of_options(const std::string& text, Memory memory) {
  static std::mutex mutex;
  static std::set<std::string> warned_of;
  for (const auto& [option, value] : parse_options(text)) {
    const char* advice = advice_on(option, value);
    if (advice == nullptr || option.starts_with("pinned_") != (memory == Memory::Host)) {
      continue;
    }
    if (std::lock_guard lock(mutex); !warned_of.insert(option).second) {
      continue;
    }
    TORCH_WARN("pinhold ignores the allocator option ", option, ":", value, ": ", advice, ".");
  }
}

// For a bridge's first use, which is when torch would read the variables too.
inline std::array<std::string, 2> earlier_options() {
  const auto text = c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF");
  return {
      text ? *text : c10::utils::get_env("PYTORCH_ALLOC_CONF").value_or(""),
      c10::CachingAllocator::getAllocatorSettings()};
}

inline void warn_of_earlier_options(Memory memory) {
  for (const auto& text : earlier_options()) {
    warn_of_options(text, memory);
  }
}

#if PINHOLD_HAS_OPTIONS_HOOK
using OptionsHook = std::function<void(const std::string&)>;

// What torch calls with the options that a program sets later.
inline OptionsHook& options_hook() {
  return c10::CachingAllocator::AcceleratorAllocatorConfig::getConfigParserHook();
}
#endif

} // namespace pinhold
