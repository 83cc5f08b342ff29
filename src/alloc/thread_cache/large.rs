//! The last few large blocks that a thread has freed, which have not merged yet.

use super::accounting::Accounting;
use crate::{
    alloc::{blocks::Blocks, config::HandleOf, holders::HolderId, request::Request, taken::Issued},
    backend::Backend,
};
use std::hint::select_unpredictable;

/// On the traces, more blocks than this serve hardly any more requests.
const MOST: usize = 4;

/// They are all of one stream heap.
pub struct LargeBlocks<B: Backend> {
    heap: usize,
    len: usize,
    /// How many it takes before they all merge.
    room: usize,
    /// The size is 0 where there is no block.
    sizes: [usize; MOST],
    starts: [usize; MOST],
    blocks: [HandleOf<B>; MOST],
}

impl<B: Backend> LargeBlocks<B> {
    pub fn new() -> Self {
        let blocks = [HandleOf::<B>::NONE; MOST];
        Self { heap: 0, len: 0, room: 0, sizes: [0; MOST], starts: [0; MOST], blocks }
    }

    pub fn heap(&self) -> usize {
        self.heap
    }

    /// Takes no more blocks until the next `merge_for_request`.
    pub fn close(&mut self) {
        self.room = 0;
    }

    /// The lowest block of exactly `size` bytes. Taking the lowest keeps a range's end free. On the traces that costs
    /// at most 0.5 points of efficiency, where taking the youngest costs 1.6.
    #[inline(always)]
    pub fn take<const IS_LOCKED: bool>(
        &mut self,
        accounting: &mut Accounting,
        heap: usize,
        size: usize,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        let (mut at, mut lowest) = (0, usize::MAX);
        for other in 0..MOST {
            let start =
                select_unpredictable(self.sizes[other] == size, self.starts[other], usize::MAX);
            (at, lowest) = (select_unpredictable(start < lowest, other, at), start.min(lowest));
        }
        (lowest != usize::MAX && heap == self.heap).then_some(())?;
        // SAFETY: a place whose size is not 0 has a block of this cache.
        let taken = unsafe { accounting.hand_out::<B, IS_LOCKED>(self.blocks[at], request) }?;
        self.len -= 1;
        let last = self.len % MOST;
        // Field by field, as they were stored: a wider load would wait for the stores.
        let HandleOf::<B> { record, tag, id } = self.blocks[last];
        self.blocks[at] = HandleOf::<B> { record, tag, id };
        (self.sizes[at], self.starts[at]) = (self.sizes[last], self.starts[last]);
        self.sizes[last] = 0;
        Some(taken)
    }

    /// Takes a block unless it is damaged or there is no room, and returns its size.
    ///
    /// # Safety
    ///
    /// The caller owns the block, a live `Arena` block of this pool, and gives it up if this succeeds.
    #[inline(always)]
    pub unsafe fn put<const IS_LOCKED: bool>(
        &mut self,
        accounting: &mut Accounting,
        heap: usize,
        block: HandleOf<B>,
        holder: HolderId,
    ) -> Option<usize> {
        if self.heap != heap {
            (self.len == 0).then(|| self.heap = heap)?;
        }
        (self.len < self.room).then_some(())?;
        // SAFETY: the caller owns the live block.
        let (record, body) = unsafe { accounting.verify::<B>(block) }?;
        let at = self.len % MOST;
        self.blocks[at] = accounting.take_in::<B, IS_LOCKED>(block, holder, (record, body))?;
        (self.sizes[at], self.starts[at]) = (body.size, body.start);
        self.len += 1;
        Some(body.size)
    }

    /// Frees them all.
    #[inline(always)]
    pub fn merge(&mut self, blocks: &mut Blocks<B>) {
        let len = std::mem::take(&mut self.len).min(MOST);
        if len > 0 {
            let listed = (0..len).rev().map(|at| (self.blocks[at], self.sizes[at]));
            // SAFETY: the cache owned these, with their references, and no longer lists them.
            unsafe { blocks.free_cached(self.heap, listed) };
            self.sizes = [0; MOST];
        }
    }

    /// Frees them all before a request searches the large pool, and makes room for later ones.
    ///
    /// There is never room for all the blocks that are out, so a pool whose large buffers have all been freed is as
    /// good as new. The exception is a lone block that `is_plain`, which lies where a new pool would put it anyway.
    #[inline(always)]
    pub fn merge_for_request(&mut self, blocks: &mut Blocks<B>, is_plain: bool) {
        self.merge(blocks);
        self.room = blocks.large_blocks().clamp(usize::from(is_plain), MOST);
    }
}
