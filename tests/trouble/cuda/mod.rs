//! What needs kernels, graphs, pinned memory or the driver itself.

#[path = "../../cuda/rig.rs"]
#[allow(dead_code, reason = "shared with the CUDA suite")]
mod rig;

mod checked;
mod contents;
mod failures;
mod pages;
mod pressure;
mod sleep;

use cudarc::driver::{CudaStream, result};
use device_buddy::{Pool, backend::Cuda, interop::cudarc::Graph};
use rig::Outcome;

/// Queues a write of zero to one byte, which the pool does not see.
pub fn poke_on(stream: &CudaStream, address: usize) {
    stream.context().bind_to_thread().unwrap();
    // SAFETY: the tests name mapped bytes.
    unsafe { result::memset_d8_async(address as u64, 0, 1, stream.cu_stream()) }.unwrap();
}

fn capture<R>(pool: &Pool<Cuda>, record: impl FnOnce() -> Outcome<R>) -> (Graph, R) {
    // SAFETY: these tests read what a graph writes only after launching it, and on this thread.
    unsafe { pool.capture(|_| record()) }.unwrap()
}

fn launch(graph: &mut Graph) {
    // SAFETY: these tests launch with no buffer borrowed, while their modules are loaded.
    unsafe { graph.launch() }.unwrap();
}
