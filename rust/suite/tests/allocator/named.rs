//! Named pools.

use pinhold_core::{Allocation, Detail, Error, Hold, HostAllocator, Pool, Shortage};
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, all_are, filled, holds};

use crate::{open, reserved};

fn from(host: &HostAllocator, pool: &Pool, size: usize) -> Result<Allocation, Error> {
    let _scope = pool.enter()?;
    let block = host.allocate(size);
    host.check_invariants();
    block
}

fn kept(pool: &Pool) -> usize {
    pool.stats().reserved_bytes.current as usize
}

#[test]
fn the_innermost_scope_of_this_thread_and_allocator_wins() {
    let ((_, host), (_, other)) = (open(None), open(None));
    let [a, b] = ["a", "b"].map(|name| host.create_pool(name, None).unwrap());
    let unrelated = other.create_pool("a", None).unwrap();
    let mut blocks = Vec::new();
    let mut allocate = |size| blocks.push(host.allocate(size).unwrap());
    let outer = a.enter().unwrap();
    let (inner, _unrelated) = (b.enter().unwrap(), unrelated.enter().unwrap());
    allocate(1);
    let again = a.enter().unwrap();
    allocate(10);
    std::thread::scope(|scope| drop(scope.spawn(|| allocate(100))));
    drop((again, inner));
    allocate(1000);
    std::thread::spawn(move || drop(outer)).join().unwrap();
    allocate(10_000);
    let pools = host.pools(Detail::Totals);
    let figures = pools.iter().map(|p| (&*p.name, p.stats.requested_bytes));
    assert!(figures.eq([("default", 10_100), ("a", 1010), ("b", 1)]));
    assert_eq!(host.stats().requested_bytes, 11_111);
}

#[test]
fn a_pool_keeps_its_freed_blocks_for_itself_until_trimmed() {
    let (_, host) = open(None);
    let pool = host.create_pool("pool", None).unwrap();
    let first = from(&host, &pool, 4 * MIB).unwrap().as_ptr();
    drop(host.allocate(4 * MIB));
    let halves = [(); 2].map(|()| from(&host, &pool, 2 * MIB).unwrap());
    assert_eq!((halves[0].as_ptr(), reserved(&host)), (first, 8 * MIB));
    assert_eq!(
        (pool.trim().unwrap(), pool.stats().driver_allocations),
        (0, 1)
    );
    drop(halves);
    // The default pool's idle segment stays.
    assert_eq!((pool.trim().unwrap(), reserved(&host)), (4 * MIB, 4 * MIB));
    assert_eq!(pool.stats().reserved_bytes.peak as usize, 4 * MIB);
    drop(from(&host, &pool, MIB));
    assert_eq!((host.trim().unwrap(), kept(&pool)), (4 * MIB, 0));
}

#[test]
fn sizes_that_outgrow_a_pools_ranges_waste_nothing() {
    let (_, host) = open(None);
    let pool = host.create_pool("pool", None).unwrap();
    (1..=16).for_each(|n| drop(from(&host, &pool, 2 * n * MIB).unwrap()));
    assert_eq!(kept(&pool), 32 * MIB);
    assert!(reserved(&host) <= 36 * MIB);
}

#[test]
fn a_pools_limit_waits_for_its_copies_and_then_refuses() {
    let (gpu, host) = open(None);
    let (pool, copier) = (
        host.create_pool("small", Some(MIB)).unwrap(),
        CpuCopier::on(&gpu),
    );
    copier.send(&filled(from(&host, &pool, MIB).unwrap(), 1));
    assert_eq!(pool.stats().stream_held_bytes, MIB);
    let _next = filled(from(&host, &pool, MIB - 4 * KIB).unwrap(), 2);
    assert!(all_are(&copier.finish(MIB), 1));
    for size in [8 * KIB, usize::MAX] {
        let Err(Error::OutOfMemory(error)) = from(&host, &pool, size) else {
            panic!("the limit was passed");
        };
        assert!(matches!(&error.cause, Shortage::PoolLimit(name) if name == "small"));
        assert_eq!((error.owned, error.limit), (MIB - 4 * KIB, Some(MIB)));
    }
    host.allocate(8 * MIB).unwrap();
    pool.set_limit(Some(KIB)).unwrap();
    assert_eq!(kept(&pool), MIB - 4 * KIB);
    from(&host, &pool, 1).unwrap_err();
}

