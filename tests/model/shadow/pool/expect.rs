//! What the model says that the pool must look like, and must have answered.

use super::{Model, Owner, Subject};
use crate::shadow::{
    input::MAX_REQUEST,
    layout::{Tile, chunks_of, largest_free, tile_around_holes},
    room,
    settings::Controls,
};
use device_buddy::{
    BadFree, BlockKind, BlockState, Descriptor, Error, OutOfMemory, Shortage, backend::BackendError,
};
use std::ops::Range;

/// Blocks in these states have been freed, but are not free yet.
pub(super) const RECLAIMABLE: [BlockState; 2] = [BlockState::Cached, BlockState::Fenced];

/// A request, and how the settings say that it is to be served.
#[derive(Clone, Copy)]
pub struct Ask {
    pub size: usize,
    pub align: usize,
    pub bypasses: bool,
    /// New memory for the request is a chunk of its own.
    pub is_alone: bool,
    /// The request looks in the regions for small requests first.
    pub is_apart: bool,
    pub reserves: bool,
}

/// How things stood before a request.
pub struct Before {
    pub calls: u64,
    takes: u64,
    reserved: usize,
    fitted: bool,
}

impl<B: Subject> Model<B> {
    fn taken_in(&self, span: Range<usize>) -> impl Iterator<Item = Tile> {
        self.taken.range(span).map(|(_, block)| block.tile)
    }

    pub(super) fn in_state(&self, state: BlockState) -> impl Iterator<Item = Tile> {
        self.taken.values().map(|block| block.tile).filter(move |tile| tile.state == state)
    }

    pub(super) fn walked(&self, address: usize) -> Descriptor {
        self.pool.blocks().into_iter().find(|block| block.address == address).unwrap()
    }

    /// The `born` and the blocks of each region that has any, by address, as they would be if those
    /// in the states `as_free` were free.
    fn chunks(&self, as_free: &[BlockState]) -> Vec<(u64, Vec<Tile>)> {
        let books = self.tracker.books();
        let chunks = books.regions.iter().map(|(&start, region)| {
            let taken =
                self.taken_in(start..start + region.size).filter(|it| !as_free.contains(&it.state));
            let tiles = match Vec::from_iter(taken) {
                // The pad before a huge block is in no block.
                huge if huge.len() == 1 && huge[0].kind == BlockKind::Huge => huge,
                // Spare pages are in no block either.
                none if none.is_empty() && self.growable_regions.contains_key(&region.born) => none,
                taken => tile_around_holes(start, region.runs(), taken),
            };
            (region.born, tiles)
        });
        chunks.filter(|(_, tiles)| !tiles.is_empty()).collect()
    }

    pub(super) fn tiles(&self) -> impl Iterator<Item = Tile> + use<B> {
        self.chunks(&[]).into_iter().flat_map(|(_, tiles)| tiles)
    }

    /// Whether a free block holds the request, in the regions where it looks first.
    pub(super) fn fits(&self, ask: Ask, as_free: &[BlockState]) -> bool {
        self.chunks(as_free).iter().any(|(born, tiles)| {
            self.small_regions.contains(born) == ask.is_apart
                && tiles.iter().any(|tile| tile.holds(B::HEADER, ask.size, ask.align))
        })
    }

    pub(super) fn pinned_bytes(&self) -> usize {
        let live = self.taken_in(0..usize::MAX).filter(|tile| !RECLAIMABLE.contains(&tile.state));
        room::pinned_bytes(self.pool.backend(), &Vec::from_iter(live.map(|tile| tile.span())))
    }

    pub(super) fn can_grow(&self, ask: Ask, kept: usize) -> bool {
        ask.size <= MAX_REQUEST
            && room::can_grow(&self.pool, kept, (B::HEADER + ask.size, ask.align), ask.is_alone)
    }

    pub(super) fn is_in_fenced_region(&self, address: usize) -> bool {
        let books = self.tracker.books();
        books.regions.range(..=address).next_back().is_some_and(|(_, region)| {
            self.taken
                .values()
                .any(|it| it.region == region.born && it.tile.state == BlockState::Fenced)
        })
    }

