//! The backend's memory: the limit, the reserved bytes, and giving memory back.

use super::{
    chunks::{Backing, Detached, Excess},
    config::{Cap, Config},
    device::{Device, SharedRegion, with_smaller_sizes},
    exchange::Exchange,
    heaps::Heaps,
    mapping_sizes::MappingSizes,
    observer::Observer,
    refusal::{Cause, Refusal, Spare},
    sleeping::{Sleeping, SleepingRun},
};
use crate::{
    backend::{Backend, BackendError, Resource},
    sync::{Mutex, MutexGuard},
};
use std::{
    cell::{Cell, RefCell},
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// In place of the bytes to leave free: the limit is not of that kind.
const NOT_SET: usize = usize::MAX;

pub struct Pages<B: Backend> {
    device: Device<B>,
    config: Config,
    /// Held while the pool grows, trims or moves blocks between streams. Only its holder raises the reserved
    /// bytes or changes the limit, so room that it has seen is still there when the backend answers.
    growth: Mutex<GrowthState<B>>,
    most: AtomicUsize,
    leave_free: AtomicUsize,
    /// Raised before memory enters the arena and lowered after it has left, so the arena never holds more.
    reserved: AtomicUsize,
    peak_reserved: AtomicUsize,
    /// The reserved bytes, and those that have no memory while the pool sleeps.
    held: AtomicUsize,
    /// The bytes taken and returned since the last `tracing` events.
    taken: AtomicUsize,
    returned: AtomicUsize,
}

/// What the growth lock guards.
pub struct GrowthState<B: Backend> {
    pub mapping_sizes: RefCell<MappingSizes>,
    pub exchange: Cell<Exchange>,
    pub sleeping: RefCell<Option<Sleeping<B>>>,
}

impl<B: Backend> Default for GrowthState<B> {
    fn default() -> Self {
        let (mapping_sizes, exchange, sleeping) = Default::default();
        Self { mapping_sizes, exchange, sleeping }
    }
}

/// Proof that the calling thread has the growth lock.
pub struct GrowthLock<'a, B: Backend>(MutexGuard<'a, GrowthState<B>>);

impl<B: Backend> Deref for GrowthLock<'_, B> {
    type Target = GrowthState<B>;

    fn deref(&self) -> &GrowthState<B> {
        &self.0
    }
}

impl<B: Backend> Pages<B> {
    pub fn new(backend: B, config: Config, cap: Cap, observer: Option<Arc<dyn Observer>>) -> Self {
        let device = Device::new(backend, &config, observer);
        let (growth, most, leave_free, reserved, peak_reserved, held, taken, returned) =
            Default::default();
        let pages = Self {
            device,
            config,
            growth,
            most,
            leave_free,
            reserved,
            peak_reserved,
            held,
            taken,
            returned,
        };
        pages.store_cap(cap);
        pages
    }

    #[inline(always)]
    pub fn device(&self) -> &Device<B> {
        &self.device
    }

