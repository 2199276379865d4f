//! Looking into a graph that is being captured.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY3D, CUgraph, CUgraphNode, CUmemorytype};
use pinhold_core::driver::{DriverResult, SeenNodes};

use crate::library::call;

/// As an integer, since a newer driver has values that cudarc's enums lack.
const MEMCPY_NODE: u32 = cudarc::driver::sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32;

/// # Safety
/// `graph` is live.
pub(crate) unsafe fn count(graph: CUgraph) -> DriverResult<usize> {
    let mut count = 0;
    // SAFETY: the graph is live, and the pointer is to a live local.
    unsafe { call!(cuGraphGetNodes(graph, ptr::null_mut(), &mut count)) }?;
    Ok(count)
}

/// What the copy nodes read that are not in `seen` yet.
///
/// # Safety
/// `graph` is live.
pub(crate) unsafe fn reads(
    graph: CUgraph,
    seen: &mut SeenNodes,
) -> DriverResult<Vec<Range<usize>>> {
    // SAFETY: by this function's contract.
    let mut len = unsafe { count(graph) }?;
    let (mut nodes, mut reads) = (vec![ptr::null_mut(); len], Vec::new());
    if len > seen.len() {
        // SAFETY: the graph is live, and there is room for `len` nodes.
        unsafe { call!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut len)) }?;
        for &node in nodes.iter().take(len) {
            if seen.insert(node as usize) {
                // SAFETY: no node is removed during a capture.
                reads.extend(unsafe { copy_of(node) }?.iter().flat_map(rows));
            }
        }
    }
    Ok(reads)
}

/// # Safety
/// `node` is live.
unsafe fn copy_of(node: CUgraphNode) -> DriverResult<Option<CUDA_MEMCPY3D>> {
    let (mut kind, mut copy) = (0u32, MaybeUninit::zeroed());
    // SAFETY: the node is live, the pointers are to live locals of the right size, and the driver
    // fills in the whole description.
    unsafe {
        call!(cuGraphNodeGetType(node, (&raw mut kind).cast()))?;
        if kind != MEMCPY_NODE {
            return Ok(None);
        }
        call!(cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()))?;
        Ok(Some(copy.assume_init()))
    }
}

/// The source's rows. The gaps between them are not read.
fn rows(copy: &CUDA_MEMCPY3D) -> impl Iterator<Item = Range<usize>> {
    let (base, depth) = match copy.srcMemoryType {
        CUmemorytype::CU_MEMORYTYPE_HOST => (copy.srcHost as usize, copy.Depth),
        CUmemorytype::CU_MEMORYTYPE_ARRAY => (0, 0),
        _ => (copy.srcDevice as usize, copy.Depth),
    };
    let rows = (0..depth).flat_map(|z| (0..copy.Height).map(move |y| (z, y)));
    rows.map(move |(z, y)| {
        let row = (copy.srcZ + z) * copy.srcHeight + copy.srcY + y;
        let start = base + row * copy.srcPitch + copy.srcXInBytes;
        start..start + copy.WidthInBytes
    })
}