    /// Forgets the fenced blocks that went back. If the pool `may_keep` them or a call has failed,
    /// also those that it has put to other use.
    pub(super) fn update_fenced(&mut self, may_keep: bool) {
        let books = self.tracker.books();
        let walk = (may_keep || !books.fired.is_empty()).then(|| self.pool.blocks());
        self.taken.retain(|&address, block| {
            let is_held = || books.regions.values().any(|region| region.born == block.region);
            let still_waits = || {
                walk.as_ref().is_none_or(|walk| {
                    walk.iter().any(|it| it.address == address && it.state == BlockState::Fenced)
                })
            };
            block.tile.state != BlockState::Fenced || (is_held() && still_waits())
        });
        // A range that bypasses the pool, and whose pages the backend fails to take, becomes an ordinary one.
        for block in walk.iter().flatten().filter(|it| it.kind == BlockKind::Free) {
            let born = books.regions.range(..=block.start).next_back().unwrap().1.born;
            assert_ne!(self.growable_regions.remove(&born), Some(true));
        }
    }

    /// Takes in what a request has done on its way, apart from its own block.
    pub(super) fn update_after_request(&mut self, ask: Ask, before: &Before) {
        self.may_unmap = !before.fitted && !self.can_grow(ask, before.reserved);
        self.update_cached();
        self.update_fenced(ask.is_alone || !self.can_grow(ask, before.reserved));
        if ask.is_apart && !ask.is_alone {
            let books = self.tracker.books();
            let births = books.regions.values().map(|region| region.born);
            self.small_regions.extend(births.filter(|&born| born > before.calls));
        }
    }

    pub(super) fn before(&self, ask: Ask) -> Before {
        // The thread's cache is emptied before the memory that small requests use is grown, unless
        // that is theirs alone and the cache has little.
        let has_much = self.cached_bytes()
            >= (self.tracker.books().reserved / 4)
                .max((16 * self.settings.small_limit).clamp(1 << 20, 16 << 20));
        let empties_cache = !ask.reserves && (ask.is_apart && has_much || !self.keeps_small_apart);
        let as_free = if empties_cache { &[BlockState::Cached][..] } else { &[] };
        let fitted = !ask.bypasses && self.fits(ask, as_free);
        let books = self.tracker.books();
        Before { calls: books.calls, takes: books.takes, reserved: books.reserved, fitted }
    }

    /// Checks the answer to a request, before the model takes it in.
    pub(super) fn judge(&self, ask: Ask, before: &Before, error: Option<&Error>) {
        let size = ask.size;
        if size == 0 || size > MAX_REQUEST {
            assert_eq!(self.tracker.books().calls, before.calls);
            assert_eq!(matches!(error, Some(Error::TooLarge { .. })), size > 0);
            return assert_eq!(error.is_some(), size > 0);
        }
        if before.fitted {
            assert_eq!(error, None, "a free block held {size} bytes");
            assert_eq!(self.tracker.books().takes, before.takes, "a free block held {size} bytes");
        }
        if error.is_some() {
            self.assert_nothing_was_kept(before);
        }
        match error {
            None => {}
            Some(Error::OutOfMemory(report)) => self.judge_refusal(ask, report),
            Some(Error::Backend(error)) => assert!(self.tracker.books().fired.contains(error)),
            Some(error) => panic!("{error}"),
        }
    }

    /// A refused request returns what it took, unless the backend fails that too.
    fn assert_nothing_was_kept(&self, before: &Before) {
        let books = self.tracker.books();
        if books.fired.is_empty() {
            assert!(books.reserved <= before.reserved);
            assert!(books.regions.values().all(|region| region.born <= before.calls));
        }
    }

    fn judge_refusal(&self, ask: Ask, report: &OutOfMemory) {
        let (Ask { size, align, .. }, stats) = (ask, self.pool.stats());
        assert_eq!((report.requested, report.limit), (size, self.pool.limit()));
        assert_eq!(
            (report.live_bytes, report.reserved_bytes, report.largest_free_block),
            (stats.live_bytes, stats.reserved_bytes, stats.largest_free_block)
        );
        assert!(report.cause == Shortage::Backend || report.limit.is_some());
        let regions = self.chunks(&RECLAIMABLE).into_iter();
        // What is reserved is for every request, so the regions for small ones do not count for it.
        let open = regions.filter(|(born, _)| !(ask.reserves && self.small_regions.contains(born)));
        let mut tiles = open.flat_map(|(_, tiles)| tiles);
        assert_eq!(tiles.find(|tile| tile.holds(B::HEADER, size, align)), None);
        if self.tracker.books().fired.contains(&BackendError::OutOfMemory) {
            return;
        }

        // With all idle memory returned, fresh memory for the request must still be too much.
        let pinned = self.pinned_bytes();
        assert!(!self.can_grow(ask, pinned), "{report}, with {pinned} bytes pinned");
    }

