//! Waiting for the GPU before a release.
//!
//! torch waits before it releases a segment only because `cudaFree` does. Freeing one byte waits for
//! the same work, that of peers too, and spares a capture on another stream, which
//! `cuCtxSynchronize` would break. A release is most needed when no byte is free, so one is kept.
//!
//! The kept byte costs up to 2 MiB. If its room is taken before it is allocated again, the next
//! sync on a full device synchronizes the context and its peers', which breaks any capture.

use pinhold_core::driver::{Context, DriverResult};
use pinhold_os::sync::lock_anyway;

use crate::context::{Gpu, inside};
use crate::library::call;

/// After a failure, the next page or release tries again.
pub(crate) fn keep_a_byte(gpu: &Gpu) {
    let mut kept = lock_anyway(&gpu.kept_byte);
    *kept = kept.or_else(|| gpu.primary().and_then(allocate_a_byte).ok());
}

/// The driver gives it a page of its own.
pub(crate) fn free_kept_byte(gpu: &Gpu) {
    let kept = lock_anyway(&gpu.kept_byte).take();
    let _ = kept.map(|byte| free(gpu.primary()?, byte));
}

pub(crate) fn wait_as_a_free_does<'a>(
    gpu: &'a Gpu,
    peers: impl FnOnce() -> Vec<&'a Gpu>,
) -> DriverResult<()> {
    // The primary context's work includes that of its green contexts, and of no other.
    if let Some(context) = gpu.secondary() {
        allocate_a_byte(context)
            .map_or_else(|_| synchronize(context), |byte| free(context, byte))?;
    }
    let primary = gpu.primary()?;
    let kept = lock_anyway(&gpu.kept_byte).take();
    match kept.or_else(|| allocate_a_byte(primary).ok()) {
        Some(byte) => free(primary, byte)?,
        None => ([gpu].into_iter().chain(peers())).try_for_each(synchronize_if_in_use)?,
    }
    keep_a_byte(gpu);
    Ok(())
}

/// Makes no context.
pub(crate) fn synchronize_contexts(gpu: &Gpu) -> DriverResult<()> {
    if let Some(context) = gpu.secondary() {
        synchronize(context)?;
    }
    synchronize_if_in_use(gpu)
}

fn synchronize_if_in_use(gpu: &Gpu) -> DriverResult<()> {
    match gpu.is_in_use() {
        true => synchronize(gpu.primary()?),
        false => Ok(()),
    }
}

fn allocate_a_byte(context: Context) -> DriverResult<u64> {
    let mut address = 0;
    // SAFETY: the pointer is to a live local.
    inside(context, || unsafe { call!(cuMemAlloc_v2(&mut address, 1)) })?;
    Ok(address)
}

fn free(context: Context, byte: u64) -> DriverResult<()> {
    // SAFETY: it came from `allocate_a_byte`, and only the caller has it.
    inside(context, || unsafe { call!(cuMemFree_v2(byte)) })
}

fn synchronize(context: Context) -> DriverResult<()> {
    // SAFETY: the call has no arguments.
    inside(context, || unsafe { call!(cuCtxSynchronize()) })
}
