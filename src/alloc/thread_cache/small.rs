//! A thread's small blocks, in a stack for each stream and size class.

use super::accounting::Accounting;
use crate::{
    alloc::{
        blocks::Blocks,
        config::HandleOf,
        holders::{ANONYMOUS, HolderId},
        request::Request,
        stream::SizePool,
        taken::Issued,
    },
    arena::bin_of,
    backend::Backend,
};
use std::cmp::Reverse;

pub const MAX_CACHED_SIZE: usize = 16 << 20;

/// Eight classes to a doubling, so a cached block is at most an eighth larger than its request needs.
const CLASSES: usize = 8 * (MAX_CACHED_SIZE.ilog2() as usize + 1);

/// The most blocks, and the most bytes, that one refill adds to a stack.
const BATCH_BLOCKS: usize = 16;
const BATCH_BYTES: usize = 1 << 20;

struct Cached<B: Backend> {
    block: HandleOf<B>,
    size: usize,
}

/// The small blocks of one stream heap and size class.
struct Stack<B: Backend> {
    blocks: Vec<Cached<B>>,
    /// How many blocks its next refill adds. It grows with each miss, so a size that is rare takes none.
    batch: usize,
}

impl<B: Backend> Default for Stack<B> {
    fn default() -> Self {
        Self { blocks: Vec::new(), batch: 0 }
    }
}

impl<B: Backend> Stack<B> {
    /// Gives up its `count` oldest blocks. It had too many, so its refills start small again.
    fn remove_oldest(&mut self, count: usize) -> impl Iterator<Item = Cached<B>> {
        self.batch = 0;
        self.blocks.drain(..count)
    }
}

#[inline(always)]
fn stack_index(heap: usize, size: usize) -> StackIndex {
    (heap, bin_of(size) / 4)
}

/// A stream heap and a size class.
type StackIndex = (usize, usize);

/// The stacks of each stream heap that has had a block here.
struct Stacks<B: Backend> {
    by_heap: Vec<Vec<Stack<B>>>,
    /// The stacks that they all have memory for.
    capacity: usize,
}

impl<B: Backend> Stacks<B> {
    #[inline(always)]
    fn get_mut(&mut self, (heap, class): StackIndex) -> Option<&mut Stack<B>> {
        self.by_heap.get_mut(heap)?.get_mut(class)
    }

    fn get_or_add(&mut self, (heap, class): StackIndex) -> &mut Stack<B> {
        if heap >= self.by_heap.len() {
            self.by_heap.resize_with(heap + 1, Vec::new);
        }
        let stacks = &mut self.by_heap[heap];
        if class >= stacks.len() {
            self.capacity -= stacks.capacity();
            stacks.resize_with(class + 1, Stack::default);
            self.capacity += stacks.capacity();
        }
        &mut stacks[class]
    }
}

pub struct SmallBlocks<B: Backend> {
    stacks: Stacks<B>,
    /// The stacks that have memory of their own. All others are empty.
    used_stacks: Vec<StackIndex>,
    /// The blocks that all stacks have memory for.
    capacity: usize,
    /// The bytes of the blocks, and the most that they may be.
    bytes: usize,
    bound: usize,
    /// The largest block that it takes.
    largest: usize,
}

