//! The ends of uses, and the fences that the pool keeps of them.

use super::{
    driver::{Contained, Context, KeepCurrent, failure, sparing_stored_error},
    event::{Event, RawEvent},
    queue::CudaQueue,
    stream::Stream,
};
use crate::backend::BackendError;
use cudarc::driver::{CudaContext, CudaEvent};
use std::sync::{Arc, OnceLock};

/// Where the latest use of a buffer on some stream ends.
#[derive(Debug)]
pub enum End {
    /// It is recorded anew after each use.
    Own { event: Event, _context: Contained<Arc<CudaContext>> },
    /// The same, for cudarc's guards to record.
    Cudarc(Contained<CudaEvent>),
    /// Somewhere in this stream's work so far, which is marked only when somebody needs to know.
    Within(CudaQueue),
}

impl End {
    pub fn own(context: &Arc<CudaContext>) -> Result<Self, BackendError> {
        let event = Event::new(Context::of(context))?;
        Ok(Self::Own { event, _context: Contained::new(Arc::clone(context)) })
    }

    pub fn for_cudarc(context: &Arc<CudaContext>) -> Result<Self, BackendError> {
        let _callers_context = KeepCurrent::new();
        let event = sparing_stored_error(context, || context.new_event(None));
        Ok(Self::Cudarc(Contained::new(event.map_err(|error| failure("cuEventCreate", error))?)))
    }

    /// Makes later work on `stream` follow it.
    pub fn precede(&self, stream: Stream) -> Result<(), BackendError> {
        match self {
            Self::Own { event, .. } => stream.follow_event(**event),
            Self::Cudarc(event) => stream.follow_event(raw(event)),
            Self::Within(queue) => stream.follow(queue.stream),
        }
    }

    /// Moves it past the work now on `stream`. If that cannot be recorded, the host waits for it.
    pub fn advance(&self, stream: Stream) -> Result<(), BackendError> {
        let event = match self {
            Self::Own { event, .. } => **event,
            Self::Cudarc(event) => raw(event),
            Self::Within(_) => return Ok(()),
        };
        event.record_on(stream).or_else(|_| stream.synchronize())
    }
}

fn raw(event: &CudaEvent) -> RawEvent {
    RawEvent { context: Context::of(event.context()), handle: event.cu_event() }
}

/// A point on a stream.
#[derive(Debug)]
pub struct Fence {
    /// Before `end`, which may be all that keeps its context alive.
    mark: OnceLock<Event>,
    end: Arc<End>,
}

impl Fence {
    pub(super) fn at(event: Event, context: &Arc<CudaContext>) -> Self {
        let end = End::Own { event, _context: Contained::new(Arc::clone(context)) };
        Self { mark: OnceLock::new(), end: Arc::new(end) }
    }

    pub(super) fn after(end: &Arc<End>) -> Self {
        let fence = Self { mark: OnceLock::new(), end: Arc::clone(end) };
        // If the stream cannot be marked now, as during a capture, a later mark will do.
        _ = fence.event();
        fence
    }

    pub(super) fn event(&self) -> Result<RawEvent, BackendError> {
        match (self.mark.get(), &*self.end) {
            (Some(mark), _) => Ok(**mark),
            (None, End::Own { event, .. }) => Ok(**event),
            (None, End::Cudarc(event)) => Ok(raw(event)),
            (None, End::Within(queue)) => {
                let mark = queue.stream.mark()?;
                Ok(**self.mark.get_or_init(|| mark))
            }
        }
    }
}
