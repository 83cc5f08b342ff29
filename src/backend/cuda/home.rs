//! Events that are recorded after each use of a buffer on its home stream.
//!
//! Another stream normally follows a home stream through an event that is recorded on demand. That is
//! impossible while other code captures the home stream, and nothing announces such a capture. These
//! events were recorded before it began, so they can still be waited for.
//!
//! They also stand in for another thread's per-thread stream when the pool looks for idle memory. Only the
//! [legacy stream](super::legacy) could be asked instead.

use super::{
    event::{Event, EventCache, RawEvent},
    guard::GuardEvent,
    kept::KeptStream,
    marks,
    registry::Registry,
    stream::{Proxy, Stream, StreamKey},
    tail::Tail,
};
use crate::{backend::BackendError, sync::Mutex};
use once_cell::race::OnceBox;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// One stream's events, one for each party that records. All buffers of the stream share them.
#[derive(Debug)]
pub struct HomeEvents {
    /// Recorded by the backend itself.
    own: OnceBox<Event>,
    /// Recorded by cudarc after its copies and cuBLAS calls.
    guard: OnceBox<GuardEvent>,
    /// Recorded by cudarc after kernel launches.
    tail: OnceLock<Arc<Tail>>,
    /// Set once a record has failed, after which the events prove nothing.
    has_failed: AtomicBool,
    /// For a per-thread stream: whether a freed block may have work that the events do not cover.
    has_unmarked_free: Mutex<bool>,
    /// Joins the events into one.
    proxy: OnceBox<Proxy>,
    stream: StreamKey,
    cache: Arc<EventCache>,
}

impl HomeEvents {
    /// `None` for the legacy stream and proxies, which are never captured, and for the per-thread stream of no thread
    /// in particular.
    pub fn of(home: &KeptStream) -> Option<Arc<Self>> {
        static HOMES: Registry<(usize, StreamKey), HomeEvents> = Registry::new();
        let (stream, cache) = (home.stream().key(), home.events());
        if stream == stream.legacy()
            || stream.stands_for_each_threads()
            || home.raw_proxy().is_some()
        {
            return None;
        }
        let new = || {
            let (own, guard, tail, has_failed, has_unmarked_free, proxy) = Default::default();
            let cache = Arc::clone(cache);
            Self { own, guard, tail, has_failed, has_unmarked_free, proxy, stream, cache }
        };
        Some(HOMES.get_or_insert((cache.key(), stream), new))
    }

    /// Covers the work now on `stream`, which is the home stream or its proxy, and is not capturing.
    pub fn record(&self, stream: Stream<'_>) {
        let own = self.own.get_or_try_init(|| self.cache.take().map(Box::new));
        _ = self.check(own.and_then(|event| stream.record(event.raw())));
    }

    /// Like `record`, for a home stream that may be capturing.
    fn record_outside_capture(&self, stream: Stream<'_>) -> Result<(), BackendError> {
        marks::outside_capture(stream, |stream| {
            self.record(stream);
            Ok(())
        })
    }

    /// Covers the work so far on the per-thread `stream`. Another thread, or a capture, leaves that to the next fence.
    pub fn mark_free(&self, stream: Stream<'_>) {
        let mut is_unmarked = self.has_unmarked_free.lock();
        *is_unmarked = stream.goes_to_legacy() || self.record_outside_capture(stream).is_err();
    }

    /// An event after the work on the blocks that have been freed to `stream`, or `None` if that has ended.
    pub fn fence_freed(&self, stream: Stream<'_>) -> Result<Option<Event>, BackendError> {
        let mut is_unmarked = self.has_unmarked_free.lock();
        if *is_unmarked {
            self.record_outside_capture(stream)?;
            *is_unmarked = false;
        }
        drop(is_unmarked);
        let Ok(ends) = self.all() else { return marks::mark_if_busy(stream, &self.cache) };
        let mut proxy = None;
        for end in ends {
            if !end.has_passed()? {
                let new = || Proxy::new(&self.cache).map(Box::new);
                proxy.insert(self.proxy.get_or_try_init(new)?).stream().wait_for(end)?;
            }
        }
        proxy.map(|proxy| proxy.stream().record_new(&self.cache)).transpose()
    }

    /// The event for a guard of cudarc's to record.
    pub fn guard(&self) -> Option<&GuardEvent> {
        let new = || GuardEvent::new(&self.cache, self.stream, false).map(Box::new);
        self.check(self.guard.get_or_try_init(new))
    }

    /// Notes that launches on the stream record `tail`. A stream has only one tail at a time.
    pub fn set_tail(&self, tail: &Arc<Tail>) {
        self.tail.get_or_init(|| Arc::clone(tail));
    }

    fn check<T>(&self, outcome: Result<T, BackendError>) -> Option<T> {
        outcome.inspect_err(|_| self.has_failed.store(true, Relaxed)).ok()
    }

    /// Events that together cover every recorded use.
    pub fn all(&self) -> Result<impl Iterator<Item = RawEvent<'_>>, BackendError> {
        if self.has_failed.load(Relaxed) {
            return Err(BackendError::Capturing);
        }
        let guard = self.guard.get().map(GuardEvent::event).transpose()?;
        let (own, tail) = (self.own.get().map(Event::raw), self.tail.get().map(|it| it.end()));
        Ok([own, guard, tail].into_iter().flatten())
    }
}
