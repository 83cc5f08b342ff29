//! Spare memory for the work of a cudarc call that had to be refused.
//!
//! cudarc asks for an address in a way that cannot fail. If the use cannot be ordered, the block's
//! earlier owner may still be at work on it, and an invalid address could cost the whole context. So the
//! work goes to memory of its own, and cudarc's next call returns the error.

use super::Operand;
use crate::{
    backend::{
        BackendError,
        cuda::{
            capture::Capture,
            driver::{call, output, release},
            event::EventCache,
            guard::GuardEvent,
            stream::Stream,
        },
    },
    sync::Mutex,
};
use cudarc::driver::{CudaStream, SyncOnDrop, sys::CUdeviceptr};
use std::sync::{Arc, OnceLock};

#[derive(Debug)]
struct Sink {
    stream: Stream,
    address: CUdeviceptr,
    size: usize,
    /// `None` in a capture, whose graph keeps the buffer and so this too.
    end: Option<GuardEvent>,
    _context: Arc<EventCache>,
}

/// A list that only grows, so that cudarc's guards can borrow its events.
#[derive(Debug, Default)]
pub struct Sinks(OnceLock<Box<(Sink, Sinks)>>, Mutex<()>);

impl<'a> Operand<'a> {
    /// The address and the guard for a use on `owner` that was refused. The address is 0 if even this
    /// fails, as on a lost device.
    pub(crate) fn divert(&self, owner: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let unguarded = || SyncOnDrop::Record(None);
        self.sink(owner).map_or((0, unguarded()), |sink| {
            (sink.address, sink.end.as_ref().map_or_else(unguarded, |end| end.guard(owner)))
        })
    }

    fn sink(&self, owner: &CudaStream) -> Result<&'a Sink, BackendError> {
        let (stream, size) = (Stream::of(owner), self.bytes.len().max(1));
        let is_in_capture = Capture::of(stream)?.is_some();
        let mut list = &self.usage.uses.get_or_default().sinks;
        let _adding = list.1.lock();
        while let Some((sink, rest)) = list.0.get().map(|it| &**it) {
            if sink.stream == stream && sink.size >= size && sink.end.is_none() == is_in_capture {
                // An earlier stream may have had this handle.
                sink.end.as_ref().map_or(Ok(()), |end| stream.wait_for(end.event()?))?;
                return Ok(sink);
            }
            list = rest;
        }
        let events = self.events.for_context(owner.context());
        let end = (!is_in_capture).then(|| GuardEvent::new(Arc::clone(&events), stream, false));
        let end = end.transpose()?;
        // SAFETY: the call writes one address.
        let allocate = || unsafe { output(|address| call!(cuMemAlloc_v2(address, size))) };
        let address = stream.context.run_relaxed(allocate)?;
        let sink = Sink { stream, address, size, end, _context: events };
        let sink = &list.0.get_or_init(|| Box::new((sink, Sinks::default()))).0;
        // SAFETY: these bytes have just been allocated.
        let zero = || unsafe { call!(cuMemsetD8Async(address, 0, size, stream.raw())) };
        stream.context.run(zero).map(|()| sink)
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if self.end.as_ref().is_none_or(|end| end.event().and_then(|it| it.synchronize()).is_ok()) {
            // SAFETY: this is the memory's owner, and the work on it has ended.
            let free = || unsafe { call!(cuMemFree_v2(self.address)) };
            release(|| self.stream.context.run_relaxed(free));
        }
    }
}
