//! How little is reserved, and how rarely the driver is called.

use pinhold_cpu::{Call, DeviceCall};
use pinhold_suite::{KIB, MIB};

use crate::{Rig, touch};

const CARD: usize = 64 << 30;

fn share_in_use(rig: &Rig) -> f64 {
    rig.heap().check_invariants();
    let all = rig.heap().stats().all;
    all.allocated_bytes.peak as f64 / all.reserved_bytes.peak as f64
}

/// A training step: activations pile up between temporaries, and then give way to gradients.
fn train(rig: &Rig, widths: &[usize], tokens: usize) {
    let mut saved = Vec::new();
    for width in widths {
        let temporary = rig.take(tokens * width * 3);
        saved.push(rig.take(tokens * width));
        rig.free([temporary]);
    }
    let logits = [100 * KIB, 200 * KIB].map(|width| rig.take(tokens * width));
    rig.free(logits);
    let mut gradients = Vec::new();
    for (activation, width) in saved.into_iter().zip(widths).rev() {
        let temporary = rig.take(tokens * width * 2);
        gradients.push(rig.take(width * KIB));
        rig.free([activation, temporary]);
    }
    rig.free(gradients);
}

fn widths(rng: &mut fastrand::Rng) -> Vec<usize> {
    (0..60).map(|_| rng.usize(1..16) * 768).collect()
}

#[test]
fn ragged_steps_waste_little() {
    for seed in 0..7 {
        let (rig, mut rng) = (Rig::new(CARD), fastrand::Rng::with_seed(seed));
        let _external = (seed >= 5).then(|| rig.external_stream());
        let widths = widths(&mut rng);
        for _ in 0..40 {
            train(&rig, &widths, rng.usize(4..=16) * rng.usize(128..=1024));
        }
        assert!(share_in_use(&rig) >= 0.96, "{seed}: {}", share_in_use(&rig));
        rig.ends_empty();
    }
}

#[test]
fn a_growing_cache_wastes_little_and_seldom_maps_however_often_it_is_made() {
    // A block cache reserves more than the device, and valgrind has few addresses.
    let (rig, tokens) = (Rig::new(8 << 30), 1000);
    let weights = rig.take(300 * MIB);
    for pass in 1..=4 {
        let mut cache: Vec<_> = (0..24).map(|_| rig.take(48 * KIB)).collect();
        for token in 2..=tokens {
            for layer in &mut cache {
                let activation = rig.take(192 * KIB);
                rig.free([
                    std::mem::replace(layer, rig.take(token * 48 * KIB)),
                    activation,
                ]);
            }
        }
        rig.free(cache);
        assert!(share_in_use(&rig) >= 0.96, "{pass}: {}", share_in_use(&rig));
    }
    assert!(rig.gpu.device_calls(DeviceCall::Map) < 10 * tokens);
    rig.free([weights]);
    rig.ends_empty();
}

/// A step of a random loop. Returns the addresses that it got.
fn step(rig: &Rig, seed: u64) -> Vec<usize> {
    let (mut live, mut rng) = ([None; 30], fastrand::Rng::with_seed(seed));
    let request = |_| {
        let (slot, bits) = (&mut live[rng.usize(..30)], rng.usize(16..28));
        rig.free(slot.take());
        *slot.insert(rig.take(1 + rng.usize(..1 << bits)))
    };
    let addresses = (0..200).map(request).collect();
    rig.free(live.into_iter().flatten());
    addresses
}

#[test]
fn any_loop_comes_to_repeat_its_addresses_near_its_live_peak_with_no_driver_call() {
    for seed in 0..40 {
        let rig = Rig::new(CARD);
        let step = |_| (step(&rig, seed), rig.gpu.device_calls(DeviceCall::Map));
        let steps: Vec<_> = (0..20).map(step).collect();
        assert!(steps[5..].iter().all(|step| *step == steps[5]), "{seed}");
        assert!(share_in_use(&rig) >= 0.85, "{seed}: {}", share_in_use(&rig));
    }
}

