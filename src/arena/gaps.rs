//! Keeping small blocks together where the memory under them can only be returned in large mappings.
//!
//! Small results that are allocated between large temporaries would each come to lie in a mapping of their own, and keep all of
//! it. So a small block that is cut from a range's free end, right after a large one, leaves a free **gap** before itself. Large
//! requests cannot use that, and later small ones find it first.

use super::heap::{Gaps, Heap, List, Miss};
use crate::block::{BlockId, Store};

/// A gap holds this many blocks like the one that it is left for, or at least the second number, and is at most a quarter of the large
/// block.
const BLOCKS_PER_GAP: usize = 32;
const FEWEST_PER_GAP: usize = 8;
const LEAST_GAP: usize = 2 << 20;

impl<S: Store, T> Heap<S, T> {
    /// Leaves gaps of up to `largest` bytes from now on.
    pub fn leave_gaps(&mut self, largest: usize) {
        let largest_block = if largest < LEAST_GAP { 0 } else { largest / BLOCKS_PER_GAP };
        self.gaps = Gaps { largest_block, are_required: true };
    }

    pub fn require_gaps(&mut self, are_required: bool) {
        self.gaps.are_required = are_required;
    }

    #[inline(always)]
    pub(super) fn may_leave_gap(&self, size: usize) -> bool {
        size <= self.gaps.largest_block
    }

    /// The gap for a block of `size` in the free block `id`, or 0.
    fn gap_in(&self, id: S::Id, size: usize) -> usize {
        let Ok((links, free)) = self.cache.load(id) else { return 0 };
        if links.left == S::Id::NONE
            || links.right != S::Id::NONE
            || !self.chunk(free.tag.chunk()).grows
        {
            return 0;
        }
        let left = free.start.saturating_sub(self.cache.presumed_start(links.left));
        let gap =
            (BLOCKS_PER_GAP * size).max(LEAST_GAP).min(left / 4) / self.granule * self.granule;
        if gap >= (FEWEST_PER_GAP * size).max(LEAST_GAP) { gap } else { 0 }
    }

    /// The gap that a range has to grow by too, for a block of `size` that no block of `list` has held.
    pub fn required_gap(&self, list: &List<S>, size: usize) -> usize {
        let tails = list.ring(super::free_list::TAILS).map(|node| list.node(node).block);
        let is_required = self.gaps.are_required && self.may_leave_gap(size);
        tails.filter(|_| is_required).map(|id| self.gap_in(id, size)).max().unwrap_or(0)
    }

    /// Splits any gap off the free block of `node`, and returns the node of the rest.
    #[inline(never)]
    pub(super) fn leave_gap(
        &mut self,
        list: &mut List<S>,
        node: u32,
        size: usize,
    ) -> Result<u32, Miss> {
        match self.gap_in(list.node(node).block, size) {
            0 => Ok(node),
            gap if list.node(node).size >= gap + size => {
                let free = self.load_free(list, node).ok_or(Miss::Corrupt)?;
                Ok(self.split_free(list, free, gap))
            }
            _ if self.gaps.are_required => Err(Miss::NoFit),
            _ => Ok(node),
        }
    }
}