#[test]
fn threads_never_take_a_pool_past_its_limit() {
    let (_, host) = open(None);
    let pool = host.create_pool("shared", Some(6 * MIB)).unwrap();
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (host, pool, mut rng) = (&host, &pool, fastrand::Rng::with_seed(seed.into()));
            scope.spawn(move || {
                let _scope = pool.enter().unwrap();
                for _ in 0..300 {
                    if let Ok(block) = host.allocate(rng.usize(..3 * MIB)) {
                        assert!(holds(&filled(block, seed), seed));
                    }
                    if rng.u8(..20) == 0 {
                        pool.trim().unwrap();
                    }
                }
            });
        }
    });
    host.check_invariants();
    assert!((MIB..=6 * MIB).contains(&(pool.stats().reserved_bytes.peak as usize)));
}

#[test]
fn the_allocators_limit_covers_its_pools_and_takes_their_idle_memory() {
    let (gpu, host) = open(Some(4 * MIB));
    let (pool, copier) = (host.create_pool("pool", None).unwrap(), CpuCopier::on(&gpu));
    let block = from(&host, &pool, 4 * MIB).unwrap();
    host.allocate(1).unwrap_err();
    from(&host, &pool, 1).unwrap_err();
    copier.send(&block);
    drop(block);
    host.allocate(4 * MIB).unwrap();
    assert_eq!(kept(&pool), 0);
}

#[test]
fn a_refused_pin_costs_a_pool_none_of_its_limit() {
    let (gpu, host) = open(None);
    let pool = host.create_pool("pool", Some(2 * MIB)).unwrap();
    let calls = [Call::Register, Call::AllocatePinned];
    calls.iter().for_each(|&call| gpu.fail(call, 0, usize::MAX));
    from(&host, &pool, 2 * MIB).unwrap_err();
    calls.iter().for_each(|&call| gpu.fail(call, 0, 0));
    from(&host, &pool, 2 * MIB).unwrap();
}

#[test]
fn a_closed_pool_keeps_its_blocks_valid_and_goes_with_the_last() {
    let (gpu, host) = open(None);
    let (pool, copier) = (host.create_pool("pool", None).unwrap(), CpuCopier::on(&gpu));
    let block = filled(from(&host, &pool, MIB).unwrap(), 1);
    assert!(matches!(
        host.create_pool("pool", None),
        Err(Error::PoolNameTaken(_))
    ));
    let scope = pool.enter().unwrap();
    pool.close().unwrap();
    pool.close().unwrap();
    assert!(matches!(host.allocate(1), Err(Error::PoolClosed(_))));
    assert!(matches!(pool.enter(), Err(Error::PoolClosed(_))));
    drop((scope, host.create_pool("pool", None).unwrap()));

    copier.send(&block);
    drop(block);
    let closed = host.pools(Detail::Blocks).remove(1);
    assert_eq!(
        (closed.use_count, &*closed.blocks[0].holds),
        (0, &[Hold::Stream][..])
    );
    drop(filled(host.allocate(MIB).unwrap(), 2));
    assert!(all_are(&copier.finish(MIB), 1));
    assert_eq!(host.pools(Detail::Totals).len(), 1);
}

#[test]
fn a_pool_and_its_allocator_go_in_either_order() {
    let (gpu, host) = open(None);
    let pool = host.create_pool("pool", None).unwrap();
    drop(from(&host, &pool, MIB));
    let block = filled(from(&host, &pool, KIB).unwrap(), 1);
    drop(host);
    assert!(holds(&block, 1));
    drop(block);
    assert_eq!((gpu.live_objects(), pool.trim().unwrap()), ((0, 0), 0));
}
