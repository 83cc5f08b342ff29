//! Beginning and ending one use of a buffer.

use super::{
    Access, Usage,
    streams::{Kind, StreamUse},
};
use crate::backend::{
    BackendError, Span,
    cuda::{
        Cuda, CudaQueue, Pinned,
        capture::{Capture, Graph},
        event::EventCache,
        guard::GuardEvent,
        marker::Marker,
        peers::Peers,
        queue,
        stream::Stream,
        tail::Tail,
    },
};
use cudarc::driver::{CudaStream, SyncOnDrop, sys};
use std::{
    ops::Range,
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Some bytes of a buffer, and what is to be done with them.
#[derive(Clone, Debug)]
pub struct Operand<'a> {
    pub(in crate::backend::cuda) usage: &'a Usage,
    /// Pinned memory has none.
    pub(in crate::backend::cuda) home: Option<&'a CudaQueue>,
    pub(in crate::backend::cuda) events: &'a Arc<EventCache>,
    peers: Option<&'a Peers>,
    pub(in crate::backend::cuda) bytes: Range<usize>,
    pub(super) access: Access,
}

/// Where a use is queued.
pub(super) struct Target<'t> {
    pub stream: Stream,
    pub capture: Option<Capture>,
    /// Of the stream's context.
    pub events: &'t Arc<EventCache>,
    /// How the use's end is marked, where it has to be; `None` if it cannot be.
    pub kind: Option<Kind>,
    /// Set for that kind of marker, outside captures.
    pub tail: Option<&'t Arc<Tail>>,
}

/// What has to happen once the work is queued.
#[derive(Debug)]
pub(super) enum Ending<'a> {
    Nothing,
    Advance(&'a StreamUse),
    RecordInCapture(&'a StreamUse),
    /// There is no marker, so the host waits.
    Synchronize,
}

/// A use that has been ordered, and whose work is to be queued before this is dropped.
#[derive(Debug)]
pub struct Use<'a> {
    usage: &'a Usage,
    stream: Stream,
    ending: Ending<'a>,
}

impl Cuda {
    #[inline]
    pub(crate) fn operand<'a>(
        &'a self,
        usage: &'a Usage,
        home: &'a CudaQueue,
        bytes: Range<usize>,
        access: Access,
    ) -> Operand<'a> {
        let peers = Some(&self.peers);
        Operand { usage, home: Some(home), events: &home.events, peers, bytes, access }
    }
}

impl Pinned {
    #[inline]
    pub(crate) fn operand<'a>(
        &'a self,
        usage: &'a Usage,
        bytes: Range<usize>,
        access: Access,
    ) -> Operand<'a> {
        Operand { usage, home: None, events: &self.events, peers: None, bytes, access }
    }
}

impl<'a> Span<'a, Cuda> {
    pub(in crate::backend::cuda) fn operand(&self, access: Access) -> Operand<'a> {
        self.backend.operand(
            self.usage,
            self.stream,
            self.address..self.address + self.size,
            access,
        )
    }
}

impl<'a> Span<'a, Pinned> {
    pub(in crate::backend::cuda) fn operand(&self, access: Access) -> Operand<'a> {
        self.backend.operand(self.usage, self.address..self.address + self.size, access)
    }
}