#[test]
fn driver_calls_die_out_in_a_loop_that_keeps_a_scalar_from_each_step() {
    for seed in 0..40 {
        let rig = Rig::new(CARD);
        let step = |_| {
            step(&rig, seed);
            rig.take(4);
            let small_pages = rig.heap().stats().small.reserved_pages.current;
            (small_pages as usize, rig.gpu.device_calls(DeviceCall::Map))
        };
        let steps: Vec<_> = (0..100).map(step).collect();
        // The scalars may come to need one more page.
        let (pages, maps) = (steps[99].0 - steps[20].0, steps[99].1 - steps[20].1);
        assert!(pages <= 1 && maps == pages, "{seed}: {steps:?}");
    }
}

#[test]
fn driver_calls_die_out_in_a_loop_of_many_small_blocks_and_then_large_ones() {
    // With survivors, each 50th small block lasts until the next step.
    for (count, has_survivors) in [(600, false), (3000, false), (3000, true)] {
        let (rig, mut survivors) = (Rig::new(CARD), Vec::new());
        let step = |_| {
            let small = Vec::from_iter((0..count).map(|_| rig.take(MIB)));
            rig.free(survivors.drain(..));
            for group in small.chunks(50) {
                let (kept, dropped) = group.split_at(usize::from(has_survivors));
                survivors.extend(kept);
                rig.free(dropped.to_vec());
            }
            rig.free([500 * MIB; 8].map(|size| rig.take(size)));
            rig.gpu.device_calls(DeviceCall::Map)
        };
        let maps: Vec<_> = (0..16).map(step).collect();
        assert_eq!(maps[10], maps[15], "{count}: {maps:?}");
        // torch keeps the two sizes apart, and has as much.
        assert!(rig.reserved() <= (4000 + count + count / 50) * MIB);
    }
}

#[test]
fn a_pool_that_loads_or_grows_back_gets_large_pages() {
    let rig = Rig::new(CARD);
    let pages_for = |size, with_frees: bool| {
        let before = rig.gpu.device_calls(DeviceCall::CreatePage);
        let take = |_| {
            rig.free(with_frees.then(|| rig.take(size)));
            rig.take(size)
        };
        rig.free(Vec::from_iter((0..3000 * MIB / size).map(take)));
        rig.ends_empty();
        rig.gpu.device_calls(DeviceCall::CreatePage) - before
    };
    // torch's expandable segments would make 150.
    assert!(pages_for(30 * MIB, false) < 150);
    let pages = [(); 2].map(|()| pages_for(3 * MIB, true));
    assert!(pages[1] < 150, "{pages:?}");
}

#[test]
fn survivors_in_the_pages_of_a_large_block_keep_about_as_much_as_in_expandable_segments() {
    let rig = Rig::new(CARD);
    rig.free([rig.take(2 << 30)]);
    let blocks = [[52 * MIB, 12 * MIB]; 32].map(|pair| pair.map(|size| rig.take(size)));
    rig.free(blocks.map(|[dropped, _]| dropped));
    rig.heap().trim().unwrap();
    // There they keep 920 MiB, and with pages of 64 MiB all 2,048.
    assert!(rig.reserved() <= 1024 * MIB, "{}", rig.reserved() / MIB);
}

#[test]
fn a_small_block_keeps_no_large_page() {
    let rig = Rig::new(CARD);
    let (large, small) = (rig.take(8 << 30), rig.take(8));
    rig.free([large]);
    assert_eq!(
        (rig.heap().trim().unwrap(), rig.reserved()),
        (8 << 30, 2 * MIB)
    );
    rig.free([small]);
    rig.ends_empty();
}

#[test]
fn small_survivors_keep_one_large_page_at_most_however_many_were_idle() {
    // The stream is busy or not, and the card has room or not.
    for (is_busy, card) in [(false, CARD), (false, 4 << 30), (true, 4 << 30)] {
        let rig = Rig::new(card);
        rig.finish_stream_pool();
        let large = [510 * MIB; 8].map(|size| rig.take(size));
        if is_busy {
            touch(&rig.stream, large[0]);
        }
        rig.free(large);
        let small = Vec::from_iter((0..3200).map(|_| rig.take(MIB)));
        rig.free(small.chunks(32).flat_map(|all| all[1..].to_vec()));
        rig.heap().trim().unwrap();
        // In torch each of the 100 keeps 2 MiB.
        assert!(rig.reserved() <= 232 * MIB, "{}", rig.reserved() / MIB);
    }
}

