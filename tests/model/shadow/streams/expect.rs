//! When the pool may grow, block the host or refuse, and what it must look like afterwards.

use super::{Model, bytes_of};
use crate::shadow::{room, spy::overlap};
use device_buddy::{BlockKind, BlockState, Descriptor, Error, backend::BackendError};
use std::ops::Range;

/// A request, and how the caller's settings say that it is to be served.
#[derive(Clone, Copy)]
pub struct Ask {
    pub size: usize,
    pub align: usize,
    pub bypasses: bool,
    /// New memory for the request is a chunk of its own.
    pub is_alone: bool,
    pub reserves: bool,
}

/// How things stood before a request.
pub struct Before {
    takes: u64,
    host_waits: u64,
    /// The device was done, and idle memory outside the caches held the request.
    could_reuse: bool,
    /// Growth or device-side waits could serve the request.
    could_avoid_blocking: bool,
    returns: usize,
    /// There was room to grow, no huge block was on its way back, and no range was vacant.
    must_keep_all: bool,
}

impl Model {
    /// The most that the pool can hold.
    pub(super) fn ceiling(&self) -> usize {
        self.pool().limit().unwrap_or(usize::MAX).min(self.pool().backend().capacity)
    }

    pub(super) fn pinned_bytes(&self) -> usize {
        // From the walk, since a block from a cache may be longer than its buffer.
        let blocks = self.blocks_where(|block| block.state == BlockState::Live);
        let live: Vec<_> =
            blocks.iter().map(|block| block.start..block.start + block.size).collect();
        room::pinned_bytes(self.pool().backend(), &live)
    }

    pub(super) fn has_fenced_huge_block(&self) -> bool {
        let waits = |it: &Descriptor| it.kind == BlockKind::Huge && it.state == BlockState::Fenced;
        !self.blocks_where(waits).is_empty()
    }

    fn blocks_where(&self, is_chosen: impl Fn(&Descriptor) -> bool) -> Vec<Descriptor> {
        self.pool().blocks().into_iter().filter(is_chosen).collect()
    }

    /// Whether some run of usable blocks would hold the request if they were merged.
    fn fits_among(&self, ask: Ask, is_usable: impl Fn(&Descriptor) -> bool) -> bool {
        // What is reserved must not lie in the memory for small requests, which is not told apart here.
        if ask.reserves && self.settings.separates_small {
            return false;
        }
        let blocks = self.blocks_where(is_usable);
        blocks.chunk_by(|left, right| left.right == Some(right.start)).any(|run| {
            let last = run[run.len() - 1];
            run[0].start.next_multiple_of(ask.align) + ask.size <= last.start + last.size
        })
    }

    fn fits_in_freed_memory(&self, ask: Ask) -> bool {
        self.fits_among(ask, |block| {
            !(matches!(block.state, BlockState::Live | BlockState::Unmapped)
                || block.kind == BlockKind::Huge && self.is_in_growable_region(block.start))
        })
    }

    fn is_in_growable_region(&self, address: usize) -> bool {
        let books = self.tracker.books();
        let region = books.regions.range(..=address).next_back();
        region.is_some_and(|(_, region)| self.growable_regions.contains(&region.born))
    }

    fn can_grow(&self, ask: Ask, kept: usize) -> bool {
        room::can_grow(self.pool(), kept, (ask.size, ask.align), ask.is_alone)
    }

    pub(super) fn before(&self, ask: Ask) -> Before {
        let (takes, reserved) = {
            let books = self.tracker.books();
            (books.takes, books.reserved)
        };
        let (host_waits, is_seen_idle) = {
            let device = self.backend.device();
            (device.host_waits, device.reports_idle && device.timeline.is_idle())
        };
        let is_idle = |block: &Descriptor| {
            block.kind != BlockKind::Huge
                && matches!(block.state, BlockState::Idle | BlockState::Fenced)
        };
        let could_reuse = is_seen_idle
            && !ask.bypasses
            && !self.settings.separates_small
            && self.fits_among(ask, is_idle);
        // Huge blocks that pile up behind a slow device are waited for, or the pool would grow without bound.
        let could_avoid_blocking = !(ask.is_alone && self.has_fenced_huge_block())
            && (self.can_grow(ask, reserved) || (!ask.bypasses && self.fits_in_freed_memory(ask)));
        let bases = Vec::from_iter(self.tracker.books().regions.keys().copied());
        let has_vacant_range = bases.into_iter().any(|base| self.is_in_growable_region(base));
        let must_keep_all =
            self.can_grow(ask, reserved) && !has_vacant_range && !self.has_fenced_huge_block();
        let returns = self.tracker.books().returned.len();
        Before { takes, host_waits, could_reuse, could_avoid_blocking, returns, must_keep_all }
    }

