//! One thread's freed blocks, kept for its own next requests.
//!
//! To the arena a cached block is live. Its thread verifies and rewrites the owner's half of its descriptor
//! without the pool's lock.
//!
//! **Small** blocks lie in a stack for each stream and size class. **Large** ones would keep their
//! neighbours from merging, so only the last few are kept, for a request of exactly their size, and only by the
//! thread that asked for a large block last. They all merge at the first request that none of them suits, and
//! whenever anybody looks at the pool. To users they are simply free.
//!
//! In the methods that take and put blocks, `IS_LOCKED` means that the caller has the pool's lock, and counts
//! the block for its holder itself.

mod accounting;
mod large;
mod small;

pub use accounting::has_holder;
pub use small::MAX_CACHED_SIZE;

use super::{
    blocks::Blocks,
    config::has_slab,
    holders::{ANONYMOUS, Holders},
    request::Request,
    stream::SizePool,
    taken::Issued,
};
use crate::{backend::Backend, block::Key};
use accounting::Accounting;
use large::LargeBlocks;
use small::SmallBlocks;

pub struct Cache<B: Backend> {
    pub small: SmallBlocks<B>,
    pub large: LargeBlocks<B>,
    pub accounting: Accounting,
}

impl<B: Backend> Cache<B> {
    /// `bound` is the most bytes of small blocks, and `largest` the largest of them.
    pub fn new(key: Key, bound: usize, largest: usize) -> Self {
        let (small, large) = (SmallBlocks::new(bound, largest), LargeBlocks::new());
        Self { small, large, accounting: Accounting::new(key) }
    }

    /// With a bound of 0 it takes no block, small or large.
    pub fn set_bound(&mut self, bound: usize) {
        self.small.set_bound(bound);
        self.large.close();
    }

    /// A cached block of `size` bytes.
    #[inline(always)]
    pub fn take<const IS_LOCKED: bool>(
        &mut self,
        heap: usize,
        size: usize,
        is_small: bool,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        match is_small {
            true => self.small.take::<IS_LOCKED>(&mut self.accounting, heap, size, request),
            false => self.large.take::<IS_LOCKED>(&mut self.accounting, heap, size, request),
        }
    }

    /// Frees its large blocks for a request that is about to search the large pool. The thread is the one that keeps
    /// large blocks.
    #[inline(always)]
    pub fn merge_for_request(&mut self, blocks: &mut Blocks<B>, is_plain: bool) {
        if has_slab::<B>() && self.small.bound() > 0 {
            self.large.merge_for_request(blocks, is_plain);
        } else {
            self.large.merge(blocks);
        }
    }

    /// Cuts a block of up to `size` bytes from the free lists, and counts it as this thread's.
    #[inline(always)]
    pub fn cut(
        &mut self,
        blocks: &mut Blocks<B>,
        (heap, pool): (usize, SizePool),
        request: Request<'_>,
        size: usize,
    ) -> Option<Issued<B>> {
        let placed = blocks.take(heap, pool, request, size)?;
        self.accounting.load.add(placed.size, request.size);
        Some(Issued::new(placed.handle, ANONYMOUS))
    }

    /// Adds its counts to the pool's and to its budget's, so that their peaks see what follows in order.
    #[inline(always)]
    pub fn flush(&mut self, blocks: &mut Blocks<B>) {
        self.accounting.flush_load(blocks);
        self.accounting.tally.credit.flush();
    }

    /// Frees every block, and says how many small bytes that was.
    pub fn drain(&mut self, blocks: &mut Blocks<B>) -> usize {
        self.large.merge(blocks);
        self.small.drain(blocks)
    }

    /// Reports and frees everything, and takes nothing from now on.
    pub fn close(&mut self, blocks: &mut Blocks<B>, holders: &mut Holders) {
        self.flush(blocks);
        self.drain(blocks);
        self.accounting.tally.reset(holders);
        self.set_bound(0);
    }

    /// Frees the blocks of one stream heap.
    pub fn evict_heap(&mut self, blocks: &mut Blocks<B>, heap: usize) {
        if self.large.heap() == heap {
            self.large.merge(blocks);
        }
        self.small.evict_heap(blocks, heap);
    }

    /// The host memory that it takes, apart from the cached blocks.
    pub fn metadata_bytes(&self) -> usize {
        size_of::<Self>() + self.small.heap_bytes() + self.accounting.tally.heap_bytes()
    }
}
