//! One suite for both drivers. The `cuda` half needs a GPU, and one test at a time:
//! `--ignored --test-threads=1`.

mod conformance;
mod holds;
mod stress;

use std::time::{Duration, Instant};

/// Waits for something that a driver thread does in its own time.
fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(20),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

macro_rules! on_both_drivers {
    ($($module:ident::$test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { crate::$module::$test::<pinhold_suite::CpuLane>() })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { crate::$module::$test::<pinhold_suite::CudaLane>() })*
        }
    };
}

on_both_drivers![
    conformance::pinned_memory_can_be_copied,
    conformance::a_registration_is_made_and_undone_once,
    conformance::pages_can_be_registered_at_two_addresses,
    conformance::a_copy_cannot_leave_its_registration,
    conformance::an_event_stands_for_the_work_before_it,
    conformance::a_graph_is_gone_only_once_destroyed,
    conformance::querying_a_captured_event_breaks_the_capture,
    conformance::only_a_relaxed_thread_may_query_during_a_capture,
    holds::a_block_is_reused_only_after_its_copy,
    holds::a_block_waits_for_every_stream,
    holds::a_busy_stream_hides_no_finished_copy,
    holds::until_free_covers_work_queued_after_the_record,
    holds::a_shared_event_frees_only_the_blocks_before_it,
    holds::a_live_block_knows_when_it_is_idle,
    holds::a_graph_keeps_its_block_until_it_is_destroyed,
    holds::a_free_during_its_streams_capture_waits_for_the_end,
    holds::another_thread_may_do_anything_during_a_capture,
    holds::joining_windows_keeps_live_and_held_blocks,
    holds::a_held_block_outlives_its_allocator,
    stress::threads_never_see_each_others_bytes,
];
