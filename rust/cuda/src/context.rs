//! Choosing a context for a call, and leaving the thread's own as it was.

use std::ptr;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{CUdevice, CUlimit};
use pinhold_core::driver::{Context, CurrentContext, DriverError, DriverResult};

use crate::handles::{checked_context, known_context};
use crate::library::{self, Device, call};
use crate::pages::PageKind;

/// A visible GPU.
pub(crate) struct Gpu {
    pub handle: CUdevice,
    pub device: Device,
    /// Retained on first use and never released, so that registrations and events outlive
    /// whoever else uses the context.
    primary: OnceLock<Context>,
    pub page_kind: OnceLock<PageKind>,
    /// For pinhold's own writes. It waits for no other stream, and is never destroyed.
    pub own_stream: OnceLock<usize>,
    /// The address of the byte that the next device sync frees.
    pub kept_byte: Mutex<Option<u64>>,
}

impl Gpu {
    pub fn primary(&self) -> DriverResult<Context> {
        if let Some(&context) = self.primary.get() {
            return Ok(context);
        }
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.handle)) }?;
        let context = known_context(Context(context as usize));
        Ok(*self.primary.get_or_init(|| context))
    }

    /// The thread's context, and what it is to this GPU.
    #[inline]
    pub fn current_context(&self) -> (Option<Context>, CurrentContext) {
        let Ok(Some(context)) = current() else {
            return (None, CurrentContext::None);
        };
        let kind = if self.primary.get() == Some(&context) {
            CurrentContext::Primary
        } else if current_device() != Some(self.handle) {
            CurrentContext::Elsewhere
        } else if self.primary().is_ok_and(|primary| primary == context) {
            CurrentContext::Primary
        } else {
            CurrentContext::Secondary
        };
        (Some(context), kind)
    }

    /// The thread's context, if it is this GPU's and is not the primary one.
    #[inline]
    pub fn secondary(&self) -> Option<Context> {
        let (context, kind) = self.current_context();
        (context.filter(|_| kind == CurrentContext::Secondary)).map(known_context)
    }

    /// The process's one context that runs nothing, on whichever GPU asks first. Pinning and
    /// unpinning lock their context, and unpinning waits for its kernels. A green context is
    /// cheaper, but shares both with the primary one.
    pub fn aside(&self) -> DriverResult<Context> {
        static ASIDE: OnceLock<Option<Context>> = OnceLock::new();
        let primary = self.primary()?;
        let complain = |error: &DriverError| {
            pinhold_os::warn(format_args!(
                "max_idle needs a second CUDA context ({error}). Without it, giving \
                 memory back holds up launches until the running kernels end"
            ));
        };
        let aside = ASIDE.get_or_init(|| self.bare_context().inspect_err(complain).ok());
        Ok(aside.unwrap_or(primary))
    }

    fn bare_context(&self) -> DriverResult<Context> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointers are to a live local. The new context is the thread's until the pop.
        unsafe {
            call!(cuCtxCreate_v2(&mut context, 0, self.handle))?;
            // What kernels would need is half of a context's memory.
            for limit in [
                CUlimit::CU_LIMIT_STACK_SIZE,
                CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
                CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE,
            ] {
                let _ = call!(cuCtxSetLimit(limit, 0));
            }
            call!(cuCtxPopCurrent_v2(&mut context))?;
        }
        Ok(known_context(Context(context as usize)))
    }

    pub fn is_in_use(&self) -> bool {
        let (gpu, mut flags, mut active) = (self.handle, 0, 0);
        // SAFETY: the pointers are to live locals.
        let asked = unsafe { call!(cuDevicePrimaryCtxGetState(gpu, &mut flags, &mut active)) };
        asked.is_ok() && active != 0
    }
}

pub(crate) struct Gpus(Vec<Gpu>);

impl Gpus {
    pub fn list() -> DriverResult<Self> {
        let gpu = |handle| {
            Ok(Gpu {
                handle,
                device: Device::read(handle)?,
                primary: OnceLock::new(),
                page_kind: OnceLock::new(),
                own_stream: OnceLock::new(),
                kept_byte: Mutex::default(),
            })
        };
        let gpus = library::devices()?.into_iter().map(gpu);
        gpus.collect::<Result<_, _>>().map(Self)
    }

    pub fn count(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn check_can_register(&self) -> DriverResult<()> {
        match self.0.iter().all(|gpu| gpu.device.can_register) {
            true => Ok(()),
            false => Err(DriverError::new(
                "a GPU cannot use registered memory at its host address",
            )),
        }
    }

    pub fn get(&self, ordinal: u32) -> DriverResult<&Gpu> {
        let count = self.count();
        let missing =
            || DriverError::new(format!("there is no GPU {ordinal}: {count} are visible"));
        self.0.get(ordinal as usize).ok_or_else(missing)
    }

    /// The GPU that `context` is known to be the primary context of.
    pub fn with_primary(&self, context: Context) -> Option<&Gpu> {
        (self.0.iter()).find(|gpu| gpu.primary.get() == Some(&context))
    }

    /// The thread's GPU. A thread that has none takes one in use, so that a loader thread of
    /// rank 3 makes no context on GPU 0.
    pub fn current(&self) -> DriverResult<&Gpu> {
        let found = match current_device() {
            Some(handle) => self.0.iter().find(|gpu| gpu.handle == handle),
            None => self.0.iter().find(|gpu| gpu.is_in_use()),
        };
        found.map_or_else(|| self.get(0), Ok)
    }
}

fn current_device() -> Option<CUdevice> {
    let mut handle = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { call!(cuCtxGetDevice(&mut handle)) }.ok()?;
    Some(handle)
}

/// The thread's context. It must pass through [`known_context`] before it is handed out.
#[inline(always)]
pub(crate) fn current() -> DriverResult<Option<Context>> {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a live local.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
    Ok((!context.is_null()).then_some(Context(context as usize)))
}

/// Runs `f` with `context` as the thread's.
pub(crate) fn inside<T>(context: Context, f: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
    if current()? == Some(context) {
        return f();
    }
    // SAFETY: the driver gave the context, which is a retained one or that of a live stream.
    unsafe { call!(cuCtxPushCurrent_v2(checked_context(context)?)) }?;
    let result = f();
    let mut popped = ptr::null_mut();
    // SAFETY: this undoes the push above.
    let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut popped)) };
    result
}
