//! Streams and events by their raw handles, each used in its own context.

use super::driver::{Context, call, outcome, output};
use crate::backend::BackendError;
use cudarc::driver::{CudaStream, sys};

const LEGACY: usize = 0x1;
const PER_THREAD: usize = 0x2;

/// A stream that something else keeps alive. Two are equal if they are the same queue, except that
/// the per-thread handle is another queue on each thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub context: Context,
    handle: usize,
}

impl Stream {
    pub fn of(stream: &CudaStream) -> Self {
        // Null is another name for the legacy stream.
        let handle = stream.cu_stream().expose_provenance().max(LEGACY);
        Self { context: Context(stream.context().cu_ctx()), handle }
    }

    pub fn raw(self) -> sys::CUstream {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    pub fn is_per_thread(self) -> bool {
        self.handle == PER_THREAD
    }

    /// Whether somebody created it, unlike the legacy and per-thread streams.
    pub fn was_created(self) -> bool {
        self.handle > PER_THREAD
    }

    pub fn synchronize(self) -> Result<(), BackendError> {
        // SAFETY: the stream is alive.
        self.context.run(|| unsafe { call!(cuStreamSynchronize(self.raw())) })
    }

    /// Makes later work here follow `event`. If the device cannot wait, the host does.
    pub fn follow_event(self, event: sys::CUevent) -> Result<(), BackendError> {
        // SAFETY: the stream and the event are alive.
        let on_device =
            self.context.run(|| unsafe { call!(cuStreamWaitEvent(self.raw(), event, 0)) });
        // SAFETY: as above.
        on_device.or_else(|_| self.context.run(|| unsafe { call!(cuEventSynchronize(event)) }))
    }

    /// Makes later work here follow all that is now on `other`.
    pub fn follow(self, other: Self) -> Result<(), BackendError> {
        match Event::record(other) {
            Ok(event) => self.follow_event(event.handle),
            Err(_) => other.synchronize(),
        }
    }
}

/// A point on a stream.
#[derive(Debug)]
pub struct Event {
    context: Context,
    handle: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}

impl Event {
    pub(super) fn record(stream: Stream) -> Result<Self, BackendError> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        stream.context.run(|| {
            // SAFETY: the first call writes the event that the second uses, on a live stream.
            unsafe {
                let handle = output(|event| call!(cuEventCreate(event, flags)))?;
                let event = Self { context: stream.context, handle };
                call!(cuEventRecord(handle, stream.raw())).map(|()| event)
            }
        })
    }

    pub(super) fn has_passed(&self) -> Result<bool, BackendError> {
        // SAFETY: the event is alive.
        self.context.run(|| match unsafe { sys::cuEventQuery(self.handle) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => outcome("cuEventQuery", code).map(|()| true),
        })
    }

    pub(super) fn synchronize(&self) -> Result<(), BackendError> {
        // SAFETY: the event is alive.
        self.context.run(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use; the driver keeps it for waits that are queued.
        let destroy = || self.context.run(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
        // Nobody else will try again. Past that, it leaks: a `Drop` has no one to tell.
        _ = destroy().or_else(|_| destroy());
    }
}
