//! Seeded stress: threads allocate, copy, capture, trade and free, and read back every byte.

use std::sync::{Mutex, RwLock};

use fastrand::Rng;
use pinhold_core::device::DeviceAllocator;
use pinhold_core::{Allocation, Covers, Error, HostAllocator, Pool};

use crate::{Copier, MIB, SLOT_BYTES, all_are, filled, holds};

/// How many blocks a thread keeps, of each of the two kinds of step.
const KEPT: usize = 24;
/// Less than the threads would take, so that requests wait, release and are refused.
const LIMIT: usize = 16 * MIB;
const REPEATED_LARGE: usize = MIB / 4;
const COVERS: [Covers; 3] = [
    Covers::Queued,
    Covers::UntilFree,
    Covers::UntilFreeOnLastingStream,
];

/// A block, and the value of its every byte.
type Filled = (Allocation, u8);

/// Allocators that `N` threads work on, for any number of rounds.
pub struct Soak<C, const N: usize> {
    /// It is never trimmed, so that creeping fragmentation would show.
    pub steady: HostAllocator,
    trimmed: HostAllocator,
    pool: Pool,
    device: DeviceAllocator,
    copiers: [C; N],
    mailbox: Mutex<Vec<Filled>>,
    /// Waiting for the GPU, or growing on the device, would break an unannounced capture.
    no_capture: RwLock<()>,
}

struct Worker<'a, C: Copier, const N: usize> {
    soak: &'a Soak<C, N>,
    copier: &'a C,
    rng: Rng,
    /// The size and value of the last copy to the copier's buffer.
    sent: Option<(usize, u8)>,
    /// The same for a graph's copy to the first slot.
    captured: Option<(C::Graph, usize, u8)>,
    /// And for a device block, after its address.
    stored: Option<(usize, usize, u8)>,
}

impl<C: Copier + Sync, const N: usize> Soak<C, N> {
    /// Fresh allocators on a GPU of their own.
    pub fn open() -> Self {
        let (driver, copiers) = C::open();
        let trimmed = HostAllocator::new(driver.clone());
        trimmed.set_limit(Some(LIMIT)).unwrap();
        Self {
            steady: HostAllocator::new(driver.clone()),
            pool: trimmed.create_pool("soak", None).unwrap(),
            trimmed,
            device: DeviceAllocator::new(driver),
            copiers,
            mailbox: Mutex::default(),
            no_capture: RwLock::default(),
        }
    }

    /// Has `N` new threads each allocate, fill, check and free `blocks` blocks. One in `every` has
    /// any size up to 3 MiB and may meet the GPU or another thread. The rest are small.
    pub fn round(&self, seed: u64, blocks: usize, every: usize) {
        let mut seeds = Rng::with_seed(seed);
        std::thread::scope(|scope| {
            let threads = self.copiers.each_ref().map(|copier| {
                let rng = seeds.fork();
                scope.spawn(move || Worker::new(self, copier, rng).run(blocks, every))
            });
            // Only a join waits for a thread's cache to go.
            threads.into_iter().for_each(|each| each.join().unwrap());
        });
        self.steady.check_invariants();
        self.trimmed.check_invariants();
        self.device.heaps().for_each(|heap| heap.check_invariants());
    }

    /// Frees and trims all, and returns the bytes that are still in use or reserved. The driver
    /// ends a graph's holds in its own time.
    pub fn leftover(&self) -> usize {
        self.mailbox.lock().unwrap().drain(..).for_each(check);
        let peaks = [&self.trimmed, &self.steady].map(|host| host.stats().reserved_bytes.peak);
        assert_eq!(peaks.map(|peak| peak as usize > LIMIT), [false, true]);
        let on_host = [&self.steady, &self.trimmed].map(|host| {
            host.trim().unwrap();
            let stats = host.stats();
            let bytes = stats.active_bytes.current + stats.reserved_bytes.current;
            bytes as usize + stats.requested_bytes
        });
        let on_device = self.device.heaps().map(|heap| {
            heap.trim().unwrap();
            heap.reserved()
        });
        on_device.chain(on_host).sum()
    }
}

fn check((block, value): Filled) {
    assert!(holds(&block, value), "{block:?} was overwritten");
}

impl<'a, C: Copier, const N: usize> Worker<'a, C, N> {
    fn new(soak: &'a Soak<C, N>, copier: &'a C, rng: Rng) -> Self {
        Self {
            soak,
            copier,
            rng,
            sent: None,
            captured: None,
            stored: None,
        }
    }

