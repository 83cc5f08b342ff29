//! Ordering a buffer's use on streams other than the home stream.
//!
//! Such a stream first waits for the home stream, and so for the block's earlier owners. The buffer
//! keeps an event for each such stream, which the home stream waits for before it reuses the block.

use super::{driver::KeepCurrent, stream::Stream};
use crate::backend::BackendError;
use cudarc::driver::{CudaEvent, CudaStream, SyncOnDrop, sys};
use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The streams that one buffer has been used on, besides the home stream.
///
/// The list only grows, so cudarc's guards can borrow its events. The flags need no ordering of
/// their own: whatever lets a use follow a write, or a free follow a use, has given it.
#[derive(Debug, Default)]
pub struct Usage {
    first: OnceLock<Box<Visit>>,
    is_unordered: AtomicBool,
}

#[derive(Debug)]
struct Visit {
    /// Only compared: the stream may be gone, and another may have its handle.
    stream: Stream,
    last_use: CudaEvent,
    has_written: AtomicBool,
    next: OnceLock<Box<Visit>>,
}

impl Usage {
    fn visits(&self) -> impl Iterator<Item = &Visit> {
        std::iter::successors(self.first.get(), |visit| visit.next.get()).map(|visit| &**visit)
    }

    /// From now on the buffer cannot be used, and its block is never reused.
    pub(super) fn mark_unordered(&self) {
        self.is_unordered.store(true, Relaxed);
    }

    /// Makes later work on `stream` follow the noted uses that `access` conflicts with.
    #[inline]
    pub(super) fn order(&self, stream: Stream, access: Access) -> Result<(), BackendError> {
        if self.is_unordered.load(Relaxed) {
            return Err(BackendError::Other("work on a buffer could not be ordered".into()));
        }
        for visit in self.visits() {
            // A new stream with an old one's handle is about to record over that one's event.
            if access == Access::Write || visit.has_written.load(Relaxed) || visit.stream == stream
            {
                stream.follow_event(visit.last_use.cu_event())?;
            }
        }
        Ok(())
    }

    /// Orders a use on `stream`, and returns the guard that notes its end.
    pub(super) fn begin<'a>(
        &'a self,
        home: Stream,
        stream: &'a CudaStream,
        access: Access,
    ) -> SyncOnDrop<'a> {
        let raw = Stream::of(stream);
        let after_home = if raw == home { Ok(()) } else { raw.follow(home) };
        if after_home.and_then(|()| self.order(raw, access)).is_err() {
            // cudarc lets this neither fail nor stop the work. Its next call returns the error.
            self.mark_unordered();
            stream.context().record_err(sys::CUresult::CUDA_ERROR_UNKNOWN.result());
        }
        if raw == home {
            return SyncOnDrop::Record(None);
        }
        // cudarc records only while it has a created stream, and only this one is sure to last.
        if raw.was_created()
            && stream.context().is_managing_stream_synchronization()
            && let Some(visit) = self.visit(stream)
        {
            visit.has_written.fetch_or(access == Access::Write, Relaxed);
            return SyncOnDrop::Record(Some((&visit.last_use, stream)));
        }
        SyncOnDrop::Sync(Some(stream))
    }

    fn visit(&self, stream: &CudaStream) -> Option<&Visit> {
        let raw = Stream::of(stream);
        let mut slot = &self.first;
        loop {
            let visit = match slot.get() {
                Some(visit) => visit,
                None => {
                    // cudarc would hand a stored error to this call, in place of the user's next.
                    let stored = stream.context().check_err();
                    let last_use = stream.context().new_event(None);
                    stream.context().record_err(stored);
                    let last_use = last_use.ok()?;
                    let (has_written, next) = Default::default();
                    slot.get_or_init(|| {
                        Box::new(Visit { stream: raw, last_use, has_written, next })
                    })
                }
            };
            if visit.stream == raw {
                return Some(visit);
            }
            slot = &visit.next;
        }
    }
}

impl Drop for Usage {
    #[inline]
    fn drop(&mut self) {
        if let Some(visits) = self.first.take() {
            let _callers_context = KeepCurrent::new();
            drop(visits);
        }
    }
}
