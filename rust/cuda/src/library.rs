//! Loading `libcuda`, and reading its errors.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUresult};
use pinhold_core::driver::{DriverError, DriverResult};
use pinhold_os::Process;

use crate::symbols::{library, raw_call};

/// Every function that pinhold cannot do without is in this version.
const OLDEST_DRIVER: c_int = 12_000;

/// Makes a driver call, and names it in the error.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::library::check(stringify!($name), $crate::symbols::raw_call!($name($($argument),*)))
    };
}
pub(crate) use call;

#[inline]
pub(crate) fn check(name: &str, result: CUresult) -> DriverResult<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(describe(name, result)),
    }
}

#[cold]
fn describe(name: &str, result: CUresult) -> DriverError {
    let mut text = ptr::null();
    // SAFETY: the driver writes null or a pointer to a static string.
    let text = unsafe {
        let _ = raw_call!(cuGetErrorString(result, &mut text));
        if text.is_null() {
            c"unknown error"
        } else {
            CStr::from_ptr(text)
        }
    };
    DriverError {
        out_of_memory: result == CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        message: format!(
            "{name} failed: {} (CUDA error {})",
            text.to_string_lossy(),
            result as u32
        ),
    }
}

/// Starts the driver, with no context. False where there is no NVIDIA driver or device.
pub(crate) fn start() -> DriverResult<bool> {
    const FORKED: &str = "CUDA cannot be used in a process forked after CUDA started, so memory \
        cannot be pinned here. Pin in the parent, or start the child with 'spawn'";
    static STARTED_IN: OnceLock<Process> = OnceLock::new();
    if STARTED_IN.get().is_some_and(|it| !it.is_current()) {
        return Err(DriverError::new(FORKED));
    }
    if library().is_none() {
        return Ok(false);
    }
    // SAFETY: the library is present, and 0 is the only valid flag.
    match unsafe { raw_call!(cuInit(0)) } {
        CUresult::CUDA_SUCCESS => {}
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(false),
        result => {
            let mend = match result {
                CUresult::CUDA_ERROR_NOT_INITIALIZED => FORKED,
                _ => "Check the NVIDIA driver with nvidia-smi, or set PINHOLD_BACKEND=cpu",
            };
            let cause = describe("cuInit", result);
            return Err(DriverError::new(format!("{cause}. {mend}")));
        }
    }
    STARTED_IN.get_or_init(Process::current);
    let version = version()?;
    if version < OLDEST_DRIVER {
        return Err(DriverError::new(format!(
            "the NVIDIA driver supports CUDA {}, and pinhold needs {}: upgrade the driver",
            dotted(version),
            dotted(OLDEST_DRIVER)
        )));
    }
    Ok(true)
}

fn version() -> DriverResult<c_int> {
    let mut version = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok(version)
}

fn dotted(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub(crate) fn devices() -> DriverResult<Vec<CUdevice>> {
    let mut count = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    let get = |ordinal| {
        let mut device = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuDeviceGet(&mut device, ordinal)) }.map(|()| device)
    };
    (0..count).map(get).collect()
}

/// `None` where the driver is too old to know the attribute.
pub(crate) fn attribute(device: CUdevice, attribute: CUdevice_attribute) -> Option<c_int> {
    let mut value = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.ok()?;
    Some(value)
}

/// What matters to pinhold about a GPU.
#[derive(Clone, Debug)]
pub struct Device {
    /// The model.
    pub name: String,
    /// The nearest NUMA node of the host.
    pub numa_node: Option<u32>,
    /// Whether kernels can use registered memory at its host address.
    pub can_register: bool,
    /// Whether its memory is the host's.
    pub is_integrated: bool,
    /// Whether it reads host memory through the host's page tables. Registering then locks no page.
    pub uses_host_page_tables: bool,
}

impl Device {
    pub(crate) fn read(device: CUdevice) -> DriverResult<Self> {
        use CUdevice_attribute::*;
        let mut name = [0 as c_char; 256];
        // SAFETY: the driver writes less than the whole buffer, so a terminator stays.
        let name = unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
        };
        let node = attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
        let has = |which| attribute(device, which) == Some(1);
        Ok(Self {
            name,
            numa_node: node.and_then(|node| node.try_into().ok()),
            can_register: has(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
            is_integrated: has(CU_DEVICE_ATTRIBUTE_INTEGRATED),
            uses_host_page_tables: has(
                CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
            ),
        })
    }
}

/// The driver and its devices.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The newest CUDA that the driver supports, such as `"13.0"`.
    pub version: String,
    /// The visible devices.
    pub devices: Vec<Device>,
}

/// Describes the driver, with no context. `None` where there is no NVIDIA driver or device.
pub fn survey() -> DriverResult<Option<Survey>> {
    if !start()? {
        return Ok(None);
    }
    let devices = Result::from_iter(devices()?.into_iter().map(Device::read))?;
    let version = dotted(version()?);
    Ok(Some(Survey { version, devices }))
}
