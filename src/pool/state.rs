//! Everything that a pool's lock protects.

use super::{Stats, source::Owned, stats::Gauge};
use crate::{
    arena::{Heap, Placed, broken},
    backend::{Backend, StoreChoice},
    block::{Body, Corruption, Store},
};
use std::{collections::VecDeque, ops::Range, ptr::NonNull};

pub(super) type StoreOf<B> = <<B as Backend>::Memory as StoreChoice>::Store;
pub(super) type IdOf<B> = <StoreOf<B> as Store>::Id;

/// What the pool keeps with each chunk of its heap.
pub(super) struct Backing<B: Backend> {
    pub region: Owned<B>,
    /// In a range, the sizes of its mappings from left to right.
    pub pieces: Vec<usize>,
}

/// A freed huge block that the device may still be using.
pub(super) struct Fenced<B: Backend> {
    pub chunk: usize,
    pub fence: B::Fence,
}

/// A block as a buffer holds it.
pub(super) struct Grant<B: Backend> {
    pub block: Placed<IdOf<B>>,
    /// Valid while the block is live.
    pub handle: NonNull<B::Handle>,
}

pub(super) struct State<B: Backend> {
    pub heap: Heap<StoreOf<B>, Backing<B>>,
    /// One for each buffer and raw block, and one for all `Pool` values. The last frees the pool.
    pub holders: usize,
    pub live_blocks: usize,
    pub live: Gauge,
    pub requested: Gauge,
    pub reserved: Gauge,
    pub fenced: VecDeque<Fenced<B>>,
    pub fenced_bytes: usize,
    /// Some work off the home stream could not be ordered, so no fence vouches for all memory.
    pub has_unordered_work: bool,
    /// The addresses returned last, which tell a double free from a foreign address.
    pub returned: VecDeque<Range<usize>>,
}

impl<B: Backend> State<B> {
    pub fn new(heap: Heap<StoreOf<B>, Backing<B>>) -> Self {
        Self {
            heap,
            holders: 1,
            live_blocks: 0,
            live: Gauge::default(),
            requested: Gauge::default(),
            reserved: Gauge::default(),
            fenced: VecDeque::new(),
            fenced_bytes: 0,
            has_unordered_work: false,
            returned: VecDeque::new(),
        }
    }

    /// Counts a block that the heap has just handed out.
    #[inline(always)]
    pub fn grant(&mut self, block: Placed<IdOf<B>>, requested: usize) -> Grant<B> {
        self.holders += 1;
        self.live_blocks += 1;
        self.live.add(block.size);
        self.requested.add(requested);
        let handle = if size_of::<B::Handle>() == 0 {
            NonNull::dangling()
        } else {
            NonNull::from(&self.heap.chunk(block.tag.chunk()).data.region.handle)
        };
        Grant { block, handle }
    }

    #[inline(always)]
    pub fn count_free(&mut self, block: &Body) {
        self.live_blocks -= 1;
        self.live.sub(block.size);
        self.requested.sub(block.requested);
    }

    /// Notes addresses as they leave the heap, so that a double free is known for one even while
    /// the backend is still taking them back.
    pub fn note_returned(&mut self, addresses: Range<usize>) {
        const REMEMBERED: usize = 1024;
        if self.returned.len() == REMEMBERED {
            self.returned.pop_front();
        }
        self.returned.push_back(addresses);
    }

    pub fn stats(&self, backend_calls: u64) -> Stats {
        let lost_bytes = self.heap.lost_bytes();
        Stats {
            live_blocks: self.live_blocks,
            live_bytes: self.live.now,
            requested_bytes: self.requested.now,
            reserved_bytes: self.reserved.now,
            idle_bytes: self.reserved.now - self.live.now - self.fenced_bytes - lost_bytes,
            fenced_bytes: self.fenced_bytes,
            lost_bytes,
            peak_live_bytes: self.live.peak,
            peak_requested_bytes: self.requested.peak,
            peak_reserved_bytes: self.reserved.peak,
            largest_free_block: self.heap.largest_free(),
            chunks: self.heap.chunks().count(),
            backend_calls,
            metadata_bytes: self.heap.metadata_bytes(),
            corrupt_blocks: self.heap.damaged_blocks(),
        }
    }

    pub fn check(&self) -> Result<(), Corruption> {
        let tally = self.heap.check()?;
        let counted = (self.live_blocks, self.live.now, self.requested.now);
        if (tally.live_blocks, tally.live_bytes, tally.requested_bytes) != counted {
            return Err(broken("the live blocks are miscounted"));
        }
        // Less is fine: memory leaves the heap before the backend is called, and is counted after.
        if self.heap.chunks().map(|(_, chunk)| chunk.len).sum::<usize>() > self.reserved.now {
            return Err(broken("the chunks hold more than is reserved"));
        }
        Ok(())
    }
}
