//! What the core assumes of a driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pinhold_core::driver::{Capture, Relaxed, SeenNodes};
use pinhold_os::PageFile;
use pinhold_suite::{Copier, MIB, all_are};

use crate::eventually;

fn fill(address: usize, len: usize, value: u8) {
    // SAFETY: each caller has mapped the range.
    unsafe { (address as *mut u8).write_bytes(value, len) };
}

pub fn pinned_memory_can_be_copied<C: Copier>() {
    let (driver, [copier]) = C::open();
    for len in [4096, 2 * MIB] {
        let address = driver.allocate_pinned(len).unwrap();
        assert_eq!(address % 4096, 0);
        fill(address, len, 3);
        assert!(copier.upload(address, len));
        assert!(all_are(&copier.finish(len), 3));
        driver.free_pinned(address).unwrap();
    }
}

pub fn a_registration_is_made_and_undone_once<C: Copier>() {
    let (driver, [_copier]) = C::open();
    let file = PageFile::new().unwrap();
    let mapping = file.map(&[file.extend(MIB).unwrap()]).unwrap();
    driver.register(&mapping).unwrap();
    assert!(driver.register(&mapping).is_err());
    driver.unregister(&mapping).unwrap();
    assert!(driver.unregister(&mapping).is_err());
}

pub fn pages_that_are_pinned_aside_can_be_copied<C: Copier>() {
    let (driver, [copier]) = C::open();
    let (file, pages) = PageFile::sealed(2 * MIB).unwrap();
    let mapping = file.map(&[pages]).unwrap();
    driver.register_aside(&mapping).unwrap();
    assert!(driver.register(&mapping).is_err());
    fill(mapping.address(), 2 * MIB, 4);
    assert!(copier.upload(mapping.address(), 2 * MIB));
    assert!(all_are(&copier.finish(2 * MIB), 4));
    driver.unregister(&mapping).unwrap();
}

pub fn pages_can_be_registered_at_two_addresses<C: Copier>() {
    let (driver, [copier]) = C::open();
    let file = PageFile::new().unwrap();
    let (a, b) = (file.extend(2 * MIB).unwrap(), file.extend(2 * MIB).unwrap());
    let (old, new) = (file.map(&[a]).unwrap(), file.map(&[b, a]).unwrap());
    driver.register(&old).unwrap();
    driver.register(&new).unwrap();
    old.forget_residency();
    fill(new.address(), 4 * MIB, 5);
    assert!(copier.upload(old.address(), 2 * MIB));
    assert!(all_are(&copier.finish(2 * MIB), 5));
    driver.unregister(&old).unwrap();
    fill(new.address(), 4 * MIB, 6);
    assert!(copier.upload(new.address(), 4 * MIB));
    assert!(all_are(&copier.finish(4 * MIB), 6));
    driver.unregister(&new).unwrap();
}

pub fn a_copy_cannot_leave_its_registration<C: Copier>() {
    let (driver, [copier]) = C::open();
    let file = PageFile::new().unwrap();
    let mapping = file.map(&[file.extend(MIB).unwrap()]).unwrap();
    driver.register(&mapping).unwrap();
    assert!(!copier.upload(mapping.address() + MIB / 2, MIB));
    driver.unregister(&mapping).unwrap();
}

pub fn an_event_stands_for_the_work_before_it<C: Copier>() {
    let (driver, [copier]) = C::open();
    let (stream, address) = (
        driver.resolve(copier.stream()).unwrap(),
        driver.allocate_pinned(MIB).unwrap(),
    );
    let [early, late] = [(); 2].map(|()| driver.create_event(stream.context()).unwrap());
    driver.record_event(&early, stream).unwrap();
    copier.stall();
    assert!(copier.upload(address, MIB));
    driver.record_event(&late, stream).unwrap();
    eventually(|| driver.event_done(&early).unwrap());
    assert!(!driver.event_done(&late).unwrap());
    copier.finish(1);
    // A thread with no context can query too.
    assert!(std::thread::scope(|s| s
        .spawn(|| driver.event_done(&late).unwrap())
        .join()
        .unwrap()));
}

