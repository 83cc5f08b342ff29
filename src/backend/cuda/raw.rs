//! Streams that the backend is given by their raw handles.
//!
//! The legacy stream, the home stream and the registered ones can be marked at any time, so each is the home of its own
//! blocks. Any other can be named only during one call, and has a [proxy stream](super::raw_proxy).

use super::{
    Cuda,
    capture::Capture,
    context_wait,
    driver::unique_stream_id,
    event::Event,
    foreign::ForeignGraph,
    kept::KeptStream,
    queue::CudaQueue,
    raw_proxy::{ProxyFor, RawProxy},
    stream::{Stream, StreamKey},
};
use crate::backend::{BackendError, Keeper};
use cudarc::driver::sys;
use hashbrown::HashMap;
use std::sync::{
    Arc, PoisonError, RwLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// The streams that the user lets the pool mark at any time.
#[derive(Debug, Default)]
pub struct RegisteredStreams {
    created: RwLock<HashMap<StreamKey, CudaQueue, ahash::RandomState>>,
    /// Whether every thread's own stream is one, and so may be marked through the legacy stream.
    per_thread: AtomicBool,
}

impl RegisteredStreams {
    #[inline]
    pub fn has_per_thread(&self) -> bool {
        self.per_thread.load(Relaxed)
    }

    #[inline]
    fn find<T>(&self, stream: StreamKey, read: impl FnOnce(&CudaQueue) -> T) -> Option<T> {
        self.created.read().unwrap_or_else(PoisonError::into_inner).get(&stream).map(read)
    }
}

/// Whether a raw stream is capturing. It holds only during the call that was given the stream.
pub enum RawState<'a> {
    Plain(RawStream<'a>),
    Capturing(RawCapture<'a>),
}

impl Cuda {
    /// # Safety
    ///
    /// `handle` is a stream of this backend's context. If it is the per-thread one, no other context is current. While
    /// the result is in use, the stream is not destroyed, and neither enters nor leaves a capture.
    #[inline]
    pub(crate) unsafe fn raw_state(
        &self,
        handle: sys::CUstream,
    ) -> Result<RawState<'_>, BackendError> {
        let key = StreamKey::new(self.home.stream().context, handle).on_this_thread();
        // SAFETY: the caller keeps the stream while the result is in use, and the backend keeps the context.
        let stream = unsafe { Stream::new(key) };
        // Every allocation and free comes here, so the first question does not check which context is current.
        if !stream.goes_to_legacy()
            && stream.is_capturing_in_current_context()? == Some(true)
            && let Some(capture) = Capture::of(stream)?
        {
            return Ok(RawState::Capturing(RawCapture { backend: self, stream, capture }));
        }
        let proxy_for = if stream.is_per_thread() {
            (!self.registered.has_per_thread()).then(|| ProxyFor::Stream(stream.id()))
        } else if !stream.was_created()
            || stream == self.home.stream()
            || self.registered.find(key, |_| ()).is_some()
        {
            None
        } else {
            // SAFETY: the caller keeps the stream alive, and out of any capture.
            let id = unsafe { unique_stream_id(handle) };
            Some(id.map_or(ProxyFor::Handle(stream.id()), ProxyFor::Stream))
        };
        Ok(RawState::Plain(RawStream { backend: self, stream, proxy_for }))
    }

    /// # Safety
    ///
    /// `handle` is a stream of this backend's context, and outlives the memory of every pool of that context.
    pub(crate) unsafe fn register_stream(&self, handle: sys::CUstream) {
        let stream = StreamKey::new(self.home.stream().context, handle);
        // SAFETY: the caller keeps the stream for longer than any pool can keep the wrapper.
        let wrap = || unsafe { self.home.events().context.wrap_borrowed_stream(handle) }.into();
        if stream.was_created() {
            let mut registered =
                self.registered.created.write().unwrap_or_else(PoisonError::into_inner);
            registered.entry(stream).or_insert_with(wrap);
        } else if stream.is_per_thread() {
            self.registered.per_thread.store(true, Relaxed);
        }
    }

    fn new_proxy(&self, stands_for: ProxyFor) -> Result<CudaQueue, BackendError> {
        let proxy = RawProxy::new(stands_for, self.home.events())?;
        // SAFETY: no public handle shows the wrapper of a proxy stream, and the backend never clones it.
        Ok(CudaQueue::new(unsafe { KeptStream::of_proxy(proxy, self.home.events()) }))
    }

    /// A queue for the heaps of graphs that may be launched on any stream.
    pub(crate) fn queue_for_graphs(&self) -> Result<CudaQueue, BackendError> {
        self.new_proxy(ProxyFor::Graphs)
    }

    /// Waits for all work in the context, and frees the blocks that were retained for the raw streams among `queues`.
    pub(crate) fn synchronize_context<'a>(
        &self,
        queues: impl Iterator<Item = &'a CudaQueue>,
    ) -> Result<(), BackendError> {
        let proxies = queues.filter_map(|queue| queue.raw_proxy());
        let retained = Vec::from_iter(proxies.filter_map(|it| Some((it, it.take_retained()?))));
        context_wait::synchronize_context_unless_captured(self.home.events())
            .inspect_err(|_| retained.iter().for_each(|(proxy, blocks)| proxy.put_back(blocks)))
    }
}

impl CudaQueue {
    /// Runs `request` on a [queue for graphs](Cuda::queue_for_graphs).
    pub(crate) fn serve_capture<T>(&self, request: impl FnOnce() -> T) -> T {
        self.raw_proxy().expect("a queue for graphs is a proxy").serve_capture(request)
    }

