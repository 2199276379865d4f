//! Seeded stress: threads allocate, copy, trade and free, and read back every byte.

use std::sync::Mutex;

use pinhold_core::{Allocation, Covers, HostAllocator};
use pinhold_suite::{Lane, MIB, all_are, filled, holds};

const STEPS: usize = 3000;
const KEPT: usize = 24;

fn work(host: &HostAllocator, lane: &impl Lane, mailbox: &Mutex<Vec<(Allocation, u8)>>, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut mine: Vec<(Allocation, u8)> = Vec::new();
    let mut last_sent = None;
    for _ in 0..STEPS {
        // A set of few sizes makes caches hit, and the rest make the arena split and join.
        let size = if rng.bool() {
            256 << rng.u32(..4)
        } else {
            2f64.powf(rng.f64() * 21.5) as usize
        };
        let value = rng.u8(..);
        mine.push((filled(host.allocate(size).unwrap(), value), value));
        if mine.len() < KEPT {
            continue;
        }
        let (block, value) = mine.swap_remove(rng.usize(..KEPT));
        assert!(holds(&block, value));
        match rng.u8(..100) {
            0..20 => {
                let address = block.as_ptr() as usize;
                assert!(lane.upload(address, block.size()));
                let covers = [
                    Covers::Queued,
                    Covers::UntilFree,
                    Covers::UntilFreeOnLastingStream,
                ][rng.usize(..3)];
                assert!(
                    host.record_stream(address + block.size() / 2, lane.stream(), covers)
                        .unwrap()
                );
                last_sent = Some((block.size(), value));
            }
            20..30 => {
                if let Some((size, value)) = last_sent.take() {
                    assert!(all_are(&lane.finish(size), value));
                }
            }
            30..60 => {
                let mut mailbox = mailbox.lock().unwrap();
                mailbox.push((block, value));
                let (block, value) = if mailbox.len() > 8 {
                    mailbox.remove(0)
                } else {
                    continue;
                };
                drop(mailbox);
                assert!(holds(&block, value));
            }
            60 => drop(host.trim().unwrap()),
            61 => drop(host.stats()),
            _ => {}
        }
    }
    lane.finish(1);
}

pub fn threads_never_see_each_others_bytes<L: Lane + Sync>() {
    let (driver, lanes) = L::open::<6>();
    let host = HostAllocator::new(driver);
    host.set_limit(Some(256 * MIB)).unwrap();
    let mailbox = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for (seed, lane) in (0..).zip(&lanes) {
            let (host, mailbox) = (&host, &mailbox);
            scope.spawn(move || work(host, lane, mailbox, seed));
        }
    });
    drop(mailbox);
    host.trim().unwrap();
    host.check_invariants();
    let stats = host.stats();
    assert_eq!(
        (
            stats.requested_bytes,
            stats.active_bytes.current,
            stats.reserved_bytes.current
        ),
        (0, 0, 0)
    );
    assert!(stats.reserved_bytes.peak as usize <= 256 * MIB);
}
