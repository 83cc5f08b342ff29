//! Lanes: sets of free blocks that are kept apart, and handed from one to another.
//!
//! The heap does not know why. The pool has lanes for each stream, since a block that is free for
//! one stream may still be in use as far as another can tell.

use super::{bins::Bins, heap::Heap};
use crate::block::{BlockId, Links, NOT_FREE, Store};

impl<S: Store, T> Heap<S, T> {
    /// Makes `lane` the current one.
    #[inline(always)]
    pub fn enter(&mut self, lane: usize) {
        if lane != self.lane {
            self.switch_to(lane);
        }
    }

    /// The current lane's bins are a plain field, so that a pool with one stream pays nothing.
    #[inline(never)]
    fn switch_to(&mut self, lane: usize) {
        if lane >= self.parked.len() {
            self.parked.resize_with(lane + 1, Bins::placeholder);
        }
        std::mem::swap(&mut self.bins, &mut self.parked[self.lane]);
        std::mem::swap(&mut self.bins, &mut self.parked[lane]);
        if self.bins.is_placeholder() {
            self.bins = Bins::new();
        }
        self.lane = lane;
    }

    /// Frees the bins of a lane that has no blocks.
    pub fn forget_lane(&mut self, lane: usize) {
        if lane != self.lane
            && !self.has_free_blocks(lane)
            && let Some(bins) = self.parked.get_mut(lane)
        {
            *bins = Bins::placeholder();
        }
    }

    /// The lanes that have been entered.
    pub(super) fn lanes(&self) -> impl Iterator<Item = (usize, &Bins<S::Id>)> {
        let all = (0..self.parked.len()).map(|lane| (lane, self.bins_of(lane)));
        all.filter(|(_, bins)| !bins.is_placeholder())
    }

    pub(super) fn bins_of(&self, lane: usize) -> &Bins<S::Id> {
        if lane == self.lane { &self.bins } else { &self.parked[lane] }
    }

    pub fn has_free_blocks(&self, lane: usize) -> bool {
        lane < self.parked.len() && !self.bins_of(lane).is_empty()
    }

    /// Takes time linear in the lane's blocks.
    pub fn free_bytes(&self, lane: usize) -> usize {
        let bins = self.has_free_blocks(lane).then(|| self.bins_of(lane));
        bins.map_or(0, |bins| bins.listed().map(|node| bins.node(node).size).sum())
    }

    /// The largest request that a free block of the chosen lanes holds at the default alignment.
    pub fn largest_free(&self, is_chosen: impl Fn(usize) -> bool) -> usize {
        let largest =
            self.lanes().filter(|&(lane, _)| is_chosen(lane)).map(|(_, bins)| bins.largest());
        largest.max().unwrap_or(0).saturating_sub(S::HEADER)
    }

    /// Ends a lane's epoch, and returns it. The blocks that are free now, and stay untouched, are
    /// those of this epoch or earlier ones.
    pub fn seal(&mut self, lane: usize) -> usize {
        self.enter(lane);
        self.bins.epoch += 1;
        self.bins.epoch - 1
    }

    /// Moves the blocks of `epoch` and earlier to another lane, where they merge with its own.
    pub fn transfer(&mut self, from: usize, epoch: usize, to: usize) {
        self.enter(from);
        let mut moved = Vec::new();
        for node in self.bins.listed().collect::<Vec<_>>() {
            if let Ok((id, links, body)) = self.load_free(node)
                && body.requested <= epoch
            {
                self.bins.remove(node);
                self.cache.save(id, Links { node: NOT_FREE, ..links }, body);
                moved.push(id);
            }
        }
        self.enter(to);
        for id in moved {
            if let Ok((links, body)) = self.load_if(id, |_, _, _| true) {
                self.merge_and_bin(id, links, body);
            }
        }
    }

    /// For a block that has become its chunk's last, or ceased to be: if it is free, in any lane,
    /// it belongs in another bin.
    pub(super) fn rebin(&mut self, id: S::Id) {
        let current = self.lane;
        if id != S::Id::NONE
            && self.cache.seems_free(id)
            && let Ok((_, body)) = self.load_if(id, |_, _, _| true)
        {
            self.enter(body.tag.lane());
            if let Some((links, body)) = self.free_buddy(id, |_| true) {
                self.bins.unlink(links.node);
                self.save_free(id, links, body);
            }
            self.enter(current);
        }
    }
}