#[test]
fn tensors_that_were_loaded_together_keep_no_more_than_in_torchs_segments() {
    // Of each group the first `kept` stay. torch packs 4 MiB blocks in segments of 20 MiB.
    for (size, group, kept, in_torch) in [(12, 3, 1, 4800), (14, 2, 1, 5600), (4, 24, 3, 11_200)] {
        let rig = Rig::new(CARD);
        // The third time, the pool is known to grow back.
        for _ in 0..3 {
            let all = Vec::from_iter((0..400 * group).map(|_| rig.take(size * MIB)));
            rig.free(all.chunks(group).flat_map(|it| it[kept..].to_vec()));
            rig.heap().trim().unwrap();
            let reserved = rig.reserved() / MIB;
            assert!(reserved <= in_torch + in_torch / 100, "{size}: {reserved}");
            rig.free(all.chunks(group).flat_map(|it| it[..kept].to_vec()));
            rig.ends_empty();
        }
    }
}

#[test]
fn a_stream_that_may_be_destroyed_stitches_its_pages_and_gives_none_away() {
    let rig = Rig::new(CARD);
    let mut queue = crate::queue(&rig.stream);
    queue.lasting = false;
    let take = |size| rig.heap().allocate(size, queue).unwrap();
    let [first, _, second, _] = [8 * MIB; 4].map(take);
    rig.free([first, second]);
    rig.free([take(16 * MIB)]);
    assert_eq!(rig.reserved(), 32 * MIB);
    let other = rig.gpu.stream();
    rig.heap().allocate(16 * MIB, crate::queue(&other)).unwrap();
    assert_eq!(rig.reserved(), 48 * MIB);
}

#[test]
fn each_threads_own_stream_has_its_own_blocks() {
    let rig = Rig::new(CARD);
    let take_and_free = || {
        let stream = rig.gpu.stream();
        let (stream, lasting) = (stream.make_per_thread(), false);
        let block = rig
            .heap()
            .allocate(MIB, crate::ClientStream { stream, lasting })
            .unwrap();
        rig.free([block]);
        block
    };
    let elsewhere = std::thread::scope(|scope| scope.spawn(take_and_free).join().unwrap());
    assert_ne!(take_and_free(), elsewhere);
    assert_eq!(take_and_free(), take_and_free());
}

#[test]
fn a_fence_says_nothing_of_a_block_that_is_freed_after_it() {
    for is_recorded in [false, true] {
        let rig = Rig::new(CARD);
        let other = rig.gpu.stream();
        let take_on_other = |size| rig.heap().allocate(size, crate::queue(&other)).unwrap();
        let use_and_free = || {
            let block = rig.take(32 * MIB);
            touch(&rig.stream, block);
            if is_recorded {
                rig.heap()
                    .record_stream(block, crate::queue(&other))
                    .unwrap();
            }
            rig.free([block]);
        };
        use_and_free();
        take_on_other(8 * MIB);
        rig.stream.synchronize().unwrap();
        use_and_free();
        take_on_other(32 * MIB);
        assert_eq!(rig.reserved(), 72 * MIB);
    }
}

#[test]
fn a_page_that_stays_idle_passes_on_though_its_cache_is_busy() {
    let rig = Rig::new(CARD);
    let other = rig.gpu.stream();
    let take_on_other = |size| rig.heap().allocate(size, crate::queue(&other)).unwrap();
    let [busy, idle] = [32 * MIB; 2].map(|size| rig.take(size));
    touch(&rig.stream, idle);
    rig.free([idle]);
    take_on_other(8 * MIB);
    rig.stream.synchronize().unwrap();
    touch(&rig.stream, busy);
    rig.free([busy]);
    let maps = rig.gpu.device_calls(DeviceCall::Map);
    assert_eq!(take_on_other(32 * MIB), idle);
    assert_eq!(rig.gpu.device_calls(DeviceCall::Map), maps);
}

