//! Streams by their raw handles, and ordering between them.

use super::{
    context::Context,
    driver::{call, outcome, output, release},
    event::{Event, EventCache, RawEvent},
};
use crate::backend::BackendError;
use cudarc::driver::{CudaStream, sys};
use std::{
    cell::Cell,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

const LEGACY: usize = 0x1;
const PER_THREAD: usize = 0x2;

/// The name of a stream, which may outlive it and so makes no driver call. Two are equal if they are the same queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub context: Context,
    handle: usize,
    /// The thread whose per-thread stream this is; 0 for other streams, and for that of no thread in particular.
    thread: u64,
}

/// The calling thread's id, never 0 and never reused.
/// Unlike `std`'s id, it can be read while the thread ends.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

impl StreamKey {
    pub fn new(context: Context, handle: sys::CUstream) -> Self {
        // Null is another name for the legacy stream.
        Self { context, handle: handle.expose_provenance().max(LEGACY), thread: 0 }
    }

    #[inline]
    pub fn on_this_thread(self) -> Self {
        if self.is_per_thread() { Self { thread: this_thread(), ..self } } else { self }
    }

    /// The stream that both follows and precedes all per-thread streams of the context.
    pub fn legacy(self) -> Self {
        Self { handle: LEGACY, thread: 0, ..self }
    }

    /// No handle names another thread's stream, so the legacy stream stands in for it.
    pub fn raw(self) -> sys::CUstream {
        let is_nameable = self == self.on_this_thread();
        std::ptr::with_exposed_provenance_mut(if is_nameable { self.handle } else { LEGACY })
    }

    /// A number that is unique among the live streams of a context.
    pub fn id(self) -> u64 {
        if self.thread == 0 { self.handle as u64 } else { 1 << 63 | self.thread }
    }

    #[inline]
    pub fn is_per_thread(self) -> bool {
        self.handle == PER_THREAD
    }

    /// Whether this is the per-thread stream of no thread in particular.
    pub fn stands_for_each_threads(self) -> bool {
        self.is_per_thread() && self.thread == 0
    }

    /// Whether a call on the stream goes to the legacy stream, which cannot be captured.
    #[inline]
    pub fn goes_to_legacy(self) -> bool {
        self.raw().addr() == LEGACY
    }

    /// Whether the stream came from `cuStreamCreate`, unlike the legacy and per-thread streams.
    pub fn was_created(self) -> bool {
        self.handle > PER_THREAD
    }
}

/// A stream that its owner keeps alive for `'a`, together with its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream<'a>(StreamKey, PhantomData<&'a ()>);

impl std::ops::Deref for Stream<'_> {
    type Target = StreamKey;

    #[inline]
    fn deref(&self) -> &StreamKey {
        &self.0
    }
}

impl<'a> Stream<'a> {
    /// # Safety
    ///
    /// Neither the stream nor its context is destroyed during `'a`.
    #[inline]
    pub unsafe fn new(key: StreamKey) -> Self {
        Self(key, PhantomData)
    }

    /// The queue that cudarc's work on `stream` goes to, from the calling thread.
    #[inline]
    pub fn of(stream: &'a CudaStream) -> Self {
        let key = StreamKey::new(Context::of(stream.context()), stream.cu_stream());
        Self(key.on_this_thread(), PhantomData)
    }

    #[inline]
    pub fn key(self) -> StreamKey {
        self.0
    }

    /// Whether work on the stream would go into a capture; `None` if it would break that of another stream.
    pub fn is_capturing(self) -> Result<Option<bool>, BackendError> {
        // Every use asks this. A created stream's handle names its context, so that need not be made current.
        let ask = || self.is_capturing_in_current_context();
        if self.was_created() { ask() } else { self.context.run(ask) }
    }