    /// Blocks until the earlier owners of the blocks that this queue's heap has handed out are done. Nothing else could
    /// order them before launches that the pool does not see.
    pub(crate) fn wait_for_earlier_owners(&self) -> Result<(), BackendError> {
        self.raw_proxy().map_or(Ok(()), |it| it.order_next_owner(|end| end.raw().synchronize()))
    }
}

/// A raw stream that is not capturing. The `queue` that its methods take is the one with its id.
pub struct RawStream<'a> {
    backend: &'a Cuda,
    stream: Stream<'a>,
    /// `None` for a stream that can be marked at any time, and so needs no proxy.
    proxy_for: Option<ProxyFor>,
}

impl RawStream<'_> {
    /// The id of the stream's heap.
    #[inline]
    pub fn id(&self) -> u64 {
        self.proxy_for.and_then(ProxyFor::id).unwrap_or(self.stream.id())
    }

    /// A queue with the stream's id.
    pub fn open(&self) -> Result<CudaQueue, BackendError> {
        let Cuda { home, registered, .. } = self.backend;
        Ok(match self.proxy_for {
            Some(stands_for) => self.backend.new_proxy(stands_for)?,
            None if self.stream.was_created() => {
                registered.find(self.stream.key(), Clone::clone).unwrap_or_else(|| home.clone())
            }
            None if self.stream.is_per_thread() => {
                CudaQueue::from(home.events().context.per_thread_stream()).on_this_thread()
            }
            None => home.events().context.default_stream().into(),
        })
    }

    /// Makes fences on `queue` cover the stream's work so far.
    #[inline]
    pub fn precede(&self, queue: &CudaQueue) -> Result<(), BackendError> {
        queue.raw_proxy().map_or(Ok(()), |proxy| proxy.record(self.stream))
    }

    /// Frees the blocks that were retained until the stream's next call.
    #[inline]
    pub fn free_retained(&self, queue: &CudaQueue) -> Result<(), BackendError> {
        let proxy = queue.raw_proxy().filter(|proxy| proxy.has_retained());
        proxy.map_or(Ok(()), |proxy| proxy.record(self.stream))
    }

    /// Makes the stream follow the earlier owners of a block that the heap of `queue` has just handed out.
    #[inline]
    pub fn follow(&self, queue: &CudaQueue) -> Result<(), BackendError> {
        let follow = |end: &Event| self.stream.wait_or_block(end.raw());
        queue.raw_proxy().map_or(Ok(()), |proxy| proxy.order_next_owner(follow))
    }

    /// Like `precede`, for a [queue for graphs](Cuda::queue_for_graphs).
    pub fn precede_graph_heap(&self, queue: &CudaQueue) -> Result<(), BackendError> {
        let end = self.stream.record_new(self.backend.home.events())?;
        queue.stream().wait_or_block(end.raw())
    }

    /// Whether another thread would fence its heap through the legacy stream.
    pub fn is_fenced_through_legacy(&self) -> bool {
        self.stream.is_per_thread() && self.proxy_for.is_none()
    }

    /// The stream as the user of a block. A thread may end with no further call, but its stream can still be marked.
    pub fn as_user(&self) -> Self {
        Self { proxy_for: self.proxy_for.filter(|_| self.stream.was_created()), ..*self }
    }

    /// Like `follow`, for a [queue for graphs](Cuda::queue_for_graphs), whose blocks other streams get too.
    pub fn follow_graph_heap(&self, queue: &CudaQueue) -> Result<(), BackendError> {
        queue.raw_proxy().map_or(Ok(()), |proxy| proxy.precede_one_of_several(self.stream))
    }
}

/// A raw stream that is in a capture.
pub struct RawCapture<'a> {
    backend: &'a Cuda,
    stream: Stream<'a>,
    capture: Capture,
}

/// The last free on a stream handle within one capture. A capturing stream cannot be asked for its id, so each
/// call follows this in case the handle has been reused. On the same stream that adds nothing to the graph.
#[derive(Debug, Default)]
pub struct LastFree(Option<Event>);

impl RawCapture<'_> {
    /// The driver's id of the capture, unless that has been invalidated.
    pub fn id(&self) -> Option<u64> {
        self.capture.graph().map(|_| self.capture.id)
    }

    /// Tells the stream from the others that are in the capture now.
    pub fn stream_id(&self) -> u64 {
        self.stream.id()
    }

    /// What retains blocks until the graph and its launches are gone; `None` if there will be no graph.
    pub fn keeper(&self) -> Result<Option<Arc<Keeper>>, BackendError> {
        let graph = ForeignGraph::of(self.capture, self.backend.home.events())?;
        Ok(graph.and_then(|graph| graph.retained(&self.backend.released)))
    }

    /// Makes the stream follow `last`.
    pub fn follow(&self, last: &LastFree) -> Result<(), BackendError> {
        last.0.as_ref().map_or(Ok(()), |event| self.stream.wait_for(event.raw()))
    }

    /// Moves `last` past the stream's work so far.
    pub fn advance(&self, last: &mut LastFree) -> Result<(), BackendError> {
        self.follow(last)?;
        if let Some(event) = &last.0 {
            return self.stream.record(event.raw());
        }
        let event = self.backend.home.events().take_for_capture()?;
        self.stream.record(event.raw()).map(|()| last.0 = Some(event))
    }
}
