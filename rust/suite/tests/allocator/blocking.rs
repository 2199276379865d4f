//! Figures are read at once, however long the driver's calls block.

use pinhold_core::{Covers, Detail};
use pinhold_suite::{Copier, CpuCopier, KIB};

use crate::open;

#[test]
fn figures_do_not_wait_for_an_event_to_be_recorded() {
    let (gpu, host) = open(None);
    let (copier, block) = (CpuCopier::on(&gpu), host.allocate(4 * KIB).unwrap());
    let covers = Covers::UntilFreeOnLastingStream;
    (host.record_stream(block.as_ptr() as usize, copier.stream(), covers)).unwrap();
    drop(block);
    gpu.while_blocked(|| {
        assert_eq!(host.stats().stream_held_bytes, 4 * KIB);
        assert_eq!(
            host.pools(Detail::Totals)[0].stats.stream_held_bytes,
            4 * KIB
        );
    });
    while host.stats().held_bytes() > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn figures_do_not_wait_for_memory_to_be_unpinned() {
    let (gpu, host) = open(None);
    let (copier, bytes) = (CpuCopier::on(&gpu), vec![7u8; 64 * KIB]);
    // SAFETY: the vector is its own keep-alive.
    let block =
        unsafe { host.register(bytes.as_ptr() as usize, bytes.len(), bytes, &mut || false) };
    copier.send(&block.unwrap());
    gpu.while_blocked(|| {
        copier.finish(1);
        assert_eq!(host.stats().held_bytes(), 0);
        assert_eq!(crate::reserved(&host), 64 * KIB);
        assert_eq!(host.pools(Detail::Blocks).len(), 1);
    });
    host.trim().unwrap();
    assert_eq!(gpu.live_objects().0, 0);
}