    /// Like `is_capturing`, but the stream's context is made current only if the driver finds none.
    pub fn is_capturing_in_current_context(self) -> Result<Option<bool>, BackendError> {
        const IMPLICIT: i32 = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as i32;
        const NO_CONTEXT: i32 = sys::CUresult::CUDA_ERROR_INVALID_CONTEXT as i32;
        // SAFETY: the stream's owner is borrowed, and the call writes one status.
        let ask = || unsafe { output(|status| call!(cuStreamIsCapturing(self.raw(), status))) };
        let answer = match ask() {
            Err(BackendError::Call { code: NO_CONTEXT, .. }) => self.context.run(ask),
            answer => answer,
        };
        match answer {
            Ok(status) => {
                Ok(Some(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE))
            }
            Err(BackendError::Call { code: IMPLICIT, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fails with `Capturing` if the stream is capturing, or is barred by another's capture.
    pub fn refuse_capture(self) -> Result<(), BackendError> {
        (self.is_capturing()? == Some(false)).then_some(()).ok_or(BackendError::Capturing)
    }

    /// Moves `event`, which is of the stream's context, past the work now on the stream.
    pub fn record(self, event: RawEvent<'_>) -> Result<(), BackendError> {
        // SAFETY: the owners of the stream and of the event are borrowed.
        self.context.run(|| unsafe { call!(cuEventRecord(event.handle(), self.raw())) })
    }

    /// An event for the work now on the stream. `events` is the cache of its context.
    pub fn record_new(self, events: &Arc<EventCache>) -> Result<Event, BackendError> {
        let event = events.take()?;
        self.record(event.raw()).map(|()| event)
    }

    pub fn is_idle(self) -> Result<bool, BackendError> {
        // SAFETY: the stream's owner is borrowed.
        self.context.run_relaxed(|| match unsafe { sys::cuStreamQuery(self.raw()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => outcome("cuStreamQuery", code).map(|()| true),
        })
    }

    /// Blocks until the work on the stream, which must not be capturing, has ended.
    pub fn synchronize(self) -> Result<(), BackendError> {
        // SAFETY: the stream's owner is borrowed.
        self.context.run_relaxed(|| unsafe { call!(cuStreamSynchronize(self.raw())) })
    }

    /// Makes later work on the stream follow `event`. Both are in one capture, or neither is in any.
    pub fn wait_for(self, event: RawEvent<'_>) -> Result<(), BackendError> {
        // SAFETY: the owners of the stream and of the event are borrowed.
        self.context.run(|| unsafe { call!(cuStreamWaitEvent(self.raw(), event.handle(), 0)) })
    }

    /// Makes later work on this stream, which is not capturing, follow `event`. If the device cannot
    /// wait, the host does.
    pub fn wait_or_block(self, event: RawEvent<'_>) -> Result<(), BackendError> {
        self.wait_for(event).or_else(|_| event.synchronize())
    }
}

/// A proxy stream: one that the backend owns, and that is fenced in place of a stream which cannot be.
#[derive(Debug)]
pub struct Proxy {
    key: StreamKey,
    /// Keeps the stream's context.
    _events: Arc<EventCache>,
}

impl Proxy {
    /// A new stream in the context of `events`.
    pub fn new(events: &Arc<EventCache>) -> Result<Self, BackendError> {
        Self::with_flags(events, sys::CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    /// Like `new`, but the stream and the legacy one follow each other.
    pub fn blocking(events: &Arc<EventCache>) -> Result<Self, BackendError> {
        Self::with_flags(events, sys::CUstream_flags::CU_STREAM_DEFAULT)
    }

    fn with_flags(
        events: &Arc<EventCache>,
        flags: sys::CUstream_flags,
    ) -> Result<Self, BackendError> {
        let (context, flags) = (Context::of(&events.context), flags as u32);
        // SAFETY: the call writes one stream.
        let create = || unsafe { output(|stream| call!(cuStreamCreate(stream, flags))) };
        Ok(Self { key: StreamKey::new(context, context.run(create)?), _events: Arc::clone(events) })
    }

    pub fn stream(&self) -> Stream<'_> {
        // SAFETY: only the proxy's drop destroys the stream.
        unsafe { Stream::new(self.key) }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // SAFETY: this is the stream's last use; the driver keeps it for the waits in it.
        release(|| self.key.context.run(|| unsafe { call!(cuStreamDestroy_v2(self.key.raw())) }));
    }
}