    pub fn lock_growth(&self) -> GrowthLock<'_, B> {
        GrowthLock(self.growth.lock())
    }

    pub fn try_lock_growth(&self) -> Option<GrowthLock<'_, B>> {
        self.growth.try_lock().map(GrowthLock)
    }

    pub fn cap(&self) -> Cap {
        let leave_free = Some(self.leave_free.load(Relaxed)).filter(|&bytes| bytes != NOT_SET);
        Cap { most: self.most.load(Relaxed), leave_free }
    }

    pub fn set_cap(&self, _: &GrowthLock<'_, B>, cap: Cap) {
        self.store_cap(cap);
    }

    fn store_cap(&self, cap: Cap) {
        self.most.store(cap.most, Relaxed);
        self.leave_free
            .store(cap.leave_free.map_or(NOT_SET, |bytes| bytes.min(NOT_SET - 1)), Relaxed);
    }

    pub fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    pub fn peak_reserved(&self) -> usize {
        self.peak_reserved.load(Relaxed).max(self.reserved())
    }

    pub fn reset_peak(&self) {
        self.peak_reserved.store(self.reserved(), Relaxed);
    }

    pub fn count_taken(&self, lock: &GrowthLock<'_, B>, bytes: usize) {
        self.raise_reserved(lock, bytes);
        self.held.fetch_add(bytes, Relaxed);
    }

    fn raise_reserved(&self, _: &GrowthLock<'_, B>, bytes: usize) {
        self.peak_reserved.fetch_max(self.reserved.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        self.taken.fetch_add(bytes, Relaxed);
    }

    fn count_returned(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.lower_reserved(bytes);
    }

    fn lower_reserved(&self, bytes: usize) {
        self.reserved.fetch_sub(bytes, Relaxed);
        self.returned.fetch_add(bytes, Relaxed);
    }

    /// The bytes that were taken and returned since the last call.
    pub fn take_changes(&self) -> (usize, usize) {
        let take =
            |count: &AtomicUsize| if count.load(Relaxed) == 0 { 0 } else { count.swap(0, Relaxed) };
        (take(&self.taken), take(&self.returned))
    }

    /// The bytes that `cap` allows now.
    pub fn allowance(&self, cap: Cap) -> usize {
        self.allowance_and_reserved(cap).0
    }

    /// The allowance, with the reserved bytes that it rests on. Memory that another thread is returning can
    /// count as both free and reserved, so only the difference of these two is room to grow.
    fn allowance_and_reserved(&self, cap: Cap) -> (usize, usize) {
        let free = || self.device.backend().free_and_total().map_or(0, |(free, _)| free);
        let free = cap.leave_free.map(|leave_free| (free(), leave_free));
        let reserved = self.reserved();
        let allowed = free.map_or(usize::MAX, |(free, leave_free)| {
            reserved.saturating_add(free).saturating_sub(leave_free)
        });
        (allowed.min(cap.most), reserved)
    }

    /// The most that the pool could ever hold.
    pub fn ceiling(&self) -> usize {
        self.cap().most.min(self.config.backend.capacity)
    }

    /// Refuses `bytes` that would not fit an empty pool.
    pub fn check_possible(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.cap().most {
            return Err(Refusal::Hopeless(Cause::Limit));
        }
        if bytes > self.config.backend.capacity {
            return Err(Refusal::Hopeless(Cause::Memory));
        }
        if self.config.backend.address_limit.is_some_and(|limit| bytes > limit) {
            return Err(Refusal::Hopeless(Cause::Exhausted(Resource::Addresses)));
        }
        Ok(())
    }

    /// The most that may be added now, in whole `unit`s, if that is at least `needed`.
    pub fn room(
        &self,
        _: &GrowthLock<'_, B>,
        needed: usize,
        unit: usize,
        spare: Option<Spare>,
    ) -> Result<usize, Refusal> {
        self.check_possible(needed)?;
        let (limit, reserved) = self.allowance_and_reserved(self.cap());
        let capacity = self.config.backend.capacity;
        for (cause, most) in [(Cause::Limit, limit), (Cause::Memory, capacity)] {
            // Other allocators can take a pool past what it is to leave free.
            let missing = (reserved + needed).saturating_sub(most);
            if needed > 0 && missing > 0 {
                return Err(Refusal::Short { cause, missing, spare });
            }
        }
        Ok(limit.min(capacity).saturating_sub(reserved) / unit * unit)
    }

    /// Maps `span`, and up to `extra` bytes after it, in mappings of at most `most`. What was mapped is added to
    /// `mapped`, also on failure, and is not counted yet.
    ///
    /// # Safety
    ///
    /// Those bytes are unmapped pages of `range`, which is this backend's.
    pub unsafe fn map_span(
        &self,
        range: &SharedRegion<B>,
        span: Range<usize>,
        extra: usize,
        (page, most): (usize, Option<usize>),
        mapped: &mut Vec<Range<usize>>,
    ) -> Result<(), BackendError> {
        if let Some((mover, piece)) = self.device.mover().zip(most).filter(|_| !span.is_empty()) {
            // SAFETY: these pages are among those that the caller has named as unmapped.
            let mut map =
                |end| unsafe { self.device.map_run(mover, span.start..end, piece, mapped) };
            return match map(span.end + extra) {
                Err(BackendError::OutOfMemory) if extra > 0 => map(span.end),
                outcome => outcome,
            };
        }
        let mut at = span.start;
        while at < span.end + extra {
            let wanted = (span.end + extra - at).min(most.unwrap_or(usize::MAX));
            let least = span.end.saturating_sub(at).clamp(page, wanted);
            // SAFETY: these pages are among those that the caller has named as unmapped.
            let map =
                |size| unsafe { self.device.map(range, at - range.address, size) }.map(|()| size);
            let size = match with_smaller_sizes(wanted, least, page, map) {
                Err(_) if at >= span.end => break,
                size => size?,
            };
            mapped.push(at..at + size);
            at += size;
            if size < wanted && at >= span.end {
                break;
            }
        }
        Ok(())
    }

    /// Unmaps what a failed request has mapped, so that it does not keep the last of the device from others. What
    /// cannot be unmapped stays in `mapped`.
    ///
    /// # Safety
    ///
    /// `mapped` is from `map_span` on `range`, and nothing has used those bytes.
    pub unsafe fn undo_mapping(
        &self,
        range: &SharedRegion<B>,
        mapped: &mut Vec<Range<usize>>,
        queue: &B::Stream,
    ) {
        if !mapped.is_empty() && self.device.may_release(queue) {
            // SAFETY: these mappings have just been made, and were never handed out.
            _ = unsafe { self.unmap_spans(range, mapped, true, |_| ()) };
        }
    }

    /// Unmaps `spans` from right to left until one fails, and tells `unmapped` of the bytes that have gone. If it `keeps`
    /// their memory, the caller has the growth lock.
    ///
    /// # Safety
    ///
    /// Each span is one mapping of `range`, or whole pages where the backend allows that. Nothing uses them.
    unsafe fn unmap_spans(
        &self,
        range: &SharedRegion<B>,
        spans: &mut Vec<Range<usize>>,
        keeps: bool,
        unmapped: impl Fn(usize),
    ) -> Result<(), BackendError> {
        let mover = self.device.mover().filter(|_| keeps);
        while let Some(run) = spans.chunk_by(|a, b| mover.is_some() && a.end == b.start).next_back()
        {
            let span = run[0].start..run[run.len() - 1].end;
            // SAFETY: these are idle mappings with no gap, and only a mover is given more than one.
            unsafe {
                match mover {
                    Some(mover) => self.device.unmap_and_keep(mover, span.clone()),
                    None => self.device.unmap(range, span.start - range.address, span.len()),
                }
            }?;
            unmapped(span.len());
            spans.truncate(spans.len() - run.len());
        }
        Ok(())
    }

    pub fn sleeping_bytes(&self) -> usize {
        self.held().saturating_sub(self.reserved())
    }

    /// The bytes that the arena may have: those that are reserved, and those that sleep.
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Unmaps what is mapped of `run`.
    ///
    /// # Safety
    ///
    /// Nothing uses those pages until they are mapped again.
    pub unsafe fn put_to_sleep(&self, run: &mut SleepingRun<B>) -> Result<(), BackendError> {
        let count = |bytes| self.lower_reserved(bytes);
        // SAFETY: each span is one mapping, and the caller keeps them from being used.
        unsafe { self.unmap_spans(&run.region, &mut run.mapped, false, count) }
    }

    /// Maps the rest of `run`, in mappings of the size that it had. The limit has room for that, and no memory is kept.
    pub fn wake(
        &self,
        lock: &GrowthLock<'_, B>,
        run: &mut SleepingRun<B>,
    ) -> Result<(), BackendError> {
        let Some((size, ranges)) = run.mapping.zip(self.config.ranges) else { return Ok(()) };
        let end = |mapped: &[Range<usize>]| mapped.last().map_or(run.span.start, |last| last.end);
        let (start, sizes) = (end(&run.mapped), (ranges.page, Some(size)));
        // SAFETY: these are the pages that `put_to_sleep` has unmapped, and only the growth lock's holder maps.
        let outcome =
            unsafe { self.map_span(&run.region, start..run.span.end, 0, sizes, &mut run.mapped) };
        self.raise_reserved(lock, end(&run.mapped) - start);
        outcome
    }

    /// Returns the spans of `memory` to the backend, from right to left, until one fails.
    ///
    /// # Safety
    ///
    /// The device's work on them has ended.
    pub unsafe fn release_spans(
        &self,
        memory: &mut Detached<B>,
        keeps: bool,
    ) -> Result<(), BackendError> {
        let Detached { region, is_range, spans, .. } = memory;
        if *is_range {
            // SAFETY: these mappings are out of the arena, and no work on them is pending.
            return unsafe { self.unmap_spans(region, spans, keeps, |it| self.count_returned(it)) };
        }
        // SAFETY: the whole chunk is out of the arena, and no work on it is pending.
        unsafe { self.device.release(region) }?;
        spans.drain(..).for_each(|span| self.count_returned(span.len()));
        Ok(())
    }

    /// Returns detached memory. What the backend does not take becomes free space of stream heap `heap`.
    ///
    /// # Safety
    ///
    /// The device's work on it has ended.
    pub unsafe fn give_back(
        &self,
        heaps: &Heaps<B>,
        mut memory: Detached<B>,
        heap: usize,
        keeps: bool,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller has seen the work end.
        let mut outcome = unsafe { self.release_spans(&mut memory, keeps) };
        if outcome.is_ok() && !memory.is_range {
            // `memory` still has the region, so the backend's handle is dropped outside the lock.
            heaps.lock().blocks().chunks().remove(memory.chunk);
        } else if outcome.is_ok() && !heaps.lock().blocks().arena().chunk(memory.chunk).grows {
            // SAFETY: this range was a growable buffer's, so nobody else maps in it.
            outcome = unsafe { self.release_range_if_empty(heaps, memory.chunk) };
        }
        outcome.inspect_err(|_| heaps.lock().blocks().chunks().put_back(memory, heap))
    }

    /// # Safety
    ///
    /// No other thread maps in the range meanwhile, and if it has no bytes in the arena, none are mapped.
    pub unsafe fn release_range_if_empty(
        &self,
        heaps: &Heaps<B>,
        chunk: usize,
    ) -> Result<(), BackendError> {
        let range = match heaps.lock().blocks().arena().chunk(chunk) {
            range if range.len == 0 => Arc::clone(&range.data.region),
            _ => return Ok(()),
        };
        // SAFETY: nothing of the range is mapped, and the caller keeps others from mapping more.
        unsafe { self.device.counted().release_range(&range) }?;
        heaps.lock().blocks().chunks().remove(chunk);
        Ok(())
    }

    /// Returns a stream heap's free bytes. It blocks until
    /// `queue`, that heap's stream, is done with them, and says how many bytes went back.
    pub fn return_idle(
        &self,
        _: &GrowthLock<'_, B>,
        heaps: &Heaps<B>,
        (heap, queue): (usize, &B::Stream),
        excess: Excess,
    ) -> Result<usize, BackendError> {
        let page = self.config.backend.ranges.map_or(isize::MAX as usize, |ranges| ranges.page);
        let detached = heaps.lock().blocks().chunks().detach_idle(heap, &excess, page);
        let mut outcome = if detached.is_empty() { Ok(()) } else { self.device.drain_freed(queue) };
        let mut returned = 0;
        for memory in detached {
            if outcome.is_ok() {
                returned += memory.bytes();
                // SAFETY: the stream followed all work on its free blocks, and has been drained.
                outcome = unsafe { self.give_back(heaps, memory, heap, excess.keeps) };
            } else {
                heaps.lock().blocks().chunks().put_back(memory, heap);
            }
        }
        let ranges = heaps.lock().blocks().chunks().cut_off_last_holes(heap);
        outcome?;
        for chunk in ranges {
            // SAFETY: only the holder of the growth lock maps in the pool's ranges, or has their pages detached.
            unsafe { self.release_range_if_empty(heaps, chunk) }?;
        }
        Ok(returned)
    }

    /// Returns everything at the pool's end. False if a capture forbids that for now. It reads no descriptor, so
    /// damaged chunks go back too.
    ///
    /// # Safety
    ///
    /// The pool has no buffers, and is only dropped once this has given true.
    pub unsafe fn return_all(&self, heaps: &Heaps<B>) -> bool {
        // Nobody else is left to want the lock, so the backend can be called under it.
        let growth = self.lock_growth();
        let (mut locked, backend) = (heaps.lock(), self.device.backend());
        if self.reserved() > 0 {
            // Leaking is the only safe answer if the device might still be at work.
            if locked.has_unordered_work() {
                return true;
            }
            let streams = Vec::from_iter(locked.blocks().streams().streams().cloned());
            if streams.iter().any(|stream| backend.may_release(&stream.queue) == Ok(false)) {
                return false;
            }
            let mut fences = locked.deferred().oldest_from(0).flat_map(|block| &block.fences);
            let drained =
                streams.iter().try_for_each(|stream| self.device.drain_freed(&stream.queue));
            if let Err(error) =
                drained.and_then(|()| fences.try_for_each(|(_, it)| backend.wait(it)))
            {
                return error != BackendError::Capturing;
            }
        }

        let mut sleeping = growth.sleeping.take();
        // SAFETY: nothing can use the memory any more, and the device's work has ended.
        let unmap = |run| unsafe { self.put_to_sleep(run) };
        if sleeping.iter_mut().flat_map(|it| &mut it.runs).try_for_each(unmap).is_err() {
            return true;
        }
        for (_, chunk) in locked.blocks().arena().chunks() {
            let Backing { region, mappings, .. } = &chunk.data;
            // SAFETY: nothing can use the memory any more, and the device's work has ended. A range
            // is unmapped as it was mapped, and released only if all of that succeeded.
            _ = unsafe {
                match mappings {
                    None => self.device.release(region),
                    Some(mappings) => mappings
                        .all()
                        .filter(|_| sleeping.is_none())
                        .try_for_each(|it| {
                            self.device.unmap(region, it.start - region.address, it.len())
                        })
                        .and_then(|()| backend.release_range(region)),
                }
            };
        }
        true
    }
}
