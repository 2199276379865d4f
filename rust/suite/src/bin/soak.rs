//! The long soak. It fails at the first wrong byte, and unless memory stays flat.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use pinhold_suite::{Copier, CpuCopier, CudaCopier, MIB, Soak};

const THREADS: usize = 8;
const ROUNDS: usize = 10;
/// One block in this many is not a plain small one.
const EVERY: usize = 64;
/// What the second half may add. A longer run meets rarer peaks of live memory.
const PINNED_GROWTH: f64 = 1.25;
const HEAP_GROWTH: usize = 8 * MIB;

/// Allocates, fills, checks and frees blocks on 8 threads, among copies, graphs and trims.
#[derive(Parser)]
struct Options {
    /// How many blocks, in millions.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    millions: u32,
    /// It fixes each thread's choices, but not how they interleave.
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Use the first GPU, and not the simulated one.
    #[arg(long)]
    cuda: bool,
}

/// The process's resident private memory, which has the allocators' books.
fn heap_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    kib.expect("Linux reports RssAnon") << 10
}

fn run<C: Copier + Sync>(options: &Options) -> Result<(), String> {
    let (soak, started) = (Soak::<C, THREADS>::open(), Instant::now());
    let each = options.millions as usize * 1_000_000 / (ROUNDS * THREADS);
    println!("| Blocks | Seconds | Pinned, never trimmed (MiB) | Private memory (MiB) |");
    println!("|--:|--:|--:|--:|");
    let after: [_; ROUNDS] = std::array::from_fn(|round| {
        soak.round(u64::from(options.seed) << 32 | round as u64, each, EVERY);
        let pinned = soak.steady.stats().reserved_bytes.current as usize;
        let (blocks, heap) = ((round + 1) * each * THREADS, heap_bytes());
        let (seconds, mib) = (started.elapsed().as_secs(), [pinned / MIB, heap / MIB]);
        println!("| {blocks} | {seconds} | {} | {} |", mib[0], mib[1]);
        (pinned, heap)
    });
    let [(half_pinned, half_heap), (pinned, heap)] = [after[ROUNDS / 2 - 1], after[ROUNDS - 1]];
    if pinned as f64 > half_pinned as f64 * PINNED_GROWTH || heap > half_heap + HEAP_GROWTH {
        return Err("memory grew in the second half".into());
    }
    std::thread::sleep(Duration::from_millis(200));
    match soak.leftover() {
        0 => Ok(()),
        bytes => Err(format!("{bytes} bytes were not given back")),
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match options.cuda {
        true => run::<CudaCopier>(&options),
        false => run::<CpuCopier>(&options),
    };
    outcome.map_or_else(
        |why| {
            eprintln!("soak failed: {why}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
