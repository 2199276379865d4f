//! How little is reserved, and how rarely the driver is called.

use pinhold_cpu::DeviceCall;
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
fn a_growing_cache_wastes_little_and_seldom_moves_however_often_it_is_made() {
    // A block cache reserves twice the device, and valgrind has few addresses.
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

#[test]
fn driver_calls_die_out_in_any_loop() {
    for seed in 0..40 {
        let rig = Rig::new(CARD);
        let step = || {
            let (mut live, mut rng) = ([None; 30], fastrand::Rng::with_seed(seed));
            for _ in 0..200 {
                let (slot, bits) = (&mut live[rng.usize(..30)], rng.usize(16..28));
                rig.free(slot.take());
                *slot = Some(rig.take(1 + rng.usize(..1 << bits)));
            }
            rig.free(live.into_iter().flatten());
            // As a list of losses would.
            rig.take(4);
            rig.gpu.device_calls(DeviceCall::Map)
        };
        let maps: Vec<_> = (0..100).map(|_| step()).collect();
        assert_eq!(maps[20], maps[99], "{seed}: {maps:?}");
    }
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
fn no_page_moves_from_a_stream_that_may_be_destroyed() {
    let rig = Rig::new(CARD);
    let mut queue = crate::queue(&rig.stream);
    queue.lasting = false;
    let take = |size| rig.heap().allocate(size, queue).unwrap();
    let [first, _, second, _] = [8 * MIB; 4].map(take);
    rig.free([first, second]);
    take(16 * MIB);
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
    let rig = Rig::new(CARD);
    let other = rig.gpu.stream();
    let take_on_other = |size| rig.heap().allocate(size, crate::queue(&other)).unwrap();
    let use_and_free = || {
        let block = rig.take(32 * MIB);
        touch(&rig.stream, block);
        rig.free([block]);
    };
    use_and_free();
    take_on_other(8 * MIB);
    rig.stream.synchronize().unwrap();
    use_and_free();
    take_on_other(32 * MIB);
    assert_eq!(rig.reserved(), 72 * MIB);
}
