//! Fencing the work on a stream's freed blocks without using the legacy stream.
//!
//! The pool fences any of its streams whenever it looks for idle memory. No handle names another thread's per-thread
//! stream, and only the legacy stream follows it. But any call on the legacy stream invalidates a capture of a blocking
//! stream, and one may begin right after the pool has asked. So a per-thread stream is marked on its own thread, as its
//! blocks are freed, and the legacy stream is fenced through a blocking stream, which follows it.

use super::{
    event::{Event, EventCache},
    home::HomeEvents,
    marks,
    stream::{Proxy, Stream},
};
use crate::{backend::BackendError, sync::Mutex};
use once_cell::race::OnceBox;
use std::sync::Arc;

/// The state of one thread's per-thread stream.
#[derive(Debug, Default)]
pub struct ThreadFrees {
    /// Whether a freed block may have work that the home events do not cover.
    is_unmarked: Mutex<bool>,
    /// Joins the home events into one.
    proxy: OnceBox<Proxy>,
}

impl ThreadFrees {
    /// Makes `events` cover the work so far on their `stream`, or else leaves that to the next fence.
    pub fn mark(&self, events: &HomeEvents, stream: Stream<'_>) {
        let mut is_unmarked = self.is_unmarked.lock();
        *is_unmarked = stream.goes_to_legacy() || events.record_outside_capture(stream).is_err();
    }

    /// An event after the work on the blocks that have been freed to `stream`, or `None` if that has ended.
    pub fn fence(
        &self,
        events: &HomeEvents,
        stream: Stream<'_>,
        cache: &Arc<EventCache>,
    ) -> Result<Option<Event>, BackendError> {
        let mut is_unmarked = self.is_unmarked.lock();
        if *is_unmarked {
            events.record_outside_capture(stream)?;
            *is_unmarked = false;
        }
        drop(is_unmarked);
        let Ok(ends) = events.all() else { return marks::mark_if_busy(stream, cache) };
        let mut proxy = None;
        for end in ends {
            if !end.has_passed()? {
                let new = || Proxy::new(cache).map(Box::new);
                proxy.insert(self.proxy.get_or_try_init(new)?).stream().wait_for(end)?;
            }
        }
        proxy.map(|proxy| proxy.stream().record_new(cache)).transpose()
    }
}

/// A blocking stream with no work of its own. CUDA orders each call on it after the legacy stream's work.
#[derive(Debug, Default)]
pub struct LegacyFollower(OnceBox<Proxy>);

impl LegacyFollower {
    /// An event after the legacy stream's work so far, or `None` if that has ended.
    pub fn fence(&self, cache: &Arc<EventCache>) -> Result<Option<Event>, BackendError> {
        let proxy = self.0.get_or_try_init(|| Proxy::blocking(cache).map(Box::new))?;
        let end = proxy.stream().record_new(cache)?;
        Ok((!end.raw().has_passed()?).then_some(end))
    }
}
