//! Allocators that have stopped after a panic. They stay in the registry, so they have this process
//! to themselves.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinhold_core::Covers;
use pinhold_cpu::CpuDriver;
use pinhold_suite::{Before, Copier, CpuCopier, KIB, MIB, hooked};

#[test]
fn a_request_that_waits_at_the_limit_unwinds() {
    let gpu = CpuDriver::default();
    let host = ManuallyDrop::new(hooked(&gpu, Before::WillWaitFor, || panic!("a fault")));
    host.set_limit(Some(2 * MIB)).unwrap();
    drop(host.allocate(KIB));
    let (copier, block) = (CpuCopier::on(&gpu), host.allocate(2 * MIB).unwrap());
    copier.send(&block);
    drop(block);
    catch_unwind(AssertUnwindSafe(|| host.allocate(2 * MIB))).unwrap_err();
}

#[test]
fn a_thread_with_a_cache_can_still_exit() {
    let gpu = CpuDriver::default();
    let host = ManuallyDrop::new(hooked(&gpu, Before::Resolve, || panic!("a fault")));
    let work = || {
        let block = ManuallyDrop::new(host.allocate(MIB).unwrap());
        drop(host.allocate(KIB));
        host.record_stream(
            block.as_ptr() as usize,
            gpu.stream().as_ref(),
            Covers::Queued,
        )
    };
    // Unlike the end of a scope, `join` waits for the thread's destructors.
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_err();
    catch_unwind(AssertUnwindSafe(|| host.allocate(MIB))).unwrap_err();
}