    /// Checks the answer to a request, before the model takes it in.
    pub(super) fn judge(&self, ask: Ask, before: &Before, error: Option<&Error>) {
        let fired = self.tracker.books().fired.clone();
        let (host_waits, is_capturing) = {
            let device = self.backend.device();
            (device.host_waits, device.is_capturing)
        };
        if is_capturing || (fired.is_empty() && before.could_avoid_blocking) {
            assert_eq!(host_waits, before.host_waits, "the host blocked for {} bytes", ask.size);
        }
        if fired.is_empty() && before.could_reuse {
            assert_eq!(self.tracker.books().takes, before.takes, "finished work kept memory");
        }
        if fired.is_empty() && before.must_keep_all {
            let returned = &self.tracker.books().returned[before.returns..];
            assert_eq!(returned, [], "memory went back with no pressure");
        }
        match error {
            None => {}
            Some(Error::Backend(error)) => assert!(fired.contains(error), "{error}"),
            // A stream that is being captured keeps its blocks.
            Some(Error::OutOfMemory(_)) if fired.contains(&BackendError::Capturing) => {}
            Some(Error::OutOfMemory(report)) => {
                assert!(!self.fits_in_freed_memory(ask), "{report}, with memory stranded");
                let kept = match is_capturing {
                    true => self.tracker.books().reserved,
                    false => self.pinned_bytes(),
                };
                let is_excused = fired.contains(&BackendError::OutOfMemory);
                assert!(
                    is_excused || !self.can_grow(ask, kept),
                    "{report}, with {kept} bytes kept"
                );
            }
            Some(error) => panic!("{error}"),
        }
    }

    /// `reserved` is from before the trim, which was made on `queue`.
    pub(super) fn judge_trim(&self, reserved: usize, queue: usize, outcome: Result<usize, Error>) {
        let fired = self.tracker.books().fired.clone();
        match outcome {
            Err(Error::Backend(BackendError::Capturing)) if self.backend.device().is_capturing => {}
            Err(Error::Backend(error)) => assert!(fired.contains(&error), "{error}"),
            Err(error) => panic!("{error}"),
            Ok(returned) => {
                assert_eq!(returned, reserved - self.tracker.books().reserved);
                if fired.is_empty() {
                    assert_eq!(reserved - returned, self.pinned_bytes());
                    self.assert_only_needed_streams_are_held(queue);
                }
            }
        }
    }

    /// Of the bytes that were live at the start of a step, those that still are have not been among
    /// the spans returned since the first `returns`.
    pub(super) fn assert_none_returned(&self, live: &[Range<usize>], returns: usize) {
        let books = self.tracker.books();
        for bytes in live.iter().filter(|bytes| self.live.contains_key(&bytes.start)) {
            let returned = books.returned[returns..].iter().find(|span| overlap(span, bytes));
            assert_eq!(returned, None, "it was under the live {bytes:x?}");
        }
    }

    /// After a trim, whose own stream now has all the free blocks.
    fn assert_only_needed_streams_are_held(&self, trimmer: usize) {
        for queue in self.backend.device().held_queues() {
            let is_needed = queue == trimmer
                || (queue < super::SHARED_STREAMS && self.handles.contains_key(&queue))
                || self.threads.iter().any(|thread| thread.queue == queue)
                || self.live.values().any(|live| live.home == queue);
            assert!(is_needed, "the pool still holds queue {queue}");
        }
    }

    pub(super) fn compare(&self) {
        assert_eq!(self.pool().check(), Ok(()));
        let (blocks, stats) = (self.pool().blocks(), self.pool().stats());
        let in_state = |state| blocks.iter().filter(move |block| block.state == state);
        let bytes = |state| in_state(state).map(|block| block.size).sum::<usize>();

        let mut found: Vec<_> =
            in_state(BlockState::Live).map(|it| it.address..it.address + it.requested).collect();
        found.sort_by_key(|bytes| bytes.start);
        assert_eq!(found, Vec::from_iter(self.live.values().map(|live| bytes_of(&live.buffer))));

        let books = self.tracker.books();
        assert_eq!(stats.live_blocks, self.live.len());
        assert_eq!(stats.requested_bytes, found.iter().map(|bytes| bytes.len()).sum::<usize>());
        assert_eq!(stats.live_bytes, bytes(BlockState::Live));
        assert_eq!(stats.cached_bytes, bytes(BlockState::Cached));
        assert_eq!(stats.fenced_bytes, bytes(BlockState::Fenced));
        assert_eq!(stats.idle_bytes, books.reserved - stats.live_bytes - stats.fenced_bytes);
        assert_eq!((stats.reserved_bytes, stats.chunks), (books.reserved, books.regions.len()));
        assert_eq!(stats.backend_calls, books.memory_calls);
        assert_eq!((stats.lost_bytes, stats.corrupt_blocks), (0, 0));
        assert!(books.peak <= self.ceiling(), "the limit was passed");

        let running = 1 + self.threads.iter().filter(|thread| thread.worker.is_some()).count();
        assert!(stats.cached_bytes <= running * self.settings.thread_cache);
    }
}
