//! Fills and copies of device memory. Unless it is given a stream, each goes to the home stream of its
//! device buffer, or of its target if it has two.

use super::{
    Cuda, Pinned,
    capture::Capture,
    driver::{call, retry_if_transient},
    recording,
    stream::Stream,
    usage::{
        Access::{Read, Write},
        Operand,
    },
};
use crate::backend::{BackendError, Span};
use cudarc::driver::CudaStream;
use std::{ffi::c_void, ptr};

/// Whether some work can go into a graph.
#[derive(Clone, Copy)]
enum Capturable {
    Always,
    /// Into a pool's capture, whose caller has promised not to read a target too early. In any other,
    /// safe code could take a buffer for filled although the work had never run.
    ByAPool,
    Never,
}

/// Queues `work` on `owner`, in order with the other uses of its `operands`.
fn queue<const N: usize>(
    owner: &CudaStream,
    capturable: Capturable,
    operands: [Operand<'_>; N],
    work: impl FnOnce(Stream<'_>) -> Result<(), BackendError>,
) -> Result<(), BackendError> {
    let stream = Stream::of(owner);
    stream.context.run(|| {
        let is_allowed = |capture: &Capture| match capturable {
            Capturable::Always => true,
            Capturable::ByAPool => recording::launches_of(*capture).is_some(),
            Capturable::Never => false,
        };
        let capture = match stream.refuse_capture() {
            Err(BackendError::Capturing) => {
                Some(Capture::of(stream)?.filter(is_allowed).ok_or(BackendError::Capturing)?)
            }
            outcome => outcome.map(|()| None)?,
        };
        let mut uses = [const { None }; N];
        for (slot, operand) in uses.iter_mut().zip(&operands) {
            operand.home.map_or(Ok(()), |home| home.kept.follow_raw_frees())?;
            *slot = Some(operand.begin_in(owner, capture)?);
        }
        work(stream)?;
        uses.iter_mut().flatten().try_for_each(|it| it.finish())
    })
}

/// Waits for a copy with borrowed host memory. That memory may be pinned, and then the driver reaches it after the call has
/// returned.
fn wait_for_copy(stream: Stream<'_>) -> Result<(), BackendError> {
    // After a failed wait the copy could outlive the borrow.
    retry_if_transient(|| stream.synchronize())
}

/// # Safety
///
/// The caller has `target` exclusively.
pub unsafe fn fill(target: Span<'_, Cuda>, value: u8) -> Result<(), BackendError> {
    // SAFETY: the span is live and the caller's alone.
    queue(target.stream.owner(), Capturable::ByAPool, [target.operand(Write)], |stream| unsafe {
        call!(cuMemsetD8Async(target.address as u64, value, target.size, stream.raw()))
    })
}

/// # Safety
///
/// The caller has `target` exclusively, and `source` is as long.
pub unsafe fn write(target: Span<'_, Cuda>, source: &[u8]) -> Result<(), BackendError> {
    let (to, from) = (target.address as u64, source.as_ptr().cast());
    queue(target.stream.owner(), Capturable::Never, [target.operand(Write)], |stream| {
        // SAFETY: the target is the caller's alone, and `queue` has made its stream's context current.
        if unsafe { target.backend.staging.upload(stream, target.stream.events(), to, source) }? {
            return Ok(());
        }
        // SAFETY: the target is the caller's alone, and `source` is borrowed until the copy has ended.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, target.size, stream.raw())) }?;
        wait_for_copy(stream)
    })
}

/// # Safety
///
/// `source` is initialised, and `target` is as long.
pub unsafe fn read(
    owner: &CudaStream,
    source: Span<'_, Cuda>,
    target: &mut [u8],
) -> Result<(), BackendError> {
    let (to, from) = (target.as_mut_ptr().cast(), source.address as u64);
    queue(owner, Capturable::Never, [source.operand(Read)], |stream| {
        // SAFETY: the source is live, and `target` is borrowed until the copy has ended.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, source.size, stream.raw())) }?;
        wait_for_copy(stream)
    })
}

/// Queues a copy of `source` on `owner`, to an address in that stream's context.
///
/// # Safety
///
/// `source` is initialised and among the `operands`. The caller has as many bytes at `to` exclusively.
unsafe fn copy_on<const N: usize>(
    owner: &CudaStream,
    capturable: Capturable,
    (to, source): (u64, &Span<'_, Cuda>),
    operands: [Operand<'_>; N],
) -> Result<(), BackendError> {
    let (from, size, there) = (source.address as u64, source.size, source.stream.stream().context);
    if Stream::of(owner).context == there {
        // SAFETY: both sides hold `size` bytes, and the target is the caller's.
        return queue(owner, capturable, operands, |stream| unsafe {
            call!(cuMemcpyDtoDAsync_v2(to, from, size, stream.raw()))
        });
    }
    // A copy between contexts invalidates a capture.
    // SAFETY: both sides hold `size` bytes in their own contexts, and the target is the caller's.
    queue(owner, Capturable::Never, operands, |stream| unsafe {
        call!(cuMemcpyPeerAsync(to, stream.context.0, from, there.0, size, stream.raw()))
    })
}

/// # Safety
///
/// The caller has `target` exclusively, and `source` is initialised and as long.
pub unsafe fn copy(target: Span<'_, Cuda>, source: Span<'_, Cuda>) -> Result<(), BackendError> {
    let operands = [source.operand(Read), target.operand(Write)];
    let ends = (target.address as u64, &source);
    // SAFETY: the caller's target is as long as the initialised source.
    unsafe { copy_on(target.stream.owner(), Capturable::ByAPool, ends, operands) }
}

/// Copies to memory of the stream's context whose uses its owner orders.
///
/// # Safety
///
/// `source` is initialised, and the caller has as many initialised bytes at `to` exclusively.
pub unsafe fn copy_to_device(
    owner: &CudaStream,
    to: u64,
    source: Span<'_, Cuda>,
) -> Result<(), BackendError> {
    // SAFETY: the caller's target is as long as the initialised source.
    unsafe { copy_on(owner, Capturable::Always, (to, &source), [source.operand(Read)]) }
}

/// Copies to pinned memory whose uses its owner orders.
///
/// # Safety
///
/// `source` is initialised and as long as `target`, whose owner keeps it until the copy has ended.
pub unsafe fn copy_to_pinned(
    owner: &CudaStream,
    source: Span<'_, Cuda>,
    target: &mut [u8],
) -> Result<(), BackendError> {
    let (to, from) = (target.as_mut_ptr().cast(), source.address as u64);
    // SAFETY: the source is live, and the target stays the copy's until it has ended.
    queue(owner, Capturable::Always, [source.operand(Read)], |stream| unsafe {
        call!(cuMemcpyDtoHAsync_v2(to, from, source.size, stream.raw()))
    })
}

/// # Safety
///
/// The caller has `target` exclusively, and `source` is initialised and as long.
pub unsafe fn upload(target: Span<'_, Cuda>, source: Span<'_, Pinned>) -> Result<(), BackendError> {
    let from: *const c_void = ptr::with_exposed_provenance(source.address);
    let operands = [source.operand(Read), target.operand(Write)];
    // SAFETY: the target is the caller's, and its use keeps the host off the source until the end.
    queue(target.stream.owner(), Capturable::ByAPool, operands, |stream| unsafe {
        call!(cuMemcpyHtoDAsync_v2(target.address as u64, from, target.size, stream.raw()))
    })
}

/// # Safety
///
/// The caller has `target` exclusively, and `source` is initialised and as long.
pub unsafe fn download(
    target: Span<'_, Pinned>,
    source: Span<'_, Cuda>,
) -> Result<(), BackendError> {
    let to: *mut c_void = ptr::with_exposed_provenance_mut(target.address);
    let operands = [target.operand(Write), source.operand(Read)];
    // SAFETY: the target is the caller's, and its use keeps the host off it until the copy has ended.
    queue(source.stream.owner(), Capturable::ByAPool, operands, |stream| unsafe {
        call!(cuMemcpyDtoHAsync_v2(to, source.address as u64, source.size, stream.raw()))
    })
}
