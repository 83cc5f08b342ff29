//! Fills and copies of device memory. Each goes to the home stream of its device buffer, or of its
//! target if it has two.

use super::{
    Cuda, Pinned, capture,
    driver::call,
    stream::Stream,
    usage::{Access, Use},
};
use crate::backend::{BackendError, Span};
use cudarc::driver::{CudaStream, sys};
use std::{ffi::c_void, ptr};

/// Orders a use of `span` on `stream`.
fn begin<'a>(
    span: &Span<'a, Cuda>,
    stream: &CudaStream,
    access: Access,
) -> Result<Use<'a>, BackendError> {
    span.usage.begin(Some(span.stream), stream, access)
}

/// Queues work on `span` on its home stream.
fn queue(
    span: &Span<'_, Cuda>,
    access: Access,
    work: impl FnOnce(sys::CUdeviceptr, Stream) -> Result<(), BackendError>,
) -> Result<(), BackendError> {
    let stream = Stream::of(&span.stream.owner);
    // In another's capture the work would never run, and a buffer would pass for filled.
    if capture::launches_of(stream).is_none() {
        stream.refuse_capture()?;
    }
    let mut begun = begin(span, &span.stream.owner, access)?;
    stream.context.run(|| work(span.address as u64, stream))?;
    begun.finish()
}

/// The same for a copy that has borrowed host memory. That may be pinned, and then the driver
/// reaches it after the call has returned, so the host waits.
fn queue_and_wait(
    span: &Span<'_, Cuda>,
    access: Access,
    work: impl FnOnce(sys::CUdeviceptr, Stream) -> Result<(), BackendError>,
) -> Result<(), BackendError> {
    if capture::launches_of(Stream::of(&span.stream.owner)).is_some() {
        return Err(BackendError::Capturing);
    }
    queue(span, access, |address, stream| {
        work(address, stream)?;
        stream.synchronize().or_else(|_| stream.synchronize())
    })
}

/// # Safety
///
/// The caller has `target` exclusively.
pub unsafe fn fill(target: Span<'_, Cuda>, value: u8) -> Result<(), BackendError> {
    // SAFETY: the span is live and the caller's alone.
    queue(&target, Access::Write, |to, stream| unsafe {
        call!(cuMemsetD8Async(to, value, target.size, stream.raw()))
    })
}

/// # Safety
///
/// As for `fill`, and `source` is as long.
pub unsafe fn write(target: Span<'_, Cuda>, source: &[u8]) -> Result<(), BackendError> {
    // SAFETY: the caller's promise; `source` is borrowed until the copy has ended.
    queue_and_wait(&target, Access::Write, |to, stream| unsafe {
        call!(cuMemcpyHtoDAsync_v2(to, source.as_ptr().cast(), target.size, stream.raw()))
    })
}

/// # Safety
///
/// `source` is initialised, and `target` is as long.
pub unsafe fn read(source: Span<'_, Cuda>, target: &mut [u8]) -> Result<(), BackendError> {
    // SAFETY: the caller's promise; `target` is borrowed until the copy has ended.
    queue_and_wait(&source, Access::Read, |from, stream| unsafe {
        call!(cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), from, source.size, stream.raw()))
    })
}

/// # Safety
///
/// The caller has `target` exclusively, and `source` is initialised and as long.
pub unsafe fn copy(target: Span<'_, Cuda>, source: Span<'_, Cuda>) -> Result<(), BackendError> {
    let (from, size, there) = (source.address as u64, source.size, source.stream.stream.context);
    let mut reading = begin(&source, &target.stream.owner, Access::Read)?;
    // SAFETY: the caller's promise.
    queue(&target, Access::Write, |to, stream| unsafe {
        if stream.context == there {
            call!(cuMemcpyDtoDAsync_v2(to, from, size, stream.raw()))
        } else {
            call!(cuMemcpyPeerAsync(to, stream.context.0, from, there.0, size, stream.raw()))
        }
    })?;
    reading.finish()
}

/// # Safety
///
/// As for `copy`.
pub unsafe fn upload(target: Span<'_, Cuda>, source: Span<'_, Pinned>) -> Result<(), BackendError> {
    let from: *const c_void = ptr::with_exposed_provenance(source.address);
    let mut reading = source.usage.begin(None, &target.stream.owner, Access::Read)?;
    // SAFETY: the caller's promise; `reading` keeps the host off the source until the copy has ended.
    queue(&target, Access::Write, |to, stream| unsafe {
        call!(cuMemcpyHtoDAsync_v2(to, from, target.size, stream.raw()))
    })?;
    reading.finish()
}

/// # Safety
///
/// As for `copy`.
pub unsafe fn download(
    target: Span<'_, Pinned>,
    source: Span<'_, Cuda>,
) -> Result<(), BackendError> {
    let to: *mut c_void = ptr::with_exposed_provenance_mut(target.address);
    let mut writing = target.usage.begin(None, &source.stream.owner, Access::Write)?;
    // SAFETY: the caller's promise; `writing` keeps the host off the target until the copy has ended.
    queue(&source, Access::Read, |from, stream| unsafe {
        call!(cuMemcpyDtoHAsync_v2(to, from, source.size, stream.raw()))
    })?;
    writing.finish()
}
