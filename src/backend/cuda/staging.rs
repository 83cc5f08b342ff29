//! A ring of pinned memory, through which small uploads go so that the host need not wait for them.

use super::{
    context::Context,
    driver::{call, output, release, retry_if_transient},
    event::{Event, EventCache, SPARE_EVENTS},
    marks,
    stream::Stream,
};
use crate::{backend::BackendError, sync::Mutex};
use std::{collections::VecDeque, ops::Range, ptr, sync::Arc};

const RING: usize = 4 << 20;

/// A larger upload takes longer than the wait for it.
const LARGEST: usize = RING / 4;

#[derive(Debug, Default)]
pub struct Staging(Mutex<Option<Ring>>);

#[derive(Debug)]
struct Ring {
    /// The address of the pinned memory, whose provenance is exposed.
    base: usize,
    /// The bytes of each copy that may be pending, and its end. Oldest first.
    pending: VecDeque<(Range<usize>, Event)>,
    /// Set once a copy's end could not be marked. The memory is then never written again, or freed.
    is_lost: bool,
    events: Arc<EventCache>,
}

impl Staging {
    /// Queues a copy of `source` to `target`, and says whether it had room for that.
    ///
    /// # Safety
    ///
    /// The caller has as many bytes at `target` exclusively. `events` is the cache of the stream's context, which is current.
    pub unsafe fn upload(
        &self,
        stream: Stream<'_>,
        events: &Arc<EventCache>,
        target: u64,
        source: &[u8],
    ) -> Result<bool, BackendError> {
        if source.len() > LARGEST {
            return Ok(false);
        }
        let mut ring = self.0.lock();
        let ring = match &mut *ring {
            Some(ring) => ring,
            none => match Ring::new(events) {
                Err(BackendError::OutOfMemory) => return Ok(false),
                ring => none.insert(ring?),
            },
        };
        let Some(offset) = ring.room_for(source.len())? else { return Ok(false) };
        let staged = ptr::with_exposed_provenance_mut::<u8>(ring.base + offset);
        // SAFETY: these bytes of the ring are in no pending copy, and the caller has the target.
        unsafe {
            staged.copy_from_nonoverlapping(source.as_ptr(), source.len());
            call!(cuMemcpyHtoDAsync_v2(target, staged.cast(), source.len(), stream.raw()))?;
        }
        match marks::record(stream, events) {
            Ok(end) => ring.pending.push_back((offset..offset + source.len(), end)),
            Err(error) => {
                // If another thread has begun a capture, its graph may read these bytes at any time.
                ring.is_lost = error == BackendError::Capturing
                    || retry_if_transient(|| stream.synchronize()).is_err();
                return Err(error);
            }
        }
        Ok(true)
    }
}

impl Ring {
    fn new(events: &Arc<EventCache>) -> Result<Self, BackendError> {
        // SAFETY: the call writes one pointer.
        let allocate = || unsafe { output(|start| call!(cuMemHostAlloc(start, RING, 0))) };
        let base = Context::of(&events.context).run_relaxed(allocate)?.expose_provenance();
        Ok(Self { base, pending: VecDeque::new(), is_lost: false, events: Arc::clone(events) })
    }

    /// The offset of `size` bytes that no pending copy reads.
    fn room_for(&mut self, size: usize) -> Result<Option<usize>, BackendError> {
        while let Some((_, end)) = self.pending.front()
            && end.raw().has_passed()?
        {
            self.pending.pop_front();
        }
        let offset = match self.pending.front().zip(self.pending.back()) {
            None => Some(0),
            Some(((oldest, _), (newest, _))) => {
                let next = newest.end.next_multiple_of(64);
                match oldest.start <= newest.start {
                    true if next + size <= RING => Some(next),
                    true => (size <= oldest.start).then_some(0),
                    false => (next + size <= oldest.start).then_some(next),
                }
            }
        };
        Ok(offset.filter(|_| !self.is_lost && self.pending.len() < SPARE_EVENTS))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let has_ended =
            |(_, end): &(_, Event)| retry_if_transient(|| end.raw().synchronize()).is_ok();
        if !self.is_lost && self.pending.iter().all(has_ended) {
            let start = ptr::with_exposed_provenance_mut(self.base);
            // SAFETY: the memory is ours, and every copy from it has ended.
            let free = || unsafe { call!(cuMemFreeHost(start)) };
            release(|| Context::of(&self.events.context).run_relaxed(free));
        }
    }
}