    fn run(mut self, blocks: usize, every: usize) {
        let (mut plain, mut varied) = (Vec::new(), Vec::new());
        for index in 0..blocks {
            let is_varied = index % every == 0;
            let kept = if is_varied { &mut varied } else { &mut plain };
            kept.push(self.allocate(is_varied));
            if kept.len() == KEPT {
                let block = kept.swap_remove(self.rng.usize(..KEPT));
                match is_varied {
                    true => self.act_on(block),
                    false => check(block),
                }
            }
        }
        plain.into_iter().chain(varied).for_each(check);
        self.check_graph();
        self.check_device();
        self.check_copy();
    }

    fn allocate(&mut self, is_varied: bool) -> Filled {
        let (soak, rng) = (self.soak, &mut self.rng);
        // A set of few sizes makes caches hit, and the rest make the arena split and join.
        let size = match is_varied && rng.bool() {
            true if rng.bool() => REPEATED_LARGE,
            true => 2f64.powf(rng.f64() * 21.5) as usize,
            false => 256 << rng.u32(..4),
        };
        let _scope = (is_varied && rng.u8(..16) == 0).then(|| soak.pool.enter().unwrap());
        let host = [&soak.steady, &soak.trimmed][rng.usize(..2)];
        let block = match host.allocate(size) {
            Err(Error::OutOfMemory(_)) => soak.steady.allocate(size),
            other => other,
        };
        let value = rng.u8(..);
        (filled(block.unwrap(), value), value)
    }

    fn act_on(&mut self, (block, value): Filled) {
        assert!(holds(&block, value), "{block:?} was overwritten");
        let soak = self.soak;
        match self.rng.u8(..100) {
            0..20 => {
                assert!(self.copier.upload(block.as_ptr() as usize, block.size()));
                self.record(&block);
                self.sent = Some((block.size(), value));
            }
            20..30 => self.check_copy(),
            30..60 => {
                let mut mailbox = soak.mailbox.lock().unwrap();
                mailbox.push((block, value));
                let oldest = (mailbox.len() > 8).then(|| mailbox.remove(0));
                drop(mailbox);
                oldest.into_iter().for_each(check);
            }
            60 => _ = soak.trimmed.trim().unwrap(),
            61 => _ = (soak.trimmed.stats(), soak.steady.stats()),
            62 => self.capture(&block, value),
            63..66 => self.store(&block, value),
            66 => {
                let _no_capture = soak.no_capture.read();
                soak.device.heaps().for_each(|h| _ = h.trim().unwrap());
            }
            _ => {}
        }
    }

    fn record(&mut self, block: &Allocation) {
        let inside = block.as_ptr() as usize + block.size() / 2;
        let (stream, covers) = (self.copier.stream(), COVERS[self.rng.usize(..COVERS.len())]);
        let hosts = [&self.soak.steady, &self.soak.trimmed];
        let found = hosts.map(|host| host.record_stream(inside, stream, covers).unwrap());
        assert_ne!(found[0], found[1]);
    }

    fn check_copy(&mut self) {
        let (size, value) = self.sent.take().unwrap_or_default();
        let _no_capture = self.soak.no_capture.read();
        assert!(all_are(&self.copier.finish(size), value), "a copy is wrong");
    }

    fn capture(&mut self, block: &Allocation, value: u8) {
        self.check_graph();
        let (soak, copier, size) = (self.soak, self.copier, block.size().min(SLOT_BYTES));
        let _alone = soak.no_capture.write();
        // Other threads record events on this stream, for its blocks and for fences.
        let mut _ending = None;
        let graph = copier.capture(|| {
            copier.upload_to(0, block.as_ptr() as usize, size);
            self.record(block);
            _ending = copier.announce_end();
        });
        self.captured = Some((graph.expect("the capture broke"), size, value));
    }

    fn check_graph(&mut self) {
        let _no_capture = self.soak.no_capture.read();
        if let Some((graph, size, value)) = self.captured.take() {
            self.copier.replay(&graph);
            drop(graph);
            assert!(
                all_are(&self.copier.slot(0, size), value),
                "a replay is wrong"
            );
        }
    }

    fn store(&mut self, block: &Allocation, value: u8) {
        self.check_device();
        let queue = self.copier.client_stream();
        let heap = self.soak.device.device(0).unwrap();
        let no_capture = self.soak.no_capture.read();
        let address = heap.allocate(block.size(), queue).unwrap();
        drop(no_capture);
        (self.copier).copy(address, block.as_ptr() as usize, block.size());
        self.record(block);
        self.stored = Some((address, block.size(), value));
    }

    /// The device block is freed while the copy from it is still queued.
    fn check_device(&mut self) {
        if let Some((address, size, value)) = self.stored.take() {
            let back = filled(self.soak.steady.allocate(size).unwrap(), !value);
            self.copier.copy(back.as_ptr() as usize, address, size);
            assert!(self.soak.device.free(address).is_some());
            self.check_copy();
            check((back, value));
        }
    }
}