    pub(super) fn judge_bad_free(&self, address: usize, reason: BadFree) {
        let Some(tile) = self.tiles().find(|tile| tile.span().contains(&address)) else {
            // The pool remembers its last 1024 returns.
            let was_growable = self.growable_spans.iter().any(|span| span.contains(&address));
            let returned = &self.tracker.books().returned;
            if returned.len() < 1024 && self.freed.contains(&address) {
                assert_eq!(reason, BadFree::DoubleFree);
            } else if !was_growable && !returned.iter().any(|span| span.contains(&address)) {
                assert_eq!(reason, BadFree::Foreign);
            }
            return;
        };
        let payload = tile.start + B::HEADER;
        match tile.state {
            BlockState::Idle | BlockState::Cached | BlockState::Fenced | BlockState::Unmapped => {
                assert_eq!(reason, BadFree::DoubleFree)
            }
            _ if address != payload => {
                assert!(matches!(reason, BadFree::Interior { block, .. } if block == payload));
            }
            BlockState::Live => assert_eq!(reason, BadFree::Owned),
            _ => assert_eq!(reason, BadFree::DoubleFree),
        }
    }

    /// Holds every block and every statistic against the model.
    pub(super) fn compare(&mut self) {
        assert_eq!(self.pool.check(), Ok(()));
        let expected: Vec<_> = self.chunks(&[]).into_iter().map(|(_, tiles)| tiles).collect();
        let walk = chunks_of(&self.pool.blocks(), B::HEADER).into_iter();
        let mut found: Vec<_> = walk.map(|(_, tiles)| tiles).collect();
        found.sort_by_key(|tiles| tiles[0].start);
        assert_eq!(found, expected);

        let taken = self.taken.values().map(|block| block.tile);
        let live: Vec<_> = taken.filter(|tile| !RECLAIMABLE.contains(&tile.state)).collect();
        let fenced: Vec<_> = self.in_state(BlockState::Fenced).collect();
        let bytes = |tiles: &[Tile]| tiles.iter().map(|tile| tile.size).sum::<usize>();
        let requested = live.iter().map(|tile| tile.requested).sum();
        let largest = largest_free(expected.into_iter().flatten());

        let (stats, books) = (self.pool.stats(), self.tracker.books());
        assert_eq!(stats.live_blocks, live.len());
        assert_eq!(stats.live_bytes, bytes(&live));
        assert_eq!(stats.requested_bytes, requested);
        let growable = self.taken.values().filter(|it| matches!(it.owner, Owner::Growable(_)));
        let growable = Vec::from_iter(growable.map(|it| it.tile));
        let rounding = growable.iter().map(|it| it.size - it.requested).sum();
        assert_eq!((stats.growable_bytes, stats.page_rounding_bytes), (bytes(&growable), rounding));
        assert_eq!(stats.reserved_bytes, books.reserved);
        assert_eq!(stats.cached_bytes, self.cached_bytes());
        assert_eq!(self.pool.thread_cached_bytes(), self.cached_bytes());
        assert_eq!(Controls::of(&self.pool), self.controls);
        assert_eq!(stats.fenced_bytes, bytes(&fenced));
        assert_eq!(stats.idle_bytes, books.reserved - bytes(&live) - bytes(&fenced));
        assert_eq!(stats.largest_free_block, largest.saturating_sub(B::HEADER));
        assert_eq!(stats.chunks, books.regions.len());
        assert_eq!(stats.backend_calls, books.memory_calls);
        assert_eq!((stats.lost_bytes, stats.corrupt_blocks), (0, 0));

        for (peak, now) in self.peaks.iter_mut().zip([bytes(&live), requested, books.reserved]) {
            *peak = now.max(*peak);
        }
        assert_eq!([stats.peak_live_bytes, stats.peak_requested_bytes], self.peaks[..2]);
        // The backend also sees pages that a failed request maps and unmaps.
        assert!((self.peaks[2]..=books.peak).contains(&stats.peak_reserved_bytes));
        let limit = self.pool.limit().unwrap_or(usize::MAX);
        assert!(books.peak_under_limit <= limit, "the limit was passed");
        if let Some(sim) = self.backend.sim().map(|sim| sim.stats()) {
            assert_eq!((sim.reserved_bytes, sim.regions), (stats.reserved_bytes, stats.chunks));
        }
    }
}
