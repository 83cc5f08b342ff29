//! What the model says that the pool must look like, and must have answered.

use super::{Model, Subject};
use crate::shadow::{
    input::MAX_REQUEST,
    layout::{Tile, chunks_of, largest_free, tile},
};
use device_buddy::{
    BadFree, BlockKind, BlockState, Error, Growth, OutOfMemory, Shortage, backend::BackendError,
};
use std::ops::Range;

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

    /// The blocks of each region that has any, by address.
    fn chunks(&self) -> Vec<Vec<Tile>> {
        let books = self.ledger.books();
        let chunks = books.regions.iter().map(|(&start, region)| {
            let span = start..start + region.mapped();
            match Vec::from_iter(self.taken_in(span.clone())) {
                // The pad before a huge block is in no block.
                huge if huge.len() == 1 && huge[0].kind == BlockKind::Huge => huge,
                taken => tile(span, taken),
            }
        });
        chunks.filter(|tiles| !tiles.is_empty()).collect()
    }

    pub(super) fn tiles(&self) -> impl Iterator<Item = Tile> + use<B> {
        self.chunks().into_iter().flatten()
    }

    /// The reserved bytes that no trim could return.
    pub(super) fn pinned_bytes(&self) -> usize {
        let cuts_anywhere = self.properties.ranges.unwrap().piece.is_none();
        let books = self.ledger.books();
        let pinned = books.regions.iter().filter_map(|(&start, region)| {
            let taken = self.taken_in(start..start + region.mapped());
            let used = taken.filter(|tile| tile.state != BlockState::Fenced).last()?.end() - start;
            if region.is_range && cuts_anywhere {
                return Some(used.next_multiple_of(self.page));
            }
            region.mappings.iter().map(|mapping| mapping.end).find(|&end| end >= used)
        });
        pinned.sum()
    }

    /// Forgets the fenced blocks that went back, or that became free space after a failed call.
    pub(super) fn settle_fenced(&mut self) {
        let books = self.ledger.books();
        let walk = if books.fired.is_empty() { None } else { Some(self.pool.blocks()) };
        self.taken.retain(|&address, block| {
            let is_held = || books.regions.values().any(|region| region.born == block.region);
            let still_waits = || {
                walk.as_ref().is_none_or(|walk| {
                    walk.iter().any(|it| it.address == address && it.state == BlockState::Fenced)
                })
            };
            block.tile.state != BlockState::Fenced || (is_held() && still_waits())
        });
    }

    pub(super) fn before(&self, size: usize, align: usize) -> Before {
        let fitted = self.tiles().any(|tile| tile.holds(B::HEADER, size, align));
        let books = self.ledger.books();
        Before { calls: books.calls, takes: books.takes, reserved: books.reserved, fitted }
    }

    /// Checks the answer to a request, before the model takes it in.
    pub(super) fn judge(&self, before: &Before, size: usize, align: usize, error: Option<&Error>) {
        if size == 0 || size > MAX_REQUEST {
            assert_eq!(self.ledger.books().calls, before.calls);
            assert_eq!(matches!(error, Some(Error::TooLarge { .. })), size > 0);
            return assert_eq!(error.is_some(), size > 0);
        }
        if before.fitted {
            assert_eq!(error, None, "a free block held {size} bytes");
            assert_eq!(self.ledger.books().takes, before.takes, "a free block held {size} bytes");
        }
        if error.is_some() {
            self.assert_nothing_was_kept(before);
        }
        match error {
            None => {}
            Some(Error::OutOfMemory(report)) => self.judge_refusal(report, size, align),
            Some(Error::Backend(error)) => assert!(self.ledger.books().fired.contains(error)),
            Some(error) => panic!("{error}"),
        }
    }

    /// A refused request returns what it took, unless the backend fails that too.
    fn assert_nothing_was_kept(&self, before: &Before) {
        let books = self.ledger.books();
        if books.fired.is_empty() {
            assert!(books.reserved <= before.reserved);
            assert!(books.regions.values().all(|region| region.born <= before.calls));
        }
    }

    fn judge_refusal(&self, report: &OutOfMemory, size: usize, align: usize) {
        let stats = self.pool.stats();
        assert_eq!((report.requested, report.limit), (size, self.pool.limit()));
        assert_eq!(
            (report.live_bytes, report.reserved_bytes, report.largest_free_block),
            (stats.live_bytes, stats.reserved_bytes, stats.largest_free_block)
        );
        assert!(report.cause == Shortage::Backend || report.limit.is_some());
        assert_eq!(self.tiles().find(|tile| tile.holds(B::HEADER, size, align)), None);
        if self.ledger.books().fired.contains(&BackendError::OutOfMemory) {
            return;
        }

        // With all idle memory returned, fresh memory for the request must still be too much.
        let footprint = B::HEADER + size + align.saturating_sub(self.properties.alignment);
        let in_pages = footprint.next_multiple_of(self.page);
        let as_chunk = footprint.next_multiple_of(self.properties.granularity);
        let pinned = self.pinned_bytes();
        let limit_room = self.pool.limit().unwrap_or(usize::MAX) - pinned;
        let backend_room = self.pool.backend().capacity - pinned;
        let room = limit_room.min(backend_room);

        let chunk_fits = as_chunk <= room.min(self.properties.max_chunk);
        let fits = match self.pool.growth() {
            Growth::Chunks => chunk_fits,
            // Only `reserve` may use the range here, so both ways must be open.
            _ if size >= self.huge_threshold => chunk_fits && in_pages <= room,
            // A range turns to a chunk for the last bytes of the limit, but not of the backend.
            _ => in_pages <= room || (chunk_fits && in_pages <= backend_room),
        };
        assert!(!fits, "{report}, with {pinned} bytes pinned and {footprint} needed");
    }

    pub(super) fn judge_bad_free(&self, address: usize, reason: BadFree) {
        let Some(tile) = self.tiles().find(|tile| tile.span().contains(&address)) else {
            // The pool remembers its last 1024 returns.
            let returned = &self.ledger.books().returned;
            if returned.len() < 1024 && self.freed.contains(&address) {
                assert_eq!(reason, BadFree::DoubleFree);
            } else if !returned.iter().any(|span| span.contains(&address)) {
                assert_eq!(reason, BadFree::Foreign);
            }
            return;
        };
        let payload = tile.start + B::HEADER;
        match tile.state {
            BlockState::Idle | BlockState::Fenced => assert_eq!(reason, BadFree::DoubleFree),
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
        let expected = self.chunks();
        let walk = chunks_of(&self.pool.blocks(), B::HEADER).into_iter();
        let mut found: Vec<_> = walk.map(|(_, tiles)| tiles).collect();
        found.sort_by_key(|tiles| tiles[0].start);
        assert_eq!(found, expected);

        let taken = self.taken.values().map(|block| block.tile);
        let (fenced, live): (Vec<_>, Vec<_>) = taken.partition(|it| it.state == BlockState::Fenced);
        let bytes = |tiles: &[Tile]| tiles.iter().map(|tile| tile.size).sum::<usize>();
        let requested = live.iter().map(|tile| tile.requested).sum();
        let largest = largest_free(expected.into_iter().flatten());

        let (stats, books) = (self.pool.stats(), self.ledger.books());
        assert_eq!(stats.live_blocks, live.len());
        assert_eq!(stats.live_bytes, bytes(&live));
        assert_eq!(stats.requested_bytes, requested);
        assert_eq!(stats.reserved_bytes, books.reserved);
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
        assert!(books.peak <= self.pool.limit().unwrap_or(usize::MAX), "the limit was passed");
        if let Some(sim) = self.backend.sim().map(|sim| sim.stats()) {
            assert_eq!((sim.reserved_bytes, sim.regions), (stats.reserved_bytes, stats.chunks));
        }
    }
}
