//! Pooled buffers with cudarc: its copies, kernels and cuBLAS, pinned memory, and graphs.
//!
//! Buffers and views of a [`Cuda`] pool implement cudarc's `DevicePtr` and `DevicePtrMut`, and those
//! of a [`Pinned`](crate::backend::Pinned) pool its `HostSlice`. So its copies, `memset_zeros` and
//! cuBLAS take them, **on any stream**. A use off a buffer's home stream is ordered after the
//! buffer's earlier uses, and before its later ones and its block's reuse. The device does that
//! waiting, except that the host waits for a call on a created stream whose events cudarc does not track.
//!
//! To name cudarc's types, depend on it too: `cargo add cudarc@0.19`, with any features.
//!
//! # Kernels
//!
//! cudarc's launch builder does not tell an argument its stream. So `.arg(&buffer)` is **for
//! launches on the buffer's home stream only**; that is part of what an `unsafe` launch promises.
//! For any other stream, pass an [`OnStream`]. The per-thread handle counts as home on every thread.
//!
//! # Gaps in cudarc
//!
//! - `memcpy_dtoh` copies as many elements as its *destination* has, so a longer one reads past the
//!   buffer, into its neighbours. `read_into`, `copy_to_pinned` and `clone_dtoh` copy exact lengths.
//! - `memcpy_dtod` between two contexts does not show its source the stream that reads it, so the
//!   source must be left alone until that stream is done. `copy_from` orders such a copy itself.
//! - If the driver call that notes the end of a use fails, cudarc tells only its own next caller.
//!   After any error from cudarc, synchronize the stream before the buffer is used or freed.

mod graph;
mod kernel;
mod lend;
mod pinned;
mod slices;

pub use graph::{Capture, Graph, GraphPool};
pub use kernel::OnStream;
pub use lend::Loan;

use crate::{Pool, backend::Cuda};
use cudarc::driver::CudaStream;
use std::sync::Arc;

impl Cuda {
    /// The stream that a new pool allocates for, and through it the context.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.home.owner
    }
}

impl Pool<Cuda> {
    /// The stream that this handle allocates for: the home of its buffers.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.home_stream().owner
    }
}
