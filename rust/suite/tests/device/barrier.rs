//! Short requests that order the streams on the GPU.

use pinhold_core::driver::Event;
use pinhold_core::{Driver, PoolId};
use pinhold_cpu::{Call, DeviceCall, SimulatedStream};
use pinhold_suite::{Listener, MIB, with_current_stream};

use crate::{Rig, queue, touch};

/// A device with memory that is idle in one stream's cache, behind work on another.
struct Scene {
    rig: Rig,
    taker: SimulatedStream,
    after_work: Event,
    _reader: SimulatedStream,
}

impl Scene {
    fn new(card: usize, is_recorded: bool) -> Self {
        let rig = Rig::new(card);
        let [reader, taker] = [(); 2].map(|()| rig.pooled_stream());
        let block = rig.take(60 * MIB);
        touch(&reader, block);
        let stream = rig.gpu.resolve(reader.as_ref()).unwrap();
        let after_work = rig.gpu.create_event(stream.context()).unwrap();
        rig.gpu.record_event(&after_work, stream).unwrap();
        if is_recorded {
            rig.heap().record_stream(block, queue(&reader)).unwrap();
        }
        rig.free([block]);
        Self {
            rig,
            taker,
            after_work,
            _reader: reader,
        }
    }

    /// Takes as much on a third stream, and returns whether that synchronized the device.
    fn take(&self) -> bool {
        let block = self.rig.heap().allocate(60 * MIB, queue(&self.taker));
        self.rig.free([block.unwrap()]);
        self.rig.gpu.device_calls(DeviceCall::DeviceSync) > 0
    }

    fn has_work_run(&self) -> bool {
        self.rig.gpu.event_done(&self.after_work).unwrap()
    }
}

#[test]
fn every_stream_waits_and_the_host_does_not() {
    for is_recorded in [false, true] {
        let scene = Scene::new(100 * MIB, is_recorded);
        let bystander = scene.rig.pooled_stream();
        scene.rig.finish_stream_pool();
        assert!(!scene.take() && !scene.has_work_run());
        assert_eq!(scene.rig.heap().stats().retries, 1);
        bystander.synchronize().unwrap();
        assert!(scene.has_work_run());
        scene.rig.gpu.destroy_event(Event(scene.after_work.0));
        scene.rig.ends_empty();
    }
}

#[test]
fn no_stream_waits_while_memory_is_not_short() {
    let scene = Scene::new(200 * MIB, false);
    scene.rig.finish_stream_pool();
    assert!(!scene.take());
    scene.taker.synchronize().unwrap();
    assert!(!scene.has_work_run());
    assert_eq!(scene.rig.heap().stats().retries, 0);
}

#[test]
fn the_device_is_synchronized_if_some_stream_cannot_wait() {
    assert!(Scene::new(100 * MIB, false).take());
    let scene = Scene::new(100 * MIB, false);
    scene.rig.finish_stream_pool();
    let _external = scene.rig.external_stream();
    assert!(scene.take());
}

#[test]
fn a_stream_or_a_peer_that_is_heard_of_later_finds_the_barrier_passed() {
    for is_peer in [false, true] {
        let scene = Scene::new(100 * MIB, false);
        scene.rig.finish_stream_pool();
        assert!(!scene.take());
        match is_peer {
            true => scene.rig.heap().grant_peer(1).unwrap(),
            false => _ = scene.rig.external_stream(),
        }
        assert!(scene.has_work_run());
    }
}

#[test]
fn no_stream_waits_once_a_capture_is_announced_on_a_peer() {
    for is_announced in [false, true] {
        let scene = Scene::new(100 * MIB, false);
        let (peer, origin) = (scene.rig.all.device(1).unwrap(), scene.rig.pooled_stream());
        scene.rig.finish_stream_pool();
        scene.rig.heap().grant_peer(1).unwrap();
        if is_announced {
            with_current_stream(origin.as_ref(), || peer.begin(PoolId(0, 1)));
        }
        // The announcing thread would start its capture before it made any request.
        let synchronized = std::thread::scope(|scope| scope.spawn(|| scene.take()).join());
        assert_eq!(synchronized.unwrap(), is_announced);
    }
}

#[test]
fn a_barrier_that_fails_orders_nothing() {
    let mut syncs = 0;
    for (is_recorded, after) in (0..12).flat_map(|after| [(false, after), (true, after)]) {
        let scene = Scene::new(100 * MIB, is_recorded);
        scene.rig.finish_stream_pool();
        scene.rig.gpu.fail(Call::RecordEvent, after, 1);
        syncs += usize::from(scene.take());
        scene.taker.synchronize().unwrap();
        assert!(scene.has_work_run());
    }
    assert!(syncs > 0);
}
