//! The collective hold, checked by the bytes that a stalled side stream delivers.

use pinhold_core::device::DeviceAllocator;
use pinhold_core::{Collective, Detail, Error, HostAllocator};
use pinhold_suite::{Copier, KIB, MIB, all_are};

use crate::{address, ends_empty, eventually, new, scribble};

const SIZE: usize = 4 * KIB;

fn holding(
    driver: std::sync::Arc<dyn pinhold_core::Driver>,
    side: &impl Copier,
    at: usize,
) -> Collective {
    let mut collective = Collective::default();
    collective.run_on(driver, side.stream()).unwrap();
    assert!(collective.hold(at).unwrap());
    collective
}

pub fn a_host_block_is_held_until_the_wait_and_its_event<C: Copier>() {
    let (driver, [main, side]) = C::open();
    let host = HostAllocator::new(driver.clone());
    for is_waited_for in [true, false] {
        let block = new(&host, SIZE, 7);
        side.stall();
        side.upload(address(&block), SIZE);
        let mut collective = holding(driver.clone(), &side, address(&block) + 9);
        assert!(!block.is_idle().unwrap());
        assert!(matches!(block.wait(&mut || false), Err(Error::InFlight)));
        assert_eq!(
            (host.stats().in_flight_bytes, host.stats().held_bytes()),
            (SIZE, 0)
        );
        drop(block);
        assert_eq!(host.stats().collective_held_bytes, SIZE);
        scribble(&host, SIZE);
        if is_waited_for {
            collective.wait_on(main.stream()).unwrap();
        }
        drop(collective);
        let stats = host.stats();
        assert_eq!((stats.in_flight_bytes, stats.stream_held_bytes), (0, SIZE));
        scribble(&host, SIZE);
        assert!(all_are(&side.finish(SIZE), 7));
        main.finish(0);
        ends_empty(&host);
    }
}

pub fn a_device_block_is_reused_at_once_only_on_the_stream_that_waited<C: Copier>() {
    let (driver, [main, side, other]) = C::open();
    let (host, all) = (
        HostAllocator::new(driver.clone()),
        DeviceAllocator::new(driver.clone()),
    );
    let (heap, [seven, junk, out]) = (
        all.device(0).unwrap(),
        [7, 0xEE, 0].map(|v| new(&host, SIZE, v)),
    );
    let filled = |copier: &C, from| {
        let block = heap.allocate(8 * MIB, copier.client_stream()).unwrap();
        copier.copy(block, address(from), SIZE);
        block
    };
    for waiter in [Some(&main), Some(&other), None] {
        let block = filled(&main, &seven);
        main.finish(0);
        side.stall();
        side.copy(address(&out), block, SIZE);
        let mut collective = holding(driver.clone(), &side, block);
        heap.free(block);
        let stats = heap.pools(Detail::Totals)[0].stats;
        assert_eq!(
            (stats.in_flight_bytes, stats.collective_held_bytes),
            (8 * MIB, 8 * MIB)
        );
        let mut later = vec![filled(&main, &junk)];
        waiter.inspect(|waiter| collective.wait_on(waiter.stream()).unwrap());
        drop(collective);

        later.extend([filled(&other, &junk), filled(&main, &junk)]);
        let is_its_own = waiter.is_some_and(|waiter| waiter.stream() == main.stream());
        assert_eq!(
            later.iter().position(|&b| b == block),
            is_its_own.then_some(2)
        );
        // A simulated stream runs when it is finished, so these come before the side stream.
        let copiers = if driver.name() == "cpu" {
            [&other, &main, &side]
        } else {
            [&side, &main, &other]
        };
        copiers.iter().for_each(|copier| drop(copier.finish(0)));
        assert!(pinhold_suite::holds(&out, 7));
        later
            .into_iter()
            .for_each(|block| assert!(heap.free(block)));
        heap.trim().unwrap();
        heap.check_invariants();
        assert_eq!(heap.reserved(), 0);
    }
}

pub fn a_graph_holds_the_host_block_of_a_captured_collective<C: Copier>() {
    let (driver, [main, side]) = C::open();
    let host = HostAllocator::new(driver.clone());
    let block = new(&host, SIZE, 7);
    let start = address(&block);
    let graph = main.capture(|| {
        let mut collective = None;
        main.fork(&side, || {
            side.upload(start, SIZE);
            collective = Some(holding(driver.clone(), &side, start));
        });
        drop(block);
        let mut collective = collective.unwrap();
        assert!(matches!(
            collective.wait(&mut || false),
            Err(Error::Capturing)
        ));
        collective.wait_on(main.stream()).unwrap();
    });
    assert_eq!(
        (host.stats().graph_held_bytes, host.find(start)),
        (SIZE, None)
    );
    scribble(&host, SIZE);
    main.replay(graph.as_ref().unwrap());
    main.finish(0);
    assert!(all_are(&side.finish(SIZE), 7));
    drop(graph);
    ends_empty(&host);
}

pub fn a_graph_holds_the_device_block_of_a_captured_collective<C: Copier>() {
    let (driver, [main, side]) = C::open();
    let all = DeviceAllocator::new(driver.clone());
    let heap = all.device(0).unwrap();
    let take = || heap.allocate(SIZE, main.client_stream()).unwrap();
    let held = || heap.pools(Detail::Totals)[0].stats.graph_held_bytes;
    // With no stream of its own, as for torch's work, only the wait shows the capture.
    for has_a_stream in [true, false] {
        let block = take();
        let graph = main.capture(|| {
            let mut collective = Collective::default();
            main.fork(&side, || {
                side.copy(block, block + SIZE / 2, 8);
                if has_a_stream {
                    collective.run_on(driver.clone(), side.stream()).unwrap();
                }
                assert!(collective.hold(block).unwrap());
            });
            assert!(heap.free(block));
            assert_eq!(held(), SIZE * usize::from(has_a_stream));
            collective.wait_on(main.stream()).unwrap();
        });
        let next = take();
        assert_eq!((next == block, held()), (false, SIZE));
        assert!(heap.free(next));
        drop(graph.unwrap());
        eventually(|| held() == 0);
        heap.check_invariants();
    }
}

pub fn an_eager_collective_that_is_dropped_in_a_capture_keeps_its_hold<C: Copier>() {
    let (driver, [side]) = C::open();
    let host = HostAllocator::new(driver.clone());
    let block = new(&host, SIZE, 7);
    side.stall();
    side.upload(address(&block), SIZE);
    let collective = holding(driver, &side, address(&block));
    drop(block);
    drop(side.capture(|| drop(collective)).unwrap());
    assert_eq!(host.stats().collective_held_bytes, SIZE);
    scribble(&host, SIZE);
    assert!(all_are(&side.finish(SIZE), 7));
    // Another test's thread may be looking at it.
    eventually(|| host.trim().is_ok() && host.stats().held_bytes() == 0);
    ends_empty(&host);
}
