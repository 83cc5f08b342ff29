//! The streams that a buffer has been used on, each with the end of its last use.

use super::{Guard, Usage};
use crate::backend::{
    BackendError,
    cuda::{CudaQueue, fence::End, stream::Stream},
};
use cudarc::driver::CudaContext;
use std::sync::{Arc, OnceLock, atomic::AtomicBool};

/// Past this many streams, the per-thread streams of further threads share one entry.
const OWN_ENTRIES: usize = 8;

#[derive(Debug)]
pub struct Visit {
    /// Only compared: a created stream may be gone, and another may have its handle.
    pub stream: Stream,
    pub end: Arc<End>,
    pub has_written: AtomicBool,
    next: OnceLock<Box<Visit>>,
}

impl Usage {
    pub(super) fn visits(&self) -> impl Iterator<Item = &Visit> {
        let first = self.0.get().and_then(|uses| uses.first.get());
        std::iter::successors(first, |visit| visit.next.get()).map(|visit| &**visit)
    }

    /// The entry for `stream` that suits `guard`, which is added if need be.
    pub(super) fn visit(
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
}
