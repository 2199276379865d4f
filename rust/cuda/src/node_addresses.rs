//! The addresses that a graph's nodes refer to.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphNode, CUgraphNodeType, CUresult,
};
use pinhold_core::driver::{DriverError, DriverResult};

use crate::library::{call, check};
use crate::nodes;
use crate::symbols::raw_call;

const KERNEL: u32 = CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL as u32;
const MEMSET: u32 = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET as u32;
const WITHOUT_ADDRESSES: [u32; 3] = [
    CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY as u32,
    CUgraphNodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT as u32,
    CUgraphNodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD as u32,
];

/// The keys of a launch's `extra` list, which ends with a null.
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;

/// Where its copies and fills start, and every word of its kernels' arguments. It fails for a node
/// of any other kind that could name an address.
///
/// # Safety
/// `graph` is live, and no other thread changes it.
pub(crate) unsafe fn all(graph: CUgraph) -> DriverResult<Vec<usize>> {
    let mut found = Vec::new();
    // SAFETY: the graph and so its nodes are live, and the driver fills in each description.
    unsafe {
        for node in nodes::all(graph)? {
            if let Some(copy) = nodes::copy_of(node)? {
                let sources = [copy.srcHost as usize, copy.srcDevice as usize];
                found.extend(
                    sources
                        .into_iter()
                        .chain([copy.dstHost as usize, copy.dstDevice as usize]),
                );
                continue;
            }
            match nodes::kind(node)? {
                KERNEL => add_arguments(node, &mut found)?,
                MEMSET => {
                    let mut fill = MaybeUninit::zeroed();
                    call!(cuGraphMemsetNodeGetParams(node, fill.as_mut_ptr()))?;
                    found.push(fill.assume_init().dst as usize);
                }
                kind if WITHOUT_ADDRESSES.contains(&kind) => {}
                kind => {
                    return Err(DriverError::new(format!(
                        "a node of kind {kind} may use any address"
                    )));
                }
            }
        }
    }
    Ok(found)
}

/// # Safety
/// `node` is a live kernel node.
unsafe fn add_arguments(node: CUgraphNode, found: &mut Vec<usize>) -> DriverResult<()> {
    let mut launch = MaybeUninit::<CUDA_KERNEL_NODE_PARAMS>::zeroed();
    // SAFETY: the node owns the arguments, which have the sizes that the driver or `extra` gives.
    unsafe {
        call!(cuGraphKernelNodeGetParams_v2(node, launch.as_mut_ptr()))?;
        let launch = launch.assume_init();
        if launch.kernelParams.is_null() {
            add_words(packed_arguments(launch.extra), found);
            return Ok(());
        }
        for index in 0.. {
            let (mut offset, mut len) = (0, 0);
            let result = match launch.func.is_null() {
                true => raw_call!(cuKernelGetParamInfo(
                    launch.kern,
                    index,
                    &mut offset,
                    &mut len
                )),
                false => raw_call!(cuFuncGetParamInfo(
                    launch.func,
                    index,
                    &mut offset,
                    &mut len
                )),
            };
            // This is how the driver says that there are no more.
            if result == CUresult::CUDA_ERROR_INVALID_VALUE && index > 0 {
                break;
            }
            check("cuFuncGetParamInfo", result)?;
            let start = *launch.kernelParams.add(index) as usize;
            add_words(start..start + len, found);
        }
    }
    Ok(())
}

/// # Safety
/// `extra` is null, or a launch's list of keys and values.
unsafe fn packed_arguments(mut extra: *mut *mut c_void) -> Range<usize> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: by this function's contract.
    unsafe {
        while !extra.is_null() && !(*extra).is_null() {
            match *extra as usize {
                BUFFER_POINTER => start = *extra.add(1) as usize,
                BUFFER_SIZE => len = *(*extra.add(1)).cast::<usize>(),
                _ => {}
            }
            extra = extra.add(2);
        }
    }
    start..start + len
}

/// # Safety
/// The bytes can be read.
unsafe fn add_words(bytes: Range<usize>, found: &mut Vec<usize>) {
    let word = |index| bytes.start + index * size_of::<usize>();
    let words = (0..bytes.len() / size_of::<usize>()).map(word);
    // SAFETY: by this function's contract. The driver has copied them, padding and all.
    found.extend(words.map(|at| unsafe { (at as *const usize).read_unaligned() }));
}
