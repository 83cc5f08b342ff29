//! The ways to get a CUDA backend.

use super::{
    Cuda, CudaBuilder,
    driver::{Contained, KeepCurrent, call, failure, output, probe},
};
use crate::backend::BackendError;
use cudarc::driver::{CudaContext, CudaStream, sys};
use std::sync::Arc;

/// A cudarc context around a handle that is not ours. cudarc would destroy the handle on drop.
#[derive(Debug)]
pub(super) struct Borrowed(Option<Arc<CudaContext>>);

impl Drop for Borrowed {
    fn drop(&mut self) {
        // Frees the `Arc`'s memory if this is its last owner; otherwise nobody ever drops it.
        std::mem::forget(self.0.take().map(Arc::try_unwrap));
    }
}

impl Cuda {
    /// The device numbered `ordinal`, with its default stream as the home stream.
    ///
    /// Unlike cudarc's `CudaContext::new`, this does not panic when there is no driver.
    pub fn open(ordinal: usize) -> Result<Self, BackendError> {
        Self::new(&*open_context(ordinal)?)
    }

    /// The device of a cudarc context, with its default stream as the home stream.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, BackendError> {
        Self::on_stream(&context.default_stream())
    }

    /// The device of a cudarc stream, with that stream as the home stream.
    ///
    /// With the per-thread stream, a buffer's home is the stream of the thread that allocated it.
    pub fn on_stream(stream: &Arc<CudaStream>) -> Result<Self, BackendError> {
        Self::builder(stream).build()
    }

    /// Like [`on_stream`](Self::on_stream), for memory that other devices or processes reach.
    pub fn builder(stream: &Arc<CudaStream>) -> CudaBuilder {
        CudaBuilder::new(stream.into())
    }

    /// A context and a home stream that other code made and owns. A null stream is the default one.
    ///
    /// # Safety
    ///
    /// `context` is a context of device `ordinal`, and `stream` is a stream of it. Both outlive the
    /// pool, its buffers, and anything made from [`stream`](Self::stream).
    pub unsafe fn from_raw(
        ordinal: usize,
        context: sys::CUcontext,
        stream: sys::CUstream,
    ) -> Result<Self, BackendError> {
        check_ordinal(ordinal)?;
        // SAFETY: the call writes one device.
        let device = unsafe { output(|device| call!(cuDeviceGet(device, ordinal as i32))) }?;
        // Bound first: if cudarc had to do it and failed, it would destroy the context.
        let wrapped = super::driver::Context(context).run(|| {
            // SAFETY: the caller's promise; and `Borrowed` keeps cudarc from destroying it.
            unsafe { CudaContext::from_raw_context(ordinal, device, context) }
                .map_err(|error| failure("CudaContext::from_raw_context", error))
        })?;
        let borrowed = Borrowed(Some(Arc::clone(&wrapped)));
        // SAFETY: the caller's promise.
        let stream = unsafe { wrapped.wrap_borrowed_stream(stream) };
        drop(wrapped);
        let mut backend = Self::on_stream(&stream)?;
        backend.borrowed = Some(borrowed);
        Ok(backend)
    }
}

pub(super) fn open_context(ordinal: usize) -> Result<Contained<Arc<CudaContext>>, BackendError> {
    check_ordinal(ordinal)?;
    let _callers_context = KeepCurrent::new();
    let context = CudaContext::new(ordinal).map_err(|error| failure("CudaContext::new", error))?;
    Ok(Contained::new(context))
}

/// Makes sure that there is a driver, and that it has this device.
fn check_ordinal(ordinal: usize) -> Result<(), BackendError> {
    use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
    probe()?;
    let count = CudaContext::device_count().map_err(|error| match error.0 {
        CUDA_ERROR_NO_DEVICE => BackendError::NoDevice(ordinal),
        CUDA_ERROR_STUB_LIBRARY => BackendError::NoDriver("the CUDA library is only a stub"),
        _ => failure("cuInit", error),
    })?;
    if ordinal >= usize::try_from(count).unwrap_or(0) {
        return Err(BackendError::NoDevice(ordinal));
    }
    Ok(())
}
