//! Ordering a buffer's uses on streams other than its home, and in graphs.
//!
//! Such a stream first waits for the home stream, and so for the block's earlier owners. The buffer
//! keeps the end of its last use on each, for conflicting uses and the block's next owner to follow.

use super::{
    capture,
    driver::Context,
    fence::{End, Fence},
    forerunners::Forerunners,
    graph::Launches,
    queue::CudaQueue,
    stream::Stream,
};
use crate::{
    backend::{BackendError, Keeper, lazy_box::LazyBox},
    sync::Mutex,
};
use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop, sys};

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// Past this many streams, the per-thread streams of further threads share one entry.
const OWN_ENTRIES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Whose guard notes the end of a use.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Guard {
    Own,
    /// Our own, for memory that the host will wait for, and so should wait for no later work.
    Exact,
    Cudarc,
}

/// What one buffer has been used on, besides its home stream.
#[derive(Debug, Default)]
pub struct Usage(LazyBox<Uses>);

/// The flags need no ordering of their own: whatever lets a use follow a write, or a free follow a
/// use, has given it.
#[derive(Debug, Default)]
struct Uses {
    /// This list only grows, so cudarc's guards can borrow its events.
    first: OnceLock<Box<Visit>>,
    graphs: Mutex<Vec<GraphUse>>,
    is_unordered: AtomicBool,
}

#[derive(Debug)]
struct Visit {
    /// Only compared: a created stream may be gone, and another may have its handle.
    stream: Stream,
    end: Arc<End>,
    has_written: AtomicBool,
    next: OnceLock<Box<Visit>>,
}

#[derive(Clone, Debug)]
struct GraphUse {
    launches: Arc<Launches>,
    has_written: bool,
    /// The graph is launched on the buffer's home stream.
    is_at_home: bool,
    /// Not so for a buffer of the graph's own pool, whose block stays the graph's anyway.
    is_kept: bool,
}

/// A use that has been ordered, and whose work is to be queued before this is dropped.
#[derive(Debug)]
pub struct Use<'a> {
    usage: &'a Usage,
    pub stream: Stream,
    /// `None` if nothing has to be noted.
    ending: Option<Ending<'a>>,
}

#[derive(Debug)]
enum Ending<'a> {
    Advance(&'a End),
    Synchronize,
}

impl Usage {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    fn uses(&self) -> &Uses {
        self.0.get_or_default()
    }

    fn visits(&self) -> impl Iterator<Item = &Visit> {
        let first = self.0.get().and_then(|uses| uses.first.get());
        std::iter::successors(first, |visit| visit.next.get()).map(|visit| &**visit)
    }

    fn graphs(&self) -> Vec<GraphUse> {
        self.0.get().map_or_else(Vec::new, |uses| uses.graphs.lock().clone())
    }

    /// From now on the buffer cannot be used, and its block is never reused.
    fn mark_unordered(&self) {
        self.uses().is_unordered.store(true, Relaxed);
    }

    #[inline]
    fn check(&self) -> Result<(), BackendError> {
        if self.0.get().is_some_and(|uses| uses.is_unordered.load(Relaxed)) {
            return Err(BackendError::Other("work on a buffer could not be ordered".into()));
        }
        Ok(())
    }

