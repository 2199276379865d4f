//! One suite for both drivers. The `cuda` half needs a GPU, and one test at a time:
//! `--ignored --test-threads=1`.

mod collectives;
mod conformance;
mod device;
mod failures;
mod forged;
mod hazards;
mod holds;
mod in_place;
mod oracle;
mod pools;
mod sleep;
mod spill;
mod stress;

use pinhold_core::{Allocation, Detail, HostAllocator, PoolId, PoolReport};
use pinhold_suite::{Copier, filled};

fn open<C: Copier, const N: usize>() -> (HostAllocator, [C; N]) {
    let (driver, copiers) = C::open();
    (HostAllocator::new(driver), copiers)
}

fn new(host: &HostAllocator, size: usize, value: u8) -> Allocation {
    filled(host.allocate(size).unwrap(), value)
}

/// Overwrites every block of `size` that is free.
fn scribble(host: &HostAllocator, size: usize) {
    let count = host.stats().reserved_bytes.current as usize / size;
    drop(
        (0..count)
            .map(|_| new(host, size, 0xEE))
            .collect::<Vec<_>>(),
    );
}

fn pool(host: &HostAllocator, id: PoolId) -> Option<PoolReport> {
    host.check_invariants();
    let mut pools = host.pools(Detail::Blocks).into_iter();
    pools.find(|pool| pool.id == id)
}

fn address(block: &Allocation) -> usize {
    block.as_ptr() as usize
}

/// Checks that nothing is left once the driver has said that the graphs are gone.
fn ends_empty(host: &HostAllocator) {
    eventually(|| host.pools(Detail::Totals).len() == 1 && host.stats().held_bytes() == 0);
    host.trim().unwrap();
    host.check_invariants();
    assert_eq!(host.stats().reserved_bytes.current, 0);
}

/// Waits for something that a driver thread does in its own time.
fn eventually(condition: impl FnMut() -> bool) {
    assert!(pinhold_suite::eventually(condition), "it never happened");
}

macro_rules! on_both_drivers {
    ($($module:ident::$test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { crate::$module::$test::<pinhold_suite::CpuCopier>() })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { crate::$module::$test::<pinhold_suite::CudaCopier>() })*
        }
    };
}