impl<'a> Operand<'a> {
    /// Orders a use on `owner` after those that it conflicts with.
    pub(crate) fn begin(&self, owner: &CudaStream) -> Result<Use<'a>, BackendError> {
        self.begin_in(owner, || Capture::of(Stream::of(owner)))
    }

    /// The same, for a caller that can tell which capture the stream is in.
    pub(in crate::backend::cuda) fn begin_in(
        &self,
        owner: &CudaStream,
        capture: impl FnOnce() -> Result<Option<Capture>, BackendError>,
    ) -> Result<Use<'a>, BackendError> {
        let ending = self.order_on(owner, Kind::Own, capture)?;
        Ok(Use { usage: self.usage, stream: Stream::of(owner), ending })
    }

    /// The same with the guard that cudarc wants. A failure is also stored for cudarc's next call.
    pub(crate) fn begin_guarded(
        &self,
        owner: &'a CudaStream,
    ) -> Result<SyncOnDrop<'a>, BackendError> {
        match self.order_on(owner, Kind::Guard, || Capture::of(Stream::of(owner))) {
            Ok(Ending::Advance(entry) | Ending::RecordInCapture(entry)) => match &*entry.marker {
                Marker::Guard(event) => Ok(event.guard(owner)),
                _ => Ok(SyncOnDrop::Record(None)),
            },
            Ok(Ending::Nothing) => Ok(SyncOnDrop::Record(None)),
            Ok(Ending::Synchronize) => Ok(SyncOnDrop::Sync(Some(owner))),
            Err(error) => {
                owner.context().record_err(code_of(&error).result());
                Err(error)
            }
        }
    }

    #[inline]
    fn order_on(
        &self,
        owner: &CudaStream,
        kind: Kind,
        capture: impl FnOnce() -> Result<Option<Capture>, BackendError>,
    ) -> Result<Ending<'a>, BackendError> {
        let stream = Stream::of(owner);
        if stream.goes_to_legacy() && self.needs_no_order(stream) {
            return Ok(Ending::Nothing);
        }
        stream.context.run(|| {
            let (capture, events) = (capture()?, &self.events.for_context(owner.context()));
            // The built-in streams can be marked at any later time. But the host waits for pinned
            // memory, and so should wait for no later work.
            let needs_event = stream.was_created() || self.home.is_none() || capture.is_some();
            let kind = Some(if needs_event { kind } else { Kind::Stream });
            self.order(&Target { stream, capture, events, kind, tail: None })
        })
    }

    #[inline]
    pub(super) fn is_at_home(&self, stream: Stream) -> bool {
        self.home.is_some_and(|home| home.stream == stream)
    }

    /// Outside a capture.
    #[inline]
    pub(super) fn needs_no_order(&self, stream: Stream) -> bool {
        self.is_at_home(stream) && self.usage.is_empty()
    }

    pub(super) fn order(&self, on: &Target<'_>) -> Result<Ending<'a>, BackendError> {
        self.usage.check()?;
        let (stream, is_at_home) = (on.stream, self.is_at_home(on.stream));
        if let Some(capture) = on.capture {
            return self.order_in_capture(on, capture);
        }
        if self.needs_no_order(stream) || (!is_at_home && on.kind.is_none()) {
            return Ok(Ending::Nothing);
        }
        let uses = self.usage.uses.get_or_default();
        let entry = on.kind.filter(|_| !is_at_home).map(|kind| self.entry(on, kind));
        let (entry, ending) = match entry {
            None => (None, Ending::Nothing),
            Some(Ok((entry, is_new))) => {
                if !is_new && entry.may_be_of_earlier_stream() {
                    let wait = |event| stream.wait_for(event).or_else(|_| event.synchronize());
                    entry.marker.with_event(wait)?;
                }
                (Some(entry), Ending::Advance(entry))
            }
            Some(Err(_)) => (None, Ending::Synchronize),
        };

        let graphs = uses.live_graphs();
        // Locked until the waits are queued, since another thread may use the same stream.
        let mut followed = uses.followed.lock();
        let follower = (stream, entry.map_or(0, |entry| ptr::from_ref(entry).addr()));
        let sees_all = graphs.is_empty()
            && (is_at_home || entry.is_some() && !self.usage.is_untracked.load(Relaxed));
        if !(followed.begin(follower, &self.bytes, self.access) && sees_all) {
            if stream.goes_to_legacy() {
                stream.refuse_capture()?;
            }
            self.home.map_or(Ok(()), |home| home.precede(stream))?;
            let is_own = |other| entry.is_some_and(|it| ptr::eq(it, other) && it.stream == stream);
            let mut others = uses.streams.conflicting(self.access, None).filter(|it| !is_own(*it));
            others.try_for_each(|other| other.marker.precede(stream))?;
            graphs.precede(stream, self.access)?;
            // A later stream with this handle follows the tail, even if this launch is never made.
            on.tail.filter(|_| entry.is_some()).map_or(Ok(()), |it| it.end.record_on(stream))?;
            if sees_all {
                followed.add(follower, &self.bytes, self.access);
            }
        }
        drop(followed);

        if let Some(entry) = entry {
            entry.note(self.access);
            graphs.conflicting(stream, self.access).for_each(|it| it.follow_once(&entry.marker));
            let graph_pool = self.home.and_then(|home| home.graph_pool.as_deref());
            graph_pool.inspect(|pool| pool.add_use(&entry.marker));
        }
        Ok(ending)
    }

    /// The graph keeps the buffer, and the use follows the buffer's other uses in the same capture.
    fn order_in_capture(
        &self,
        on: &Target<'_>,
        capture: Capture,
    ) -> Result<Ending<'a>, BackendError> {
        let (stream, is_at_home) = (on.stream, self.is_at_home(on.stream));
        let mut is_the_graphs_own = false;
        match capture.graph(on.events)? {
            None => return Ok(Ending::Nothing),
            Some(Graph::Foreign(graph)) => self.join_foreign_graph(&graph, capture, on.events)?,
            Some(Graph::Pool(launches)) => {
                is_the_graphs_own = self.home.is_some_and(|home| launches.owns(home));
                // The graph reuses a freed block in the order of its home stream alone.
                self.join_pool_graph(&launches, !(is_the_graphs_own && is_at_home));
            }
        }
        let follow = |queue: &CudaQueue| {
            if queue.stream == stream || queue.stream.goes_to_legacy() {
                return Ok(());
            }
            let event = queue.events.take_for_capture()?;
            event.record_on(queue.stream).and_then(|()| stream.wait_for(*event))
        };
        // The block's earlier owner may be in this capture too.
        self.home.filter(|_| is_the_graphs_own).map_or(Ok(()), follow)?;

        let kind = if is_at_home { Some(Kind::Stream) } else { on.kind };
        let entry = kind.map(|kind| self.entry(on, kind)).transpose()?.map(|(entry, _)| entry);
        if let Some(entry) = entry {
            match entry.enter_capture(capture.id) {
                // Until it is recorded in this capture, a wait for it would be illegal.
                true => entry.marker.record(stream)?,
                false if is_at_home => {}
                // An earlier stream of this capture may have had the handle.
                false => entry.marker.with_event(|event| stream.wait_for(event))?,
            }
        }
        for other in
            self.usage.uses.get_or_default().streams.conflicting(self.access, Some(capture.id))
        {
            match &*other.marker {
                _ if entry.is_some_and(|entry| ptr::eq(entry, other)) => {}
                Marker::Stream(queue) => follow(queue)?,
                marker => marker.with_event(|event| stream.wait_for(event))?,
            }
        }
        entry.inspect(|entry| entry.note(self.access));
        Ok(entry.map_or(Ending::Nothing, Ending::RecordInCapture))
    }

    pub(super) fn entry(
        &self,
        on: &Target<'_>,
        kind: Kind,
    ) -> Result<(&'a StreamUse, bool), BackendError> {
        let (events, is_in_capture) = (on.events, on.capture.is_some());
        self.usage.uses.get_or_default().streams.entry(
            on.stream,
            kind,
            is_in_capture,
            |stream, kind| {
                self.peers.inspect(|peers| peers.note_use(&events.context));
                Ok(match (kind, on.tail) {
                    (Kind::Own, _) if is_in_capture => Marker::Own(events.take_for_capture()?),
                    (Kind::Own, _) => Marker::Own(events.take()?),
                    (Kind::Guard, _) => {
                        Marker::Guard(GuardEvent::new(Arc::clone(events), stream, is_in_capture)?)
                    }
                    (Kind::Tail, Some(tail)) => Marker::Tail(Arc::clone(tail)),
                    (Kind::Tail, None) => {
                        Marker::Tail(Arc::new(Tail::new(stream, Arc::clone(events))?))
                    }
                    (Kind::Stream, _) if !stream.was_created() => {
                        Marker::Stream(CudaQueue::built_in(stream, events))
                    }
                    (Kind::Stream, _) => {
                        let gone =
                            BackendError::Other("a stream was destroyed while in use".into());
                        Marker::Stream(queue::owner_of(stream).upgrade().ok_or(gone)?.into())
                    }
                })
            },
        )
    }

    /// Notes work that is already on `queue`.
    pub(in crate::backend::cuda) fn note_past(
        &self,
        queue: &CudaQueue,
    ) -> Result<(), BackendError> {
        let (stream, events) = (queue.stream, &queue.events);
        self.usage.note_untracked();
        if let Some(capture) = Capture::of(stream)? {
            capture.graph(events)?.inspect(|graph| self.keep_for(graph, events));
            return Ok(());
        }
        stream.refuse_capture()?;
        let kind = if stream.was_created() { Kind::Own } else { Kind::Stream };
        let on = Target { stream, capture: None, events, kind: Some(kind), tail: None };
        let uses = self.usage.uses.get_or_default();
        uses.followed.lock().clear();
        let ending = match self.entry(&on, kind) {
            Ok((entry, is_new)) => {
                if !is_new && entry.may_be_of_earlier_stream() {
                    entry.marker.precede(stream)?;
                }
                entry.note(self.access);
                let graphs = uses.live_graphs();
                graphs
                    .conflicting(stream, self.access)
                    .for_each(|it| it.follow_once(&entry.marker));
                Ending::Advance(entry)
            }
            Err(_) => Ending::Synchronize,
        };
        Use { usage: self.usage, stream, ending }.finish()
    }
}

/// What cudarc's next call returns for a use that was refused.
pub(super) fn code_of(error: &BackendError) -> sys::CUresult {
    match error {
        BackendError::Capturing => sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        _ => sys::CUresult::CUDA_ERROR_UNKNOWN,
    }
}

impl Use<'_> {
    /// Notes the end of the use, and says if that failed.
    pub fn finish(&mut self) -> Result<(), BackendError> {
        let noted = match std::mem::replace(&mut self.ending, Ending::Nothing) {
            Ending::Nothing => Ok(()),
            // The graph keeps the buffer whether or not this works.
            Ending::RecordInCapture(entry) => return entry.marker.record(self.stream),
            Ending::Advance(entry) => entry.marker.advance(self.stream),
            Ending::Synchronize => self.stream.drain(),
        };
        noted.inspect_err(|_| self.usage.mark_unordered())
    }
}

impl Drop for Use<'_> {
    #[inline]
    fn drop(&mut self) {
        _ = self.finish();
    }
}
