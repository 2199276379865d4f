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
    let mut reads = Vec::new();
    // SAFETY: the graph is live, and no node is removed during a capture.
    unsafe {
        if count(graph)? > seen.len() {
            for node in all(graph)?
                .into_iter()
                .filter(|&node| seen.insert(node as usize))
            {
                reads.extend(copy_of(node)?.iter().flat_map(rows));
            }
        }
    }
    Ok(reads)
}

/// # Safety
/// `graph` is live.
pub(crate) unsafe fn all(graph: CUgraph) -> DriverResult<Vec<CUgraphNode>> {
    // SAFETY: by this function's contract.
    let mut len = unsafe { count(graph) }?;
    let mut nodes = vec![ptr::null_mut(); len];
    if len > 0 {
        // SAFETY: the graph is live, and there is room for `len` nodes.
        unsafe { call!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut len)) }?;
    }
    nodes.truncate(len);
    Ok(nodes)
}

/// Adds `nodes` to `seen`, and all that those which are new depend on.
///
/// # Safety
/// The nodes are live.
pub(crate) unsafe fn add_ancestors(
    mut nodes: Vec<CUgraphNode>,
    seen: &mut SeenNodes,
) -> DriverResult<()> {
    while let Some(node) = nodes.pop() {
        if !seen.insert(node as usize) {
            continue;
        }
        let (mut len, first) = (0, nodes.len());
        // SAFETY: the node is live, and both lists have room for `len`. The driver refuses to give
        // an edge that has data without that data.
        unsafe {
            call!(cuGraphNodeGetDependencies_v2(
                node,
                ptr::null_mut(),
                ptr::null_mut(),
                &mut len
            ))?;
            if len > 0 {
                nodes.resize(first + len, ptr::null_mut());
                let (to, mut edges) = (nodes[first..].as_mut_ptr(), Vec::with_capacity(len));
                call!(cuGraphNodeGetDependencies_v2(
                    node,
                    to,
                    edges.as_mut_ptr(),
                    &mut len
                ))?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// `node` is live.
pub(crate) unsafe fn kind(node: CUgraphNode) -> DriverResult<u32> {
    let mut kind = 0u32;
    // SAFETY: the node is live, and the pointer is to a live local of the right size.
    unsafe { call!(cuGraphNodeGetType(node, (&raw mut kind).cast())) }?;
    Ok(kind)
}

/// # Safety
/// `node` is live.
pub(crate) unsafe fn copy_of(node: CUgraphNode) -> DriverResult<Option<CUDA_MEMCPY3D>> {
    let mut copy = MaybeUninit::zeroed();
    // SAFETY: the node is live, and the driver fills in the whole description.
    unsafe {
        if kind(node)? != MEMCPY_NODE {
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