on_both_drivers![
    collectives::a_host_block_is_held_until_the_wait_and_its_event,
    collectives::a_device_block_is_reused_at_once_only_on_the_stream_that_waited,
    collectives::a_graph_holds_the_host_block_of_a_captured_collective,
    collectives::a_graph_holds_the_device_block_of_a_captured_collective,
    collectives::an_eager_collective_that_is_dropped_in_a_capture_keeps_its_hold,
    conformance::pinned_memory_can_be_copied,
    conformance::a_registration_is_made_and_undone_once,
    conformance::pages_that_are_pinned_aside_can_be_copied,
    conformance::pages_can_be_registered_at_two_addresses,
    conformance::a_copy_cannot_leave_its_registration,
    conformance::an_event_stands_for_the_work_before_it,
    conformance::a_graph_is_gone_only_once_destroyed,
    conformance::a_stream_of_an_invalidated_capture_is_still_the_same,
    conformance::querying_a_captured_event_breaks_the_capture,
    conformance::only_a_relaxed_thread_may_query_during_a_capture,
    conformance::a_capture_shows_its_nodes_and_what_they_read,
    conformance::a_forked_stream_is_in_the_capture_until_it_ends,
    device::a_page_can_be_mapped_twice_and_a_copy_can_cross_two,
    device::a_device_sync_breaks_a_capture_from_a_thread_that_is_not_relaxed,
    device::an_event_for_the_context_breaks_a_capture_even_from_a_relaxed_thread,
    device::a_block_is_reused_at_once_on_its_stream_alone,
    device::a_recorded_block_is_reused_only_after_the_other_stream,
    device::a_stitched_block_has_the_bytes_of_its_parts_whose_addresses_stay,
    device::a_barrier_orders_a_page_and_a_recorded_block_behind_a_stalled_stream,
    device::a_page_goes_to_another_stream_only_after_a_fence,
    device::a_trim_waits_for_work_on_any_stream,
    device::a_graph_holds_its_pool_until_its_last_replay,
    device::a_page_that_a_graph_may_use_is_not_stitched,
    device::a_short_request_gets_a_dropped_block_only_if_no_node_refers_to_it,
    device::a_graph_holds_what_another_thread_records_unless_no_node_refers_to_it,
    device::what_another_thread_records_is_held_for_the_graph_and_not_its_pool,
    device::a_capture_reuses_a_recorded_block_once_it_has_joined_the_branch,
    device::a_block_that_is_freed_or_recorded_in_a_capture_is_held,
    device::a_capture_that_nobody_announced_holds_its_blocks,
    device::another_thread_may_grow_stitch_and_trim_during_a_capture,
    device::a_failed_capture_gives_its_pool_back,
    holds::a_block_is_reused_only_after_its_copy,
    holds::a_block_waits_for_every_stream,
    holds::a_busy_stream_hides_no_finished_copy,
    holds::until_free_covers_work_queued_after_the_record,
    holds::a_shared_event_frees_only_the_blocks_before_it,
    holds::a_live_block_knows_when_it_is_idle,
    holds::a_graph_keeps_its_block_until_it_is_destroyed,
    holds::a_hold_for_captures_alone_ignores_eager_work,
    holds::a_free_during_its_streams_capture_waits_for_the_end,
    holds::another_thread_may_do_anything_during_a_capture,
    holds::joining_segments_keeps_live_and_held_blocks,
    holds::a_held_block_outlives_its_allocator,
    in_place::neighbours_in_one_page_are_pinned_and_unpinned_apart,
    in_place::an_overlap_is_refused_and_a_part_shares_its_whole,
    in_place::a_stream_keeps_the_bytes_pinned_and_alive,
    in_place::a_graph_keeps_the_bytes_pinned_and_alive,
    in_place::a_held_registration_can_be_taken_up_again,
    pools::only_the_captures_streams_allocate_from_its_pool,
    pools::an_untouched_block_is_reused_in_its_pool_alone,
    pools::a_block_that_a_kernel_could_read_is_not_reused,
    pools::a_graph_holds_the_live_blocks_of_its_pool,
    pools::a_hold_outlasts_the_last_replay,
    pools::a_thousand_cycles_leave_memory_flat,
    pools::the_capturing_thread_may_grow_and_trim,
    pools::a_branch_allocates_and_holds_like_its_origin,
    pools::two_threads_capture_at_once,
    pools::a_capture_on_a_per_thread_stream_is_not_ended_by_other_threads,
    pools::rising_sizes_do_not_add_up_in_a_shared_pool,
    pools::a_record_is_enough_for_a_graph_to_be_watched,
    pools::the_innermost_of_a_scope_and_a_capture_wins,
    pools::a_resumed_capture_is_released_once,
    failures::a_second_begin_is_refused,
    failures::a_begin_inside_another_capture_takes_no_graphs_use,
    failures::a_failed_capture_needs_no_end,
    failures::a_failure_leaves_a_shared_pool_as_it_was,
    failures::an_end_may_still_come_after_a_failure,
    hazards::a_write_after_a_captured_read_is_named,
    hazards::writes_that_no_copy_has_read_are_harmless,
    oracle::replays_read_what_eager_code_would,
    sleep::a_graph_reads_what_a_wake_has_restored_during_another_capture,
    spill::a_graph_reads_across_both_kinds_of_page_before_and_after_their_move,
    stress::threads_never_see_each_others_bytes,
    stress::any_thread_may_ask_for_the_status_of_a_capture_as_it_ends,
    stress::another_thread_may_allocate_and_free_as_a_capture_ends,
];
