// The core's figures and segments, in torch's forms.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "device_table.h"

namespace pinhold {

// `take` is called with each item, and must outlive the sink.
template <typename T, typename Take>
Sink<T> sink(Take& take) {
  return {&take, [](void* context, const T& item) noexcept { (*static_cast<Take*>(context))(item); }};
}

inline c10::CachingAllocator::Stat to_torch(const Gauge& gauge) {
  return {gauge.current, gauge.peak, gauge.added, gauge.removed};
}

inline c10::CachingDeviceAllocator::DeviceStats to_torch(const DeviceFigures& ours) {
  c10::CachingDeviceAllocator::DeviceStats stats;
  for (size_t size = 0; size < std::size(ours.sizes); ++size) {
    const auto copy = [&](auto& to, Gauge Gauges::* from) {
      to[size] = to_torch(ours.sizes[size].*from);
    };
    copy(stats.allocation, &Gauges::allocated_blocks);
    copy(stats.allocated_bytes, &Gauges::allocated_bytes);
    copy(stats.requested_bytes, &Gauges::requested_bytes);
    copy(stats.active, &Gauges::active_blocks);
    copy(stats.active_bytes, &Gauges::active_bytes);
    copy(stats.segment, &Gauges::reserved_pages);
    copy(stats.reserved_bytes, &Gauges::reserved_bytes);
    copy(stats.inactive_split, &Gauges::stranded_ranges);
    copy(stats.inactive_split_bytes, &Gauges::stranded_bytes);
  }
  stats.num_alloc_retries = ours.retries;
  stats.num_ooms = ours.refusals;
  stats.num_sync_all_streams = ours.drains;
  stats.num_device_alloc = ours.maps;
  stats.num_device_free = ours.unmaps;
  stats.max_split_size = -1;
  return stats;
}

inline c10::CachingDeviceAllocator::SegmentInfo to_torch(const SegmentRow& row) {
  c10::CachingDeviceAllocator::SegmentInfo segment;
  segment.device = static_cast<c10::DeviceIndex>(row.device);
  segment.registration_counter = static_cast<int32_t>(row.serial);
  segment.address = row.address;
  segment.total_size = row.len;
  segment.stream = row.stream;
  segment.is_large = !row.small;
  segment.is_expandable = row.paged;
  segment.owner_private_pool_id = {row.pool.first, row.pool.second};
  for (const Piece* piece = row.pieces; piece != row.pieces + row.piece_count; ++piece) {
    auto& block = segment.blocks.emplace_back();
    block.size = piece->len;
    block.requested_size = piece->requested;
    block.allocated = piece->state == BlockState::Owned;
    block.active = piece->state != BlockState::Free;
    segment.requested_size += block.requested_size;
    segment.allocated_size += block.allocated ? block.size : 0;
    segment.active_size += block.active ? block.size : 0;
  }
  return segment;
}

} // namespace pinhold