impl<B: Backend> SmallBlocks<B> {
    pub fn new(bound: usize, largest: usize) -> Self {
        let largest = largest.min(2 * MAX_CACHED_SIZE - 1);
        Self {
            stacks: Stacks { by_heap: Vec::new(), capacity: 0 },
            used_stacks: Vec::new(),
            capacity: 0,
            bytes: 0,
            bound,
            largest,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn bound(&self) -> usize {
        self.bound
    }

    pub fn set_bound(&mut self, bound: usize) {
        self.bound = bound;
    }

    /// The youngest block of the class, if it has `size` bytes.
    #[inline(always)]
    pub fn take<const IS_LOCKED: bool>(
        &mut self,
        accounting: &mut Accounting,
        heap: usize,
        size: usize,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        let stack = &mut self.stacks.get_mut(stack_index(heap, size))?.blocks;
        let &Cached { block, size } = stack.last().filter(|top| top.size >= size)?;
        // SAFETY: the block is on a stack of this cache.
        let taken = unsafe { accounting.hand_out::<B, IS_LOCKED>(block, request) }?;
        stack.pop();
        self.bytes -= size;
        Some(taken)
    }

    /// Takes a block unless it is damaged or does not fit.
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
    ) -> Option<()> {
        // SAFETY: the caller owns the live block.
        let (record, body) = unsafe { accounting.verify::<B>(block) }?;
        if body.size > self.largest || self.bytes + body.size > self.bound {
            return None;
        }
        let index = stack_index(heap, body.size);
        if IS_LOCKED {
            self.prepare_stack(index, 1);
        }
        // Without the lock it calls nothing, and so has few registers to save.
        let stack = &mut self.stacks.get_mut(index)?.blocks;
        (stack.len() != stack.capacity()).then_some(())?;
        let block = accounting.take_in::<B, IS_LOCKED>(block, holder, (record, body))?;
        stack.push(Cached { block, size: body.size });
        self.bytes += body.size;
        Some(())
    }

    /// Makes room for `count` more blocks.
    fn prepare_stack(&mut self, index: StackIndex, count: usize) {
        let stack = &mut self.stacks.get_or_add(index).blocks;
        let before = stack.capacity();
        if before == 0 {
            self.used_stacks.push(index);
        }
        stack.reserve(count);
        self.capacity += stack.capacity() - before;
    }

    /// The size of block to take after a miss. If the class has a block, that is too small or damaged
    /// and must not stay on top; its successor is as large as the class, so as to suit any request.
    #[inline]
    pub fn size_after_miss(&mut self, blocks: &mut Blocks<B>, heap: usize, size: usize) -> usize {
        let stack = self.stacks.get_mut(stack_index(heap, size));
        let Some(top) = stack.and_then(|stack| stack.blocks.pop()) else {
            return size;
        };
        self.bytes -= top.size;
        // SAFETY: the cache owned the block, with its references, and no longer lists it.
        unsafe { blocks.free_one_cached(heap, top.block, top.size) };
        self.largest_of_class(blocks, size)
    }

    #[inline]
    fn largest_of_class(&self, blocks: &Blocks<B>, size: usize) -> usize {
        let largest = size | ((1usize << size.ilog2()) / 8).saturating_sub(1);
        (largest.min(self.largest) & blocks.arena().granule().wrapping_neg()).max(size)
    }

    /// Takes a batch of free blocks for the class of a `request` that has missed, and that needs `size` bytes. Threads
    /// that filled their caches block by block would pass the pool's lock back and forth for each.
    #[inline(never)]
    pub fn refill(
        &mut self,
        accounting: &mut Accounting,
        blocks: &mut Blocks<B>,
        heap: usize,
        request: Request<'_>,
        size: usize,
    ) {
        let (index, size) = (stack_index(heap, size), self.largest_of_class(blocks, size));
        let batch = self.stacks.get_mut(index).map_or(0, |stack| stack.batch);
        // The room beyond the batch is for frees, which would otherwise take the lock to make it.
        self.prepare_stack(index, 2 * batch + 1);
        self.stacks.get_or_add(index).batch = (batch + 1).min(BATCH_BLOCKS).min(BATCH_BYTES / size);
        for _ in 0..batch {
            if self.bytes + size > self.bound || blocks.is_full() {
                return;
            }
            let Some(placed) = blocks.take(heap, SizePool::Small, request, size) else { return };
            accounting.load.restore(placed.size, request.size);
            // SAFETY: the block has just been cut, and nobody else knows of it.
            if unsafe { self.put::<true>(accounting, heap, placed.handle, ANONYMOUS) }.is_none() {
                accounting.load.sub(placed.size, request.size);
                // SAFETY: the cache has not taken the block, or its references.
                return unsafe { blocks.free_one_cached(heap, placed.handle, placed.size) };
            }
        }
    }

    /// Frees the older half of its blocks, if one of `size` has just been refused for want of room.
    #[inline]
    pub fn make_room(&mut self, blocks: &mut Blocks<B>, size: usize) {
        if size <= self.largest.min(self.bound) && self.bytes + size > self.bound {
            self.evict(blocks, |len| len.div_ceil(2));
        }
    }

    /// Frees a quarter of its bytes or more, and says how many. The largest blocks go first: they make the
    /// most room for the fewest later misses.
    pub fn evict_quarter(&mut self, blocks: &mut Blocks<B>) -> usize {
        let (before, goal) = (self.bytes, self.bytes - self.bytes.div_ceil(4));
        self.used_stacks.sort_unstable_by_key(|&index| (Reverse(index.1), index.0));
        for &index in &self.used_stacks {
            self.stacks.get_or_add(index).batch = 0;
            while self.bytes > goal
                && let Some(Cached { block, size }) = self.stacks.get_or_add(index).blocks.pop()
            {
                self.bytes -= size;
                // SAFETY: the cache owned the block, with its references, and no longer lists it.
                unsafe { blocks.free_one_cached(index.0, block, size) };
            }
        }
        self.release_empty_stacks();
        before - self.bytes
    }

    /// Frees them all, and says how many bytes that was.
    pub fn drain(&mut self, blocks: &mut Blocks<B>) -> usize {
        self.evict(blocks, |len| len)
    }

    /// Frees the blocks of one stream heap.
    pub fn evict_heap(&mut self, blocks: &mut Blocks<B>, heap: usize) {
        let stacks = self.stacks.by_heap.get_mut(heap).map_or(&mut [][..], |stacks| stacks);
        for Cached { block, size } in
            stacks.iter_mut().flat_map(|it| it.remove_oldest(it.blocks.len()))
        {
            self.bytes -= size;
            // SAFETY: the cache owned the block, with its references, and no longer lists it.
            unsafe { blocks.free_one_cached(heap, block, size) };
        }
    }

    /// Frees the `count` oldest blocks of each stack, which is given its length.
    #[inline(never)]
    fn evict(&mut self, blocks: &mut Blocks<B>, count: impl Fn(usize) -> usize) -> usize {
        let before = self.bytes;
        for &index in &self.used_stacks {
            let (stack, heap) = (self.stacks.get_or_add(index), index.0);
            for Cached { block, size } in stack.remove_oldest(count(stack.blocks.len())) {
                self.bytes -= size;
                // SAFETY: the cache owned the block, with its references, and no longer lists it.
                unsafe { blocks.free_one_cached(heap, block, size) };
            }
        }
        self.release_empty_stacks();
        before - self.bytes
    }

    /// Keeps the next eviction from visiting stacks that have long been empty. A few stay, since the first
    /// free into a released stack takes the pool's lock.
    fn release_empty_stacks(&mut self) {
        if self.used_stacks.len() > 2 * CLASSES {
            self.used_stacks.retain(|&index| {
                let stack = self.stacks.get_or_add(index);
                if stack.blocks.is_empty() {
                    self.capacity -= std::mem::take(stack).blocks.capacity();
                }
                !stack.blocks.is_empty()
            });
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.stacks.by_heap.capacity() * size_of::<Vec<Stack<B>>>()
            + self.stacks.capacity * size_of::<Stack<B>>()
            + self.capacity * size_of::<Cached<B>>()
    }
}