pub fn a_graph_is_gone_only_once_destroyed<C: Copier>() {
    let (driver, [copier]) = C::open();
    let (stream, address) = (
        driver.resolve(copier.stream()).unwrap(),
        driver.allocate_pinned(MIB).unwrap(),
    );
    let gone = Arc::new(AtomicBool::new(false));
    let watch = || {
        let gone = gone.clone();
        driver.on_graph_gone(stream, Box::new(move || gone.store(true, Ordering::SeqCst)))
    };
    assert!(watch().is_err());
    let graph = copier.capture(|| {
        assert!(matches!(driver.capture(stream), Ok(Capture::Active(_))));
        assert!(copier.upload(address, MIB));
        watch().unwrap();
    });
    assert_eq!(driver.capture(stream).unwrap(), Capture::None);
    copier.replay(graph.as_ref().unwrap());
    copier.finish(1);
    assert!(!gone.load(Ordering::SeqCst));
    drop(graph);
    eventually(|| gone.load(Ordering::SeqCst));
}

pub fn a_stream_of_an_invalidated_capture_is_still_the_same<C: Copier>() {
    let (driver, [copier, branch]) = C::open();
    let resolve = || [&copier, &branch].map(|it| driver.resolve(it.stream()).unwrap());
    let streams = resolve();
    let graph = copier.capture(|| {
        copier.fork(&branch, || {});
        copier.spoil();
        assert_eq!(resolve(), streams);
        let captures = streams.map(|stream| driver.capture(stream).unwrap());
        assert_eq!(captures, [Capture::Broken; 2]);
    });
    assert!(graph.is_none());
}

pub fn querying_a_captured_event_breaks_the_capture<C: Copier>() {
    let (driver, [copier]) = C::open();
    let stream = driver.resolve(copier.stream()).unwrap();
    let event = driver.create_event(stream.context()).unwrap();
    let graph = copier.capture(|| {
        let _relaxed = Relaxed::enter(&*driver);
        driver.record_event(&event, stream).unwrap();
        assert!(driver.event_done(&event).is_err());
        assert_eq!(driver.capture(stream).unwrap(), Capture::Broken);
    });
    assert!(graph.is_none());
}

pub fn only_a_relaxed_thread_may_query_during_a_capture<C: Copier>() {
    let (driver, [copier]) = C::open();
    let stream = driver.resolve(copier.stream()).unwrap();
    let event = driver.create_event(stream.context()).unwrap();
    driver.record_event(&event, stream).unwrap();
    let relaxed = copier.capture(|| {
        let _relaxed = Relaxed::enter(&*driver);
        driver.event_done(&event).unwrap();
    });
    assert!(relaxed.is_some());
    assert!(
        copier
            .capture(|| assert!(driver.event_done(&event).is_err()))
            .is_none()
    );
}

pub fn a_capture_shows_its_nodes_and_what_they_read<C: Copier>() {
    let (driver, [copier]) = C::open();
    let (stream, file) = (
        driver.resolve(copier.stream()).unwrap(),
        PageFile::new().unwrap(),
    );
    let mapping = file.map(&[file.extend(MIB).unwrap()]).unwrap();
    driver.register(&mapping).unwrap();
    let reads = [(7, 1), (4100, 200_000)].map(|(at, len)| {
        let start = mapping.address() + at;
        start..start + len
    });
    assert!(driver.captured_nodes(stream).is_err());
    let graph = copier.capture(|| {
        let mut seen = SeenNodes::new();
        for (count, read) in reads.into_iter().enumerate() {
            assert_eq!(driver.captured_reads(stream, &mut seen).unwrap(), []);
            assert_eq!(driver.captured_nodes(stream).unwrap(), count);
            assert!(copier.upload(read.start, read.len()));
            assert_eq!(driver.captured_reads(stream, &mut seen).unwrap(), [read]);
        }
    });
    assert!(graph.is_some());
    driver.unregister(&mapping).unwrap();
}

pub fn a_forked_stream_is_in_the_capture_until_it_ends<C: Copier>() {
    let (driver, [copier, branch]) = C::open();
    let state = |copier: &C| driver.capture(driver.resolve(copier.stream())?);
    let graph = copier.capture(|| {
        assert_eq!(state(&branch).unwrap(), Capture::None);
        copier.fork(&branch, || {});
        assert_eq!(state(&branch).unwrap(), state(&copier).unwrap());
    });
    assert!(graph.is_some());
    assert_eq!(state(&branch).unwrap(), Capture::None);
}
