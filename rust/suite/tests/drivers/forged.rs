//! Safe code can give a driver any number as a handle or an address.

use pinhold_core::Driver;
use pinhold_core::driver::{Context, DeviceDriver, Event, GRANULE, PageHandle, StreamRef};
use pinhold_cpu::{CpuDriver, DeviceBuffer, Place};
use pinhold_cuda::CudaDriver;
use pinhold_os::{PageFile, Words};

#[test]
#[ignore = "needs a GPU"]
fn cuda_follows_no_handle_that_it_has_not_given() {
    let cuda = CudaDriver::open(false).unwrap().unwrap();
    let stream = cuda.resolve(StreamRef::default_of(0)).unwrap();
    let destroyed = cuda.create_event(stream.context()).unwrap();
    let copy = destroyed.0;
    cuda.destroy_event(destroyed);
    let simulated = CpuDriver::default().stream().as_ref();
    assert!(
        cuda.capture(simulated.in_context(stream.context()))
            .is_err()
    );
    let address = cuda.reserve_addresses(GRANULE).unwrap();
    for number in [copy, 0, 8, 1 << 20, usize::MAX] {
        let event = Event(number);
        assert!(cuda.record_event(&event, stream).is_err());
        assert!(cuda.event_done(&event).is_err());
        assert!(cuda.wait_event(stream, &event).is_err());
        assert!(cuda.record_context_event(0, &event).is_err());
        cuda.destroy_event(event);
        assert!(cuda.create_event(Context(number)).is_err());
        let forged = StreamRef::default_of(0).in_context(Context(number));
        assert!(cuda.capture(forged).is_err());
        assert!(
            cuda.map(&PageHandle(number as u64), address, GRANULE)
                .is_err()
        );
        assert!(cuda.release_page(PageHandle(number as u64)).is_err());
    }
    cuda.free_addresses(address, GRANULE).unwrap();
}

#[test]
fn the_simulator_keeps_a_registered_mapping() {
    let (gpu, out) = (CpuDriver::default(), DeviceBuffer::new(vec![0; 8]));
    let (stream, (file, all)) = (gpu.stream(), PageFile::sealed(GRANULE).unwrap());
    let mapping = file.map(&[all]).unwrap();
    gpu.register(&mapping).unwrap();
    let there = Place::Host(mapping.address());
    drop((mapping, file));
    let ones = Place::Device(DeviceBuffer::new(vec![1; 8]));
    stream.copy(there.clone(), ones, 8).unwrap();
    stream.copy(Place::Device(out.clone()), there, 8).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(*out.bytes(), [1; 8]);
}

#[test]
fn the_simulator_copies_neither_atomics_nor_a_range_that_wraps() {
    let gpu = CpuDriver::default();
    let (stream, (file, all)) = (gpu.stream(), PageFile::sealed(GRANULE).unwrap());
    let words = Words::<std::sync::atomic::AtomicU64>::map(&file, all).unwrap();
    gpu.register(words.mapping()).unwrap();
    for address in [words.mapping().address(), usize::MAX - 3, usize::MAX] {
        let from = Place::Device(DeviceBuffer::new(vec![1; 8]));
        assert!(stream.copy(Place::Host(address), from, 8).is_err());
    }
}
