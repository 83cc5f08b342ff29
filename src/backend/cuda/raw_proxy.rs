//! The proxy stream of a raw stream that the pool cannot keep.
//!
//! A raw stream may be destroyed as soon as the call that was given it has returned. So the home of its blocks is a
//! proxy stream, which the pool can fence at any time. Each free records an event on the raw stream, and the proxy waits
//! for that event before the pool fences it or queues work on it. The raw stream waits for the proxy at an allocation, if
//! the pool has queued anything there.

use super::{
    event::{Event, EventCache},
    stream::{Proxy, Stream},
};
use crate::{
    backend::{BackendError, Keeper},
    sync::Mutex,
};
use std::sync::{
    Arc,
    atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// What a proxy stream stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyFor {
    /// The one stream that has this id: the driver's, or ours for a thread's own stream.
    Stream(u64),
    /// Each stream that has this handle in turn, where the driver has no ids.
    Handle(u64),
    /// The launches of some graphs, on streams that the pool never sees.
    Graphs,
}

impl ProxyFor {
    /// A heap id that no stream which the pool keeps can have.
    #[inline]
    pub fn id(self) -> Option<u64> {
        match self {
            Self::Stream(id) => Some(1 << 62 | id),
            Self::Handle(handle) => Some(1 << 61 | handle),
            Self::Graphs => None,
        }
    }
}

#[derive(Debug)]
pub struct RawProxy {
    /// The id of the proxy's stream heap.
    pub id: u64,
    stands_for: ProxyFor,
    proxy: Proxy,
    /// The raw stream's work up to its latest free.
    last_free: Event,
    /// The proxy has work or waits that the raw stream does not follow yet. It changes only under `ordering`.
    is_ahead: AtomicBool,
    ordering: Mutex<()>,
    /// The freed blocks that are retained until an event has been recorded on the raw stream again.
    retained: Mutex<Option<Arc<Keeper>>>,
    has_retained: AtomicBool,
    /// How many requests for captures are drawing on the proxy's heap.
    capture_requests: AtomicUsize,
    events: Arc<EventCache>,
}

impl RawProxy {
    pub fn new(stands_for: ProxyFor, events: &Arc<EventCache>) -> Result<Self, BackendError> {
        let (last_free, proxy) = (events.take()?, Proxy::new(events)?);
        // A reused event still stands for its last owner's work, which the proxy must not wait for.
        proxy.stream().record(last_free.raw())?;
        let (is_ahead, ordering, retained, has_retained, capture_requests) = Default::default();
        Ok(Self {
            id: stands_for.id().unwrap_or(proxy.stream().id()),
            stands_for,
            proxy,
            last_free,
            is_ahead,
            ordering,
            retained,
            has_retained,
            capture_requests,
            events: Arc::clone(events),
        })
    }

    pub fn stream(&self) -> Stream<'_> {
        self.proxy.stream()
    }

    /// Notes that the proxy has work or a wait which the next owner of a block has to follow.
    pub fn note_ahead(&self) {
        let _locked = self.ordering.lock();
        self.is_ahead.store(true, Release);
    }

    /// Runs `follow` on an event at the proxy's end, if the next owner of a block has anything to wait for there.
    #[inline]
    pub fn order_next_owner(
        &self,
        follow: impl FnOnce(&Event) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        // With no id, the stream may be a new one that does not follow the earlier one's frees.
        if self.is_ahead.load(Acquire) || matches!(self.stands_for, ProxyFor::Handle(_)) {
            let _locked = self.ordering.lock();
            self.with_end(follow)?;
            self.is_ahead.store(false, Release);
        }
        Ok(())
    }

    /// Makes `stream` follow the proxy, if the next owner of a block has anything to wait for there. Others still have to.
    pub fn precede_one_of_several(&self, stream: Stream<'_>) -> Result<(), BackendError> {
        let follow = |end: &Event| stream.wait_or_block(end.raw());
        if self.is_ahead.load(Acquire) { self.with_end(follow) } else { Ok(()) }
    }

    fn with_end(
        &self,
        work: impl FnOnce(&Event) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        self.stream().context.run(|| work(&self.stream().record_new(&self.events)?))
    }

    /// Marks the work now on `stream`, which the proxy stands for and which is not capturing. It then frees the blocks
    /// that were retained until that. If the event cannot be recorded, the host waits for the stream.
    #[inline]
    pub fn record(&self, stream: Stream<'_>) -> Result<(), BackendError> {
        if let ProxyFor::Handle(_) = self.stands_for {
            // The next record may be on another stream, so the proxy waits at once. Nothing is freed, since this
            // may not be the stream that has used the retained blocks.
            let mark = || {
                stream.record_new(&self.events).and_then(|end| self.stream().wait_for(end.raw()))
            };
            return stream.context.run(|| mark().or_else(|_| stream.synchronize()));
        }
        // Taken first, so that the event covers all work up to their frees.
        let retained = self.take_retained();
        let outcome = stream.record(self.last_free.raw()).or_else(|_| stream.synchronize());
        retained.filter(|_| outcome.is_err()).inspect(|blocks| self.put_back(blocks));
        outcome
    }

    /// Makes later work on the proxy follow the raw stream's work up to its latest free.
    pub fn follow_frees(&self) -> Result<(), BackendError> {
        match self.stands_for {
            ProxyFor::Stream(_) => self.stream().wait_or_block(self.last_free.raw()),
            ProxyFor::Handle(_) | ProxyFor::Graphs => Ok(()),
        }
    }

    /// Whether `record` would free any blocks.
    #[inline]
    pub fn has_retained(&self) -> bool {
        self.has_retained.load(Relaxed) && matches!(self.stands_for, ProxyFor::Stream(_))
    }

    /// What retains a freed block until the raw stream's work so far has been marked.
    pub fn keeper(&self) -> Option<Arc<Keeper>> {
        (self.stands_for != ProxyFor::Graphs).then(|| {
            let mut retained = self.retained.lock();
            self.has_retained.store(true, Relaxed);
            Arc::clone(retained.get_or_insert_default())
        })
    }

    /// The retained blocks. The caller drops them once the raw stream's work so far has been marked, or has ended.
    #[inline]
    pub fn take_retained(&self) -> Option<Arc<Keeper>> {
        self.has_retained.load(Relaxed).then(|| {
            let mut retained = self.retained.lock();
            self.has_retained.store(false, Relaxed);
            retained.take()
        })?
    }

    /// Undoes `take_retained`.
    pub fn put_back(&self, blocks: &Arc<Keeper>) {
        self.keeper().inspect(|keeper| keeper.keep(Box::new(Arc::clone(blocks))));
    }

    /// Runs `request`, during which the pool returns no memory for this heap and writes no patterns.
    pub fn serve_capture<T>(&self, request: impl FnOnce() -> T) -> T {
        struct End<'a>(&'a AtomicUsize);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }

        self.capture_requests.fetch_add(1, Relaxed);
        let _end = End(&self.capture_requests);
        request()
    }

    pub fn is_serving_capture(&self) -> bool {
        self.capture_requests.load(Relaxed) > 0
    }
}
