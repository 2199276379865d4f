//! A random program that does the least that [`Stock`] asks for, and checks what it reads.

use std::sync::Arc;

use pinhold_core::device::{ClientStream, Heap};
use pinhold_core::driver::Event;
use pinhold_core::{Allocation, Driver, HostAllocator, PoolId};
use pinhold_cpu::{DeviceBuffer, Graph, Place, SimulatedStream};
use pinhold_suite::{CurrentStream, KIB, MIB, with_current_stream};

use super::stock::{Cache, Stock};
use crate::{NoHooks, Rig};

/// A block has its stamp at its start and at each multiple of this, so that blocks which share
/// bytes overwrite each other's.
const STRIDE: usize = 256 * KIB;
const STAMP: usize = size_of::<u64>();
const MOST_STAMPS: usize = 4096;
const MOST_LIVE: usize = 10;

/// The streams that allocate come first. The others only read and write.
pub const STREAMS: usize = 5;
const ALLOCATING: usize = 3;

struct Tensor {
    address: usize,
    size: usize,
    stamp: usize,
    cache: Cache,
    written: Event,
}

pub struct Program<'a> {
    rig: &'a Rig,
    streams: &'a [(SimulatedStream, ClientStream); STREAMS],
    rng: fastrand::Rng,
    /// If false, the program leaves out the waits that stock torch needs.
    is_correct: bool,
    stock: Stock<Event>,
    /// Pinned, with the number `n` as its word `n`.
    stamps: Allocation,
    last_stamp: usize,
    tensors: Vec<Tensor>,
    mem_pool: Option<PoolId>,
    pub paged_pools: usize,
    last_pool: u64,
    reads: Vec<(DeviceBuffer, usize)>,
}

fn stamped_addresses(address: usize, size: usize) -> impl Iterator<Item = usize> {
    let aligned = (address.next_multiple_of(STRIDE)..address + size - STAMP).step_by(STRIDE);
    aligned.chain([address])
}

impl<'a> Program<'a> {
    pub fn new(
        rig: &'a Rig,
        streams: &'a [(SimulatedStream, ClientStream); STREAMS],
        seed: u64,
        is_correct: bool,
    ) -> Self {
        let host = HostAllocator::new(Arc::new(rig.gpu.clone()));
        let stamps = host.allocate(MOST_STAMPS * STAMP).unwrap();
        for n in 0..MOST_STAMPS {
            // SAFETY: the allocation is aligned, and has that many words.
            unsafe { stamps.as_ptr().cast::<u64>().add(n).write(n as u64) };
        }
        Self {
            rig,
            streams,
            rng: fastrand::Rng::with_seed(seed),
            is_correct,
            stock: Stock::new(),
            stamps,
            last_stamp: 0,
            tensors: Vec::new(),
            mem_pool: None,
            paged_pools: 0,
            last_pool: 0,
            reads: Vec::new(),
        }
    }

    /// Returns how many reads were wrong or failed, and how many there were.
    pub fn run(&mut self, steps: usize) -> (usize, usize) {
        for _ in 0..steps {
            let stream = self.rng.usize(..STREAMS);
            match self.rng.u8(..100) {
                _ if self.tensors.len() > MOST_LIVE => self.read_and_free(),
                0..35 => self.allocate(PoolId::DEFAULT),
                35..65 => self.read_and_free(),
                65..70 => self.use_mem_pool(),
                70..72 => self.drop_mem_pool(),
                72..77 => self.replay_and_drop_a_graph(),
                77 => _ = self.heap().trim().unwrap(),
                78..80 => (0..STREAMS).for_each(|stream| self.synchronize(stream)),
                _ => self.synchronize(stream),
            }
        }
        (0..STREAMS).for_each(|stream| self.synchronize(stream));
        let is_wrong = |(out, stamp): &&(DeviceBuffer, usize)| *out.bytes() != stamp.to_ne_bytes();
        (self.reads.iter().filter(is_wrong).count(), self.reads.len())
    }

