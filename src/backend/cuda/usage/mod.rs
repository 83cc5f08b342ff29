//! Ordering a buffer's uses on streams other than its home, and in graphs.
//!
//! Such a stream first waits for the home stream, and so for the block's earlier owners. The buffer
//! keeps the end of its last use on each, for conflicting uses and the block's next owner to follow.

mod graphs;
mod visits;

use super::{
    capture,
    driver::Context,
    fence::{End, Fence},
    forerunners::Forerunners,
    queue::CudaQueue,
    stream::Stream,
};
use crate::{
    backend::{BackendError, lazy_box::LazyBox},
    sync::Mutex,
};
use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop, sys};
use graphs::GraphUse;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use visits::Visit;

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
