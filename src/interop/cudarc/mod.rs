//! Pooled buffers with cudarc: its copies, kernels and cuBLAS, pinned memory, and graphs.
//!
//! Buffers and views of a [`Cuda`] pool are kernel arguments and implement cudarc's `DevicePtrMut`, and
//! those of a [`Pinned`] pool its `HostSlice`. They work **on any stream, and in any capture**. A use off
//! a buffer's home stream is ordered after the buffer's earlier uses, and before its later ones and its
//! block's reuse. The device does that waiting.
//!
//! To name cudarc's types, depend on it too: `cargo add cudarc@0.19`, with any features.
//!
//! # Reading a buffer
//!
//! Some of cudarc's safe copies can read past a `DevicePtr`, or after its memory has been reused. So a
//! buffer is one only through the `unsafe` [`as_device_ptr`](crate::Buffer::as_device_ptr), which is for
//! cuBLAS and the like. The copies are methods of the buffer, such as
//! [`memcpy_dtoh`](crate::Buffer::memcpy_dtoh).
//!
//! # Kernels
//!
//! `.arg(&buffer)` is right wherever a `CudaSlice` would be. [`OnStream`] is the explicit form, which
//! also orders a launch where cudarc's event tracking is off.
//!
//! A graph keeps a buffer if `.arg` is called within its capture. If a launch is prepared before the capture and made
//! in it, the caller of `launch` keeps the buffer for the graph, as it would keep a `CudaSlice`.
//!
//! # Panics
//!
//! While cudarc's `begin_capture` is capturing a stream, only events that were recorded earlier can be
//! waited for. A use outside that capture is refused if it has to follow work there that no event ends,
//! such as work by address. Where cudarc allows no error, that is a panic before any work is
//! queued: in `.arg`, for an input of cuBLAS, and for a pinned buffer in cudarc's copies.

mod copies;
mod graph;
mod graph_memory;
mod kernel;
mod launch;
mod lend;
mod pinned;
mod raw;
mod slices;

pub use graph::{Capture, Graph, GraphPool, JoinedCapture, RunningCapture};
pub use kernel::OnStream;
pub use lend::Loan;
pub use slices::Readable;

use crate::{
    Error, Pool, View,
    backend::{
        BackendError, Cuda, Pinned,
        cuda::{Access, Operand},
    },
};
use cudarc::driver::{CudaContext, CudaStream, sys};
use std::{ops::Range, sync::Arc};

/// For the calls of cudarc's that can neither fail nor be stopped. After a failure of the driver, its
/// next call in `context` returns an error.
///
/// # Panics
///
/// If it is a capture that keeps the use from being ordered. A stored error might go to another thread,
/// and the work would then race with the block's earlier owner. It also panics if the buffer's pool sleeps.
#[cold]
#[track_caller]
fn refuse(error: &Error, context: &CudaContext) {
    assert!(
        *error != Error::Backend(BackendError::Capturing),
        "this use of a buffer must follow work on a stream that a capture bars; capture \
         through `Pool::capture`, or use `OnStream` and the buffer's own copies, which return an error"
    );
    assert!(*error != Error::Asleep, "this buffer's pool is asleep");
    context.record_err(sys::CUresult::CUDA_ERROR_UNKNOWN.result());
}

impl<T, B: crate::backend::Backend> View<'_, T, B> {
    #[inline]
    fn bytes(self) -> Range<usize> {
        self.extent.address..self.extent.address + self.extent.size()
    }
}

impl<'a, T> View<'a, T, Cuda> {
    #[inline]
    fn operand(self, access: Access) -> Operand<'a> {
        let block = self.allocation;
        block.backend().operand(&block.usage, block.stream(), self.bytes(), access)
    }
}

impl<'a, T> View<'a, T, Pinned> {
    fn operand(self, access: Access) -> Operand<'a> {
        self.allocation.backend().operand(&self.allocation.usage, self.bytes(), access)
    }
}

impl Cuda {
    /// The stream that a new pool allocates for, and through it the context.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.home.owner()
    }
}

impl Pool<Cuda> {
    /// The stream that this handle allocates for: the home of its buffers.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.home_stream().owner()
    }
}