#[test]
fn a_medium_block_lies_in_the_same_place_whichever_large_ones_are_alive() {
    let rig = Rig::new(1 << 30);
    let mediums = [8 * MIB; 3].map(|size| rig.take(size));
    rig.free([rig.take(36 * MIB)]);
    rig.free(mediums);
    let alone = rig.take(3 * MIB);
    rig.free([alone]);
    // It leaves a range that fits better.
    let large = rig.take(32 * MIB);
    assert_eq!(rig.take(3 * MIB), alone);
    rig.free([large, alone]);
    rig.ends_empty();
}

#[test]
fn blocks_of_rising_size_that_are_kept_soon_have_no_padding() {
    const STEP: usize = 16 << 10;
    for kept_every in [1, 10] {
        let rig = Rig::new(16 << 30);
        let mut padded = 0;
        for n in 2048..2400 {
            rig.free([rig.take(n * STEP)]);
            if n % kept_every == 0 {
                rig.take((n + 1) * STEP);
            }
        }
        for segment in rig.heap().segments(None) {
            let inner = &segment.blocks[..segment.blocks.len() - 1];
            padded += (inner.iter().filter(|it| it.requested == 0 && it.len < MIB)).count();
        }
        assert!(padded < 16, "{padded} blocks have padding");
    }
}

#[test]
fn blocks_that_are_loaded_just_after_sizes_rose_fill_the_card() {
    const STEP: usize = 32 << 10;
    let rig = Rig::new(8 << 30);
    (1020..1026).for_each(|n| rig.free([rig.take(n * STEP)]));
    (0..254).for_each(|_| _ = rig.take(1026 * STEP));
}

#[test]
fn a_rise_past_a_power_of_two_ends_like_any_other() {
    const STEP: usize = 8 << 10;
    let rig = Rig::new(8 << 30);
    rig.free([rig.take(4 << 30)]);
    (2020..=2050)
        .step_by(6)
        .for_each(|n| rig.free([rig.take(n * STEP)]));
    let [first, second] = [2050 * STEP; 2].map(|size| rig.take(size));
    assert_eq!(second - first, 2050 * STEP);
}

#[test]
fn a_loop_on_two_streams_comes_to_make_no_driver_call() {
    for seed in 0..4 {
        let (rig, mut rng) = (Rig::new(8 << 30), fastrand::Rng::with_seed(seed));
        let streams = [rig.pooled_stream(), rig.pooled_stream()];
        let mut request = || (rng.usize(..24), rng.usize(..2), rng.usize(2..256) * MIB);
        let requests = [(); 80].map(|()| request());
        let step = || {
            let mut live = [None; 24];
            for (slot, stream, size) in requests {
                let block = rig.heap().allocate(size, crate::queue(&streams[stream]));
                rig.free(live[slot].replace(block.unwrap()));
            }
            rig.free(live.into_iter().flatten());
            (rig.heap().stats().maps, rig.gpu.calls(Call::RecordEvent))
        };
        let calls = Vec::from_iter((0..100).map(|_| step()));
        assert_eq!(calls[60], calls[99], "seed {seed}");
    }
}

#[test]
fn pages_that_went_back_and_forth_still_leave_a_stream_that_has_stopped() {
    let rig = Rig::new(CARD);
    let other = rig.pooled_stream();
    for _ in 0..100 {
        let block = rig.heap().allocate(64 * MIB, crate::queue(&other));
        rig.free([block.unwrap()]);
        rig.free([rig.take(64 * MIB)]);
    }
    assert_eq!(rig.reserved(), 128 * MIB);
    (0..200).for_each(|_| rig.free([rig.take(64 * MIB)]));
    let _both = [64 * MIB; 2].map(|size| rig.take(size));
    assert_eq!(rig.reserved(), 128 * MIB);
}
