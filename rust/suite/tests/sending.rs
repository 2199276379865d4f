//! Random programs in real processes on the `cpu` driver, which send each other blocks and are killed,
//! beside a model of what must open and what must be held. No counter of torch's keeps a block here.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use pinhold_core::device::{ClientStream, DeviceAllocator, Export};
use pinhold_core::device_ipc::{Exporter, Importer, RefCounter, RefCounters};
use pinhold_cpu::{CpuDriver, DeviceBuffer, Place};
use pinhold_suite::{MIB, eventually};

const TEST: &str = "blocks_keep_their_bytes_and_come_back_whoever_dies";
const IS_WORKER: &str = "PINHOLD_TEST_WORKER";
const UNIT: usize = 512;

struct NoCounters;

impl RefCounters for NoCounters {
    fn add_one(&self, _: &RefCounter) {}
    fn limit(&self, _: &RefCounter, _: u64) {}
}

fn samples(address: usize, size: usize) -> impl Iterator<Item = usize> {
    let last = address + size - 1;
    (address..last).step_by(MIB).chain([last])
}

/// Answers each line of a word and numbers with a line of numbers, or of an error.
fn work() {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let gpu = Arc::new(CpuDriver::default());
    gpu.make_pages_exportable();
    let (all, stream) = (DeviceAllocator::new(gpu.clone()), gpu.stream());
    let exporter = Exporter::new(gpu.clone(), Box::new(NoCounters)).unwrap();
    let (heap, importer) = (all.device(0).unwrap(), Importer::new(gpu.clone()).unwrap());
    let (mut opened, mut count) = (HashMap::new(), 0);
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let (word, numbers) = line.split_once(' ').unwrap();
        let numbers = Vec::from_iter(numbers.split_whitespace().map(|n| n.parse().unwrap()));
        let answer: Vec<usize> = match (word, &numbers[..]) {
            ("new", &[size, value]) => {
                let (stream, lasting) = (stream.as_ref(), true);
                let address = heap
                    .allocate(size, ClientStream { stream, lasting })
                    .unwrap();
                // SAFETY: the simulated device's memory is the host's, and the block is this one's.
                unsafe { (address as *mut u8).write_bytes(value as u8, size) };
                vec![address]
            }
            ("free", &[address]) => vec![heap.free(address).into()],
            ("send", &[address]) => match heap.export(address, None, || Ok(&exporter)) {
                Ok(Some(Export::Handle(bytes))) => bytes.into_iter().map(usize::from).collect(),
                other => panic!("{other:?}"),
            },
            ("open", [size, handle @ ..]) => {
                let handle = Vec::from_iter(handle.iter().map(|&byte| byte as u8));
                count += 1;
                let block = importer.open(&handle, 0, *size, None);
                let keep = |block| opened.insert(count, (block, *size)).map_or(count, |_| 0);
                block.map(keep).into_iter().collect()
            }
            // The reads are queued, and only the close makes them run.
            ("close", [id]) => {
                let (block, size) = opened.remove(id).unwrap();
                let read = |address| {
                    let out = DeviceBuffer::new(vec![0]);
                    (stream.copy(Place::Device(out.clone()), Place::Host(address), 1)).unwrap();
                    out
                };
                let reads = Vec::from_iter(samples(block.address, size).map(read));
                drop(block);
                reads.iter().map(|out| out.bytes()[0].into()).collect()
            }
            ("trim", []) => {
                heap.trim().unwrap();
                heap.check_invariants();
                let objects = gpu.live_device_objects().iter().sum();
                vec![heap.stats().all.active_bytes.current as usize, objects]
            }
            _ => panic!("{line}"),
        };
        writeln!(socket, "{}", as_line(&answer)).unwrap();
    }
}

fn as_line(numbers: &[usize]) -> String {
    numbers.iter().map(|number| format!("{number} ")).collect()
}

struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Worker {
    fn start() -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", TEST, "--nocapture"])
            .env(IS_WORKER, "1");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let (child, socket) = (command.spawn().unwrap(), BufReader::new(ours));
        Self { child, socket }
    }

    fn ask(&mut self, word: &str, numbers: &[usize]) -> Vec<usize> {
        writeln!(self.socket.get_mut(), "{word} {}", as_line(numbers)).unwrap();
        let mut line = String::new();
        assert!(
            self.socket.read_line(&mut line).unwrap() > 0,
            "it has ended"
        );
        line.split_whitespace()
            .map(|n| n.parse().unwrap())
            .collect()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

struct Block {
    /// `None` once it is dead.
    sender: Option<usize>,
    address: usize,
    size: usize,
    value: usize,
    is_owned: bool,
    handle: Vec<usize>,
    /// Each receiver, and its name for the block.
    opens: Vec<(usize, usize)>,
}

impl Block {
    fn is_held(&self) -> bool {
        self.sender.is_some() && (self.is_owned || !self.opens.is_empty())
    }

    fn close(&mut self, workers: &mut [Worker]) {
        if let Some((receiver, id)) = self.opens.pop() {
            let read = workers[receiver].ask("close", &[id]);
            assert!(read.iter().all(|&byte| byte == self.value), "{read:?}");
        }
    }

    fn free(&mut self, workers: &mut [Worker]) {
        if let Some(sender) = self.sender.filter(|_| std::mem::take(&mut self.is_owned)) {
            assert_eq!(workers[sender].ask("free", &[self.address]), [1]);
        }
    }
}

/// Returns how many opens were refused, and how many were of a block with no owner.
fn play(seed: u64) -> [usize; 2] {
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(seed), [0; 2]);
    let (mut workers, mut blocks) = ([(); 3].map(|()| Worker::start()), Vec::<Block>::new());
    for step in 0..500 {
        let (at, recent) = (rng.usize(..workers.len()), rng.usize(..12));
        let chosen = blocks.iter_mut().rev().nth(recent);
        match (rng.u8(..100), chosen) {
            (0..20, _) | (_, None) => {
                let (bits, value) = (rng.usize(..15), 1 + step % 255);
                let size = UNIT * rng.usize(1..=1 << bits);
                let address = workers[at].ask("new", &[size, value])[0];
                blocks.push(Block {
                    sender: Some(at),
                    handle: workers[at].ask("send", &[address]),
                    address,
                    size,
                    value,
                    is_owned: true,
                    opens: Vec::new(),
                });
            }
            (20..50, Some(block)) => {
                let id = workers[at].ask("open", &[&[block.size], &block.handle[..]].concat());
                assert!(!id.is_empty() || !block.is_held(), "seed {seed}");
                assert!(id.is_empty() || block.sender.is_some(), "seed {seed}");
                seen[0] += usize::from(id.is_empty());
                seen[1] += usize::from(!id.is_empty() && !block.is_owned);
                block.opens.extend(id.first().map(|&id| (at, id)));
            }
            (50..70, Some(block)) => block.close(&mut workers),
            (70..93, Some(block)) => block.free(&mut workers),
            (93..98, _) => {
                let held = (blocks.iter()).filter(|it| it.sender == Some(at) && it.is_held());
                let held: usize = held.map(|block| block.size).sum();
                assert!(
                    eventually(|| workers[at].ask("trim", &[])[0] == held),
                    "seed {seed}"
                );
            }
            _ => {
                workers[at] = Worker::start();
                for block in &mut blocks {
                    block.sender.take_if(|sender| *sender == at);
                    block.opens.retain(|&(receiver, _)| receiver != at);
                }
            }
        }
    }
    for block in &mut blocks {
        block.free(&mut workers);
        (0..block.opens.len()).for_each(|_| block.close(&mut workers));
    }
    // One's pages go only with another's trim.
    let mut left = || workers.each_mut().map(|worker| worker.ask("trim", &[]));
    assert!(eventually(|| left() == [[0, 0]; 3]), "seed {seed}");
    seen
}

#[test]
fn blocks_keep_their_bytes_and_come_back_whoever_dies() {
    if std::env::var_os(IS_WORKER).is_some() {
        return work();
    }
    let seen = Vec::from_iter((0..6).map(play));
    assert!(
        (0..2).all(|kind| seen.iter().map(|it| it[kind]).sum::<usize>() > 20),
        "{seen:?}"
    );
}