    fn heap(&self) -> &'a Heap {
        self.rig.heap()
    }

    /// A copy of unmapped memory fails here, and then shows as a wrong read.
    fn synchronize(&self, stream: usize) {
        let _ = self.streams[stream].0.synchronize();
    }

    fn record_event(&self, stream: usize) -> Event {
        let gpu = &self.rig.gpu;
        let stream = gpu.resolve(self.streams[stream].1.stream).unwrap();
        let event = gpu.create_event(stream.context()).unwrap();
        gpu.record_event(&event, stream).unwrap();
        event
    }

    fn wait_event(&self, stream: usize, event: &Event) {
        let gpu = &self.rig.gpu;
        let stream = gpu.resolve(self.streams[stream].1.stream).unwrap();
        gpu.wait_event(stream, event).unwrap();
    }

    fn size(&mut self) -> usize {
        match self.rng.u8(..10) {
            0..4 => self.rng.usize(STRIDE..=MIB),
            4 => MIB + self.rng.usize(..2),
            _ => self.rng.usize(MIB..12 * MIB),
        }
    }

    fn write(&mut self, stream: usize, address: usize, size: usize) -> usize {
        self.last_stamp += 1;
        let from = Place::Host(self.stamps.as_ptr() as usize + self.last_stamp * STAMP);
        for to in stamped_addresses(address, size).map(Place::Host) {
            let copied = self.streams[stream].0.copy(to, from.clone(), STAMP);
            copied.unwrap();
        }
        self.last_stamp
    }

    /// The first write may be on any stream, and does not wait for the block's own.
    fn allocate(&mut self, pool: PoolId) {
        let (stream, size) = (self.rng.usize(..ALLOCATING), self.size());
        let Ok(address) = self.heap().allocate_in(pool, size, self.streams[stream].1) else {
            return;
        };
        let cache = Cache::of(pool, stream, size);
        let writer = *self.rng.choice(&[stream, STREAMS - 1]).unwrap();
        for event in self.stock.earlier_uses(cache).filter(|_| self.is_correct) {
            self.wait_event(writer, event);
        }
        let stamp = self.write(writer, address, size);
        let written = self.record_event(writer);
        self.tensors.push(Tensor {
            address,
            size,
            stamp,
            cache,
            written,
        });
    }

    fn read_and_free(&mut self) {
        let Some(index) = self.rng.choice(0..self.tensors.len()) else {
            return;
        };
        let (tensor, reader) = (self.tensors.swap_remove(index), self.rng.usize(..STREAMS));
        let (stream, queue) = &self.streams[reader];
        self.wait_event(reader, &tensor.written);
        for from in stamped_addresses(tensor.address, tensor.size).map(Place::Host) {
            let out = DeviceBuffer::new(vec![0; STAMP]);
            (stream.copy(Place::Device(out.clone()), from, STAMP)).unwrap();
            self.reads.push((out, tensor.stamp));
        }
        if reader != tensor.cache.stream && self.rng.u8(..4) == 0 {
            assert!(self.heap().record_stream(tensor.address, *queue).unwrap());
        } else {
            (self.stock).free(tensor.cache, reader, self.record_event(reader));
        }
        self.rig.free([tensor.address]);
    }

    fn new_pool(&mut self) -> PoolId {
        self.last_pool += 1;
        PoolId(0, self.last_pool)
    }

    fn use_mem_pool(&mut self) {
        let pool = self.mem_pool.unwrap_or_else(|| {
            let pool = self.new_pool();
            self.heap().open_pool(pool, Arc::new(NoHooks));
            if self.rng.bool() {
                // After so much has been freed, it turns to pages.
                let untouched = |_| self.heap().allocate_in(pool, MIB, self.streams[0].1).ok();
                self.rig.free((0..64).filter_map(untouched));
            }
            pool
        });
        self.mem_pool = Some(pool);
        (0..self.rng.usize(1..4)).for_each(|_| self.allocate(pool));
    }

    /// Its tensors outlive it.
    fn drop_mem_pool(&mut self) {
        if let Some(pool) = self.mem_pool.take() {
            let segments = self.heap().segments(Some(pool));
            self.paged_pools += usize::from(segments.iter().any(|it| it.paged));
            assert!(self.heap().release_pool(pool));
            self.heap().trim_where(|other| other == pool).unwrap();
        }
    }

    /// The graph's output outlives it, and is read and freed like any other tensor.
    fn replay_and_drop_a_graph(&mut self) {
        let (pool, origin, size) = (self.new_pool(), self.rng.usize(..ALLOCATING), self.size());
        // As `torch.cuda.graph` does, and `capture_begin` does not.
        if self.rng.bool() {
            self.heap().trim_for_capture(pool).unwrap();
        }
        let (graph, output) = self.capture(pool, origin, size);
        if let Some((address, stamp)) = output {
            let replayer = self.rng.usize(..STREAMS);
            self.streams[replayer].0.launch(&graph).unwrap();
            self.tensors.push(Tensor {
                address,
                size,
                stamp,
                cache: Cache::of(pool, origin, size),
                written: self.record_event(replayer),
            });
        }
        assert!(self.heap().release_pool(pool));
    }

    /// A graph that writes one output, with that one's address and stamp if there was memory.
    fn capture(
        &mut self,
        pool: PoolId,
        origin: usize,
        size: usize,
    ) -> (Graph, Option<(usize, usize)>) {
        let (heap, (stream, queue)) = (self.heap(), &self.streams[origin]);
        with_current_stream(queue.stream, || {
            heap.begin_pool(pool, Box::new(CurrentStream)).unwrap();
            let graph = stream.begin_capture().unwrap();
            let output = heap.allocate(size, *queue).ok();
            let output = output.map(|address| (address, self.write(origin, address, size)));
            graph.end_capture().unwrap();
            assert!(heap.end_pool(pool));
            (graph, output)
        })
    }
}
