//! Shared allocations. The tests of real processes are in Python.

use pinhold_core::{Allocation, Error, HostAllocator, SharedBlock};
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, all_are, filled};

use crate::{many, open, reserved};

fn shared(host: &HostAllocator, size: usize, value: u8) -> Allocation {
    filled(host.allocate_shared(size, &mut || false).unwrap(), value)
}

fn open_elsewhere(block: &Allocation) -> SharedBlock {
    SharedBlock::open(&block.ipc_handle(&mut || false).unwrap().unwrap()).unwrap()
}

fn has(opened: &SharedBlock, len: usize, value: u8) -> bool {
    // SAFETY: an opened block maps its bytes, and nothing writes them meanwhile.
    let bytes = unsafe { std::slice::from_raw_parts(opened.bytes().start as *const u8, len) };
    opened.bytes().len() == len && all_are(bytes, value)
}

#[test]
fn another_process_holds_a_block_of_any_size() {
    for size in [0, 1, 300, 4 * KIB, 3 * MIB] {
        let (_, host) = open(None);
        let opened = open_elsewhere(&shared(&host, size, 1));
        let others = many(&host, 9, size).into_iter().map(|b| filled(b, 0xEE));
        drop(others.collect::<Vec<_>>());
        host.trim().unwrap();
        assert!(host.stats().peer_held_bytes >= size.max(1) && has(&opened, size, 1));
        host.check_invariants();
        drop(opened);
        host.trim().unwrap();
        assert_eq!(reserved(&host), 0);
    }
}

#[test]
fn a_block_that_was_never_sent_or_has_come_back_is_reused_with_no_growth() {
    let (_, host) = open(None);
    for _ in 0..20 {
        drop(shared(&host, 4 * MIB, 1));
        drop(open_elsewhere(&shared(&host, 4 * MIB, 2)));
    }
    assert_eq!(host.stats().driver_allocations, 1);
}

#[test]
fn a_block_across_joined_segments_opens_in_one_piece() {
    let (_, host) = open(None);
    drop(many(&host, 3, 2 * MIB));
    let block = shared(&host, 6 * MIB, 0);
    assert_eq!(reserved(&host), 6 * MIB);
    let opened = open_elsewhere(&block);
    for part in 0..3 {
        let offset = 2 * MIB * part;
        // SAFETY: the offset is inside both.
        unsafe {
            block.as_ptr().add(offset).write_volatile(part as u8 + 1);
            let seen = ((opened.bytes().start + offset) as *const u8).read_volatile();
            assert_eq!(seen, part as u8 + 1);
        }
    }
}

#[test]
fn an_ipc_handle_waits_for_recorded_work() {
    let (gpu, host) = open(None);
    let (copier, source, block) = (
        CpuCopier::on(&gpu),
        shared(&host, KIB, 5),
        shared(&host, KIB, 0),
    );
    copier.copy(block.as_ptr() as usize, source.as_ptr() as usize, KIB);
    block.record_stream(copier.stream()).unwrap();
    assert!(has(&open_elsewhere(&block), KIB, 5));
}

#[test]
fn an_opened_block_outlasts_its_allocator_and_counts_against_its_limit() {
    let (_, host) = open(Some(4 * MIB));
    let opened = open_elsewhere(&shared(&host, 4 * MIB, 3));
    assert!(matches!(host.allocate(KIB), Err(Error::OutOfMemory(_))));
    drop(host);
    assert!(has(&opened, 4 * MIB, 3));
}

#[test]
fn memory_from_the_drivers_own_allocator_is_refused_and_given_back() {
    let (gpu, host) = open(None);
    gpu.fail(Call::Register, 0, usize::MAX);
    let refusal = host.allocate_shared(MIB, &mut || false).unwrap_err();
    assert!(refusal.to_string().contains("cannot be shared"));
    assert_eq!(host.stats().requested_bytes, 0);
}

#[test]
fn a_named_pool_at_its_limit_notices_what_has_come_back() {
    let (_, host) = open(None);
    let pool = host.create_pool("a", Some(3 * MIB)).unwrap();
    let _scope = pool.enter().unwrap();
    let opened = open_elsewhere(&shared(&host, 2 * MIB, 1));
    assert!(matches!(host.allocate(2 * MIB), Err(Error::OutOfMemory(_))));
    assert_eq!(pool.stats().peer_held_bytes, 2 * MIB);
    drop(opened);
    assert!(host.allocate(2 * MIB).is_ok());
}
