//! Events by their raw handles, each used in its own context.

use super::{
    driver::{Context, call, outcome, output},
    stream::Stream,
};
use crate::backend::BackendError;
use cudarc::driver::sys;

/// An event that something else keeps alive, and that was not recorded in a capture.
#[derive(Clone, Copy, Debug)]
pub struct RawEvent {
    pub context: Context,
    pub handle: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

impl RawEvent {
    /// `stream` is of its context, and is not capturing.
    pub fn record_on(self, stream: Stream) -> Result<(), BackendError> {
        // SAFETY: the stream and the event are alive.
        self.context.run(|| unsafe { call!(cuEventRecord(self.handle, stream.raw())) })
    }

    pub fn has_passed(self) -> Result<bool, BackendError> {
        // SAFETY: the event is alive.
        self.context.run_relaxed(|| match unsafe { sys::cuEventQuery(self.handle) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => outcome("cuEventQuery", code).map(|()| true),
        })
    }

    pub fn synchronize(self) -> Result<(), BackendError> {
        // SAFETY: the event is alive.
        self.context.run_relaxed(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }
}

/// An event of our own. Something else keeps its context alive.
#[derive(Debug)]
pub struct Event(RawEvent);

impl Event {
    pub fn new(context: Context) -> Result<Self, BackendError> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes one event.
        let handle =
            context.run(|| unsafe { output(|event| call!(cuEventCreate(event, flags))) })?;
        Ok(Self(RawEvent { context, handle }))
    }

    /// `stream` is not capturing.
    pub fn record(stream: Stream) -> Result<Self, BackendError> {
        let event = Self::new(stream.context)?;
        event.record_on(stream).map(|()| event)
    }
}

impl std::ops::Deref for Event {
    type Target = RawEvent;

    fn deref(&self) -> &RawEvent {
        &self.0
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