    /// Orders a use on `owner` after those that it conflicts with. Pinned memory has no `home`.
    #[inline]
    pub(crate) fn begin(
        &self,
        home: Option<&CudaQueue>,
        owner: &CudaStream,
        access: Access,
    ) -> Result<Use<'_>, BackendError> {
        self.begin_with(if home.is_some() { Guard::Own } else { Guard::Exact }, home, owner, access)
    }

    #[inline]
    fn begin_with(
        &self,
        guard: Guard,
        home: Option<&CudaQueue>,
        owner: &CudaStream,
        access: Access,
    ) -> Result<Use<'_>, BackendError> {
        let stream = Stream::of(owner);
        let mut begun = Use { usage: self, stream, ending: None };
        self.check()?;
        if let Some(launches) = capture::launches_of(stream) {
            let is_own = home.is_some_and(|home| launches.owns(home));
            self.join_graph(&launches, home, access, !is_own);
        } else if home.is_none_or(|home| home.stream != stream) {
            stream.refuse_capture()?;
            home.map_or(Ok(()), |home| stream.follow(home.stream))?;
            self.follow_conflicts(stream, access)?;
            let graph_pool = home.and_then(|home| home.graph_pool.as_deref());
            begun.ending = Some(self.note(guard, stream, owner.context(), access, graph_pool));
        } else if !self.is_empty() {
            self.follow_conflicts(stream, access)?;
        }
        Ok(begun)
    }

    /// The same where cudarc allows no failure, with the guard that it wants.
    #[inline]
    pub(crate) fn begin_for_cudarc<'a>(
        &'a self,
        home: Option<&CudaQueue>,
        owner: &'a CudaStream,
        access: Access,
    ) -> SyncOnDrop<'a> {
        match self
            .begin_with(Guard::Cudarc, home, owner, access)
            .map(|mut begun| begun.ending.take())
        {
            Ok(None | Some(Ending::Advance(End::Within(_)))) => SyncOnDrop::Record(None),
            Ok(Some(Ending::Advance(End::Cudarc(event)))) => {
                SyncOnDrop::Record(Some((event, owner)))
            }
            Ok(_) => SyncOnDrop::Sync(Some(owner)),
            Err(error) => {
                // The work cannot be stopped. cudarc's next call returns the error.
                self.mark_unordered();
                let (code, wait) = match error {
                    BackendError::Capturing => {
                        (sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None)
                    }
                    _ => (sys::CUresult::CUDA_ERROR_UNKNOWN, Some(owner)),
                };
                owner.context().record_err(code.result());
                SyncOnDrop::Sync(wait)
            }
        }
    }

    /// Notes work that is already on `queue`, and may have written.
    pub(super) fn note_past(
        &self,
        home: &CudaQueue,
        queue: &CudaQueue,
    ) -> Result<(), BackendError> {
        let stream = queue.stream;
        if let Some(launches) = capture::launches_of(stream) {
            self.join_graph(&launches, Some(home), Access::Write, true);
            return Ok(());
        }
        stream.refuse_capture()?;
        // An earlier stream may have had this handle, and its event is about to be recorded over.
        let mut own = self.visits().filter(|visit| visit.stream == stream);
        own.try_for_each(|visit| visit.end.precede(stream))?;
        let ending =
            Some(self.note(Guard::Own, stream, queue.owner.context(), Access::Write, None));
        Use { usage: self, stream, ending }.finish()
    }

    /// For uses in `context` whose ends may have gone unnoted: the host waits for them all.
    pub(crate) fn outwait_lost_uses(&self, context: &CudaContext) {
        if capture::synchronize_unless_running(Context::of(context)).is_err() {
            self.mark_unordered();
        }
    }

    fn follow_conflicts(&self, stream: Stream, access: Access) -> Result<(), BackendError> {
        let writes = access == Access::Write;
        for visit in self.visits() {
            // As in `note_past`, a visit of the same handle counts.
            if writes || visit.has_written.load(Relaxed) || visit.stream == stream {
                visit.end.precede(stream)?;
            }
        }
        let graphs = self.graphs();
        let mut conflicting = graphs.iter().filter(|graph| graph.conflicts(stream, access));
        conflicting.try_for_each(|graph| graph.launches.end.precede(stream))
    }

    fn note(
        &self,
        guard: Guard,
        stream: Stream,
        context: &Arc<CudaContext>,
        access: Access,
        graph_pool: Option<&Forerunners>,
    ) -> Ending<'_> {
        // cudarc would skip the record.
        if guard == Guard::Cudarc
            && stream.was_created()
            && !context.is_managing_stream_synchronization()
        {
            return Ending::Synchronize;
        }
        let Ok(visit) = self.visit(guard, stream, context) else { return Ending::Synchronize };
        visit.has_written.fetch_or(access == Access::Write, Relaxed);
        for graph in self.graphs().iter().filter(|graph| graph.conflicts(stream, access)) {
            graph.launches.follow_once(&visit.end);
        }
        graph_pool.inspect(|pool| pool.add_use(&visit.end));
        Ending::Advance(&visit.end)
    }

    fn visit(
        &self,
        guard: Guard,
        mut stream: Stream,
        context: &Arc<CudaContext>,
    ) -> Result<&Visit, BackendError> {
        let mut slot = &self.uses().first;
        let mut has_event = stream.was_created() || guard == Guard::Exact;
        for entries in 0.. {
            if entries == OWN_ENTRIES && stream.is_per_thread() {
                (stream, has_event) = (stream.legacy(), false);
            }
            if slot.get().is_none() {
                let end = Arc::new(match (has_event, guard) {
                    (true, Guard::Own | Guard::Exact) => End::own(context)?,
                    (true, Guard::Cudarc) => End::for_cudarc(context)?,
                    // These two outlast any owner, so they need no event until somebody asks.
                    (false, _) => {
                        End::Within(CudaQueue { stream, ..context.default_stream().into() })
                    }
                });
                let (has_written, next) = Default::default();
                _ = slot.set(Box::new(Visit { stream, end, has_written, next }));
            }
            let visit = slot.wait();
            let suits = match *visit.end {
                End::Own { .. } => has_event && guard != Guard::Cudarc,
                End::Cudarc(_) => guard == Guard::Cudarc,
                End::Within(_) => !has_event,
            };
            if suits && visit.stream == stream {
                return Ok(visit);
            }
            slot = &visit.next;
        }
        unreachable!("the list ends")
    }

    /// Makes each launch of a graph count as a use.
    pub(crate) fn join_graph(
        &self,
        launches: &Arc<Launches>,
        home: Option<&CudaQueue>,
        access: Access,
        is_kept: bool,
    ) {
        let (stream, writes) = (launches.queue.stream, access == Access::Write);
        if let Some(home) = home.filter(|home| home.stream != stream) {
            launches.follow_stream(home);
            home.graph_pool.as_deref().inspect(|pool| launches.precede_all(pool));
        }
        let visits = self.visits().filter(|visit| writes || visit.has_written.load(Relaxed));
        visits.for_each(|visit| launches.follow_once(&visit.end));

        let mut graphs = self.uses().graphs.lock();
        graphs.retain(|graph| !graph.launches.are_over());
        for other in graphs.iter().filter(|other| other.conflicts(stream, access)) {
            launches.alternate_with(&other.launches);
        }
        match graphs.iter_mut().find(|graph| Arc::ptr_eq(&graph.launches, launches)) {
            Some(known) => {
                known.has_written |= writes;
                known.is_kept |= is_kept;
            }
            None => graphs.push(GraphUse {
                launches: Arc::clone(launches),
                has_written: writes,
                is_at_home: home.is_some_and(|home| home.stream == stream),
                is_kept,
            }),
        }
    }

    /// The ends of the uses off the home stream that `access` conflicts with.
    pub(super) fn fences(&self, access: Access) -> Result<Vec<(u64, Fence)>, BackendError> {
        self.check()?;
        let writes = access == Access::Write;
        let visits = self.visits().filter(|visit| writes || visit.has_written.load(Relaxed));
        let mut fences: Vec<_> =
            visits.map(|visit| (visit.stream.id(), Fence::after(&visit.end))).collect();
        for GraphUse { launches, has_written, is_at_home, .. } in self.graphs() {
            if !is_at_home && (writes || has_written) {
                fences.push((launches.queue.stream.id(), Fence::after(&launches.end)));
            }
        }
        Ok(fences)
    }

    /// Blocks until the host may access a pinned buffer.
    pub(crate) fn wait(&self, access: Access) -> Result<(), BackendError> {
        self.fences(access)?.iter().try_for_each(|(_, fence)| fence.event()?.synchronize())
    }

    pub(super) fn keeper(&self) -> Option<Arc<Keeper>> {
        self.graphs().iter().filter(|graph| graph.is_kept).find_map(|it| it.launches.keeper())
    }
}

impl GraphUse {
    /// Whether its launches and this use need more order than one stream gives.
    fn conflicts(&self, stream: Stream, access: Access) -> bool {
        self.launches.queue.stream != stream && (self.has_written || access == Access::Write)
    }
}

impl Use<'_> {
    /// Notes the end of the use, and says if that failed.
    pub fn finish(&mut self) -> Result<(), BackendError> {
        let noted = match self.ending.take() {
            None => Ok(()),
            Some(Ending::Advance(end)) => end.advance(self.stream),
            Some(Ending::Synchronize) => self.stream.synchronize(),
        };
        noted.inspect_err(|_| self.usage.mark_unordered())
    }
}

impl Drop for Use<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.ending.is_some() {
            _ = self.finish();
        }
    }
}
