//! One thread's freed blocks, in a stack for each lane and size class.

use super::Latest;
use crate::{
    arena::bin_of,
    backend::Backend,
    block::{BlockState, Body, Key, Record, Store},
    pool::{
        core::Request,
        state::{Held, IdOf, State, StoreOf},
        stats::Load,
    },
};

pub(in crate::pool) const MAX_CACHED_SIZE: usize = 16 << 20;

/// Eight classes to a doubling, so a cached block is at most an eighth larger than its request needs.
const CLASSES: usize = 8 * (MAX_CACHED_SIZE.ilog2() as usize + 1);

struct Cached<B: Backend> {
    block: Held<B>,
    size: usize,
}

pub(in crate::pool) struct Cache<B: Backend> {
    stacks: Vec<Vec<Cached<B>>>,
    key: Key,
    pub bytes: usize,
    pub bound: usize,
    /// The largest block that it takes.
    largest: usize,
    /// What it has served and taken back since the pool last counted that.
    load: Load,
    has_load: bool,
    latest: Option<Latest<B>>,
}

#[inline(always)]
fn stack_index(lane: usize, size: usize) -> usize {
    lane * CLASSES + bin_of(size) / 4
}

impl<B: Backend> Cache<B> {
    pub fn new(key: Key, bound: usize, largest: usize) -> Self {
        let largest = largest.min(bound).min(2 * MAX_CACHED_SIZE - 1);
        Self {
            stacks: Vec::new(),
            key,
            bytes: 0,
            bound,
            largest,
            load: Load::default(),
            has_load: false,
            latest: None,
        }
    }

    /// The owner's half of a descriptor, if it is intact and still that of `block`.
    #[inline(always)]
    fn verify(&self, record: &Record<IdOf<B>>, block: &Held<B>) -> Option<Body> {
        // Inline, the other half is the one that an overrun hits first. A buddy may be rewriting it,
        // but any doubt only sends the caller to the locked path.
        if StoreOf::<B>::HEADER > 0 {
            record.links(&self.key, block.id).ok()?;
        }
        record.body(&self.key, block.id).ok().filter(|body| body.tag == block.tag)
    }

    /// Holds back a live block that is within the bound, unless it holds one already.
    #[inline(always)]
    pub fn hold(&mut self, latest: Latest<B>, requested: usize) -> bool {
        let is_taken = self.latest.is_none() && requested <= self.bound.saturating_sub(self.bytes);
        if is_taken {
            self.latest = Some(latest);
        }
        is_taken
    }

    /// The block that it holds back and its address, if that was for the same request.
    #[inline(always)]
    pub fn take_latest(&mut self, lane: usize, request: Request) -> Option<(Held<B>, usize)> {
        let Latest { block, lane: home } = *self.latest.as_ref()?;
        // SAFETY: the block is live as far as the heap knows.
        let record = unsafe { block.record() };
        let body = self.verify(record, &block)?;
        if home != lane || body.requested != request.size || body.start & (request.align - 1) != 0 {
            return None;
        }
        record.set_site(request.site);
        self.latest = None;
        Some((block, body.start))
    }

    /// Moves the block that it holds back to a stack, if it is small enough. Says whether
    /// it holds none now.
    pub fn stack_latest(&mut self) -> bool {
        let Some(Latest { block, lane }) = self.latest else { return true };
        let is_stacked = self.put::<true>(lane, block, usize::MAX);
        self.latest.take_if(|_| is_stacked).is_some()
    }

    /// The youngest block of the class, and its address, if it has `size` bytes.
    #[inline(always)]
    pub fn take(&mut self, lane: usize, size: usize, request: Request) -> Option<(Held<B>, usize)> {
        let index = stack_index(lane, size);
        let block = self.stacks.get(index)?.last().filter(|top| top.size >= size)?.block;
        // SAFETY: a cached block is live as far as the heap knows.
        let record = unsafe { block.record() };
        let body = self.verify(record, &block)?;
        let tag = block.tag.next_generation().with_state(BlockState::Live);
        record.set_body(&self.key, block.id, Body { requested: request.size, tag, ..body });
        record.set_site(request.site);
        self.stacks[index].pop();
        self.bytes -= body.size;
        self.load.add(body.size, request.size);
        self.has_load = true;
        Some((Held { tag, ..block }, body.start + StoreOf::<B>::HEADER))
    }

    /// Takes a live block, unless it is damaged, was requested at `bypass_from` or more, or does not fit.
    /// Unless it `MAY_GROW`, its stack must have room too.
    #[inline(always)]
    pub fn put<const MAY_GROW: bool>(
        &mut self,
        lane: usize,
        block: Held<B>,
        bypass_from: usize,
    ) -> bool {
        // SAFETY: the caller has the block live.
        let record = unsafe { block.record() };
        let Some(body) = self.verify(record, &block) else { return false };
        if body.size > self.largest
            || body.requested >= bypass_from
            || self.bytes + body.size > self.bound
        {
            return false;
        }
        let index = stack_index(lane, body.size);
        if MAY_GROW && index >= self.stacks.len() {
            self.add_stacks(lane);
        }
        let has_room = |stack: &&mut Vec<_>| MAY_GROW || stack.len() != stack.capacity();
        let Some(stack) = self.stacks.get_mut(index).filter(has_room) else { return false };
        let tag = block.tag.unnoted().with_state(BlockState::Cached);
        stack.push(Cached { block: Held { tag, ..block }, size: body.size });
        record.set_body(&self.key, block.id, Body { tag, ..body });
        self.bytes += body.size;
        self.load.sub(body.size, body.requested);
        self.has_load = true;
        true
    }

    #[cold]
    fn add_stacks(&mut self, lane: usize) {
        self.stacks.resize_with((lane + 1) * CLASSES, Vec::new);
    }

    /// The host memory that it takes, apart from the cached blocks.
    pub fn metadata_bytes(&self) -> usize {
        let entries: usize = self.stacks.iter().map(Vec::capacity).sum();
        size_of::<Self>()
            + self.stacks.capacity() * size_of::<Vec<Cached<B>>>()
            + entries * size_of::<Cached<B>>()
    }

    /// Moves its counts to the pool's, and frees the block that it holds back.
    #[inline(always)]
    pub fn settle(&mut self, state: &mut State<B>) {
        let held =
            if Latest::<B>::IS_KEPT && !self.stack_latest() { self.latest.take() } else { None };
        if std::mem::take(&mut self.has_load) {
            state.load.append(std::mem::take(&mut self.load));
        }
        if let Some(Latest { block, lane }) = held {
            // Never the pool's last unit, as in `free_cached`.
            state.holders -= 1;
            state.lane(lane).count_holder(-1);
            _ = state.free(lane, block.id, block.tag);
        }
    }

    /// The size of block to take after a miss. If the class has a block, that is too small or damaged
    /// and must not stay on top; its successor is as large as the class, so as to suit any request.
    #[inline]
    pub fn size_after_miss(&mut self, state: &mut State<B>, lane: usize, size: usize) -> usize {
        let Some(top) = self.stacks.get_mut(stack_index(lane, size)).and_then(Vec::pop) else {
            return size;
        };
        self.bytes -= top.size;
        state.free_cached(lane, &top);
        let largest_of_class = size | ((1usize << size.ilog2()) / 8).saturating_sub(1);
        let granule = state.heap.granule();
        (largest_of_class.min(self.largest) & granule.wrapping_neg()).max(size)
    }

    /// After a block of `size` was not taken: if that was for want of room, frees the older half.
    #[inline]
    pub fn make_room(&mut self, state: &mut State<B>, size: usize) {
        if size <= self.largest && self.bytes + size > self.bound {
            self.evict(state, |_, len| len.div_ceil(2));
        }
    }

    /// Frees a quarter of its bytes or more, and says how many. Large blocks go first: they make the
    /// most room for the fewest later misses.
    pub fn shed(&mut self, state: &mut State<B>) -> usize {
        let (before, goal) = (self.bytes, self.bytes - self.bytes.div_ceil(4));
        for class in (0..CLASSES).rev() {
            for (lane, stack) in self.stacks.iter_mut().skip(class).step_by(CLASSES).enumerate() {
                while self.bytes > goal
                    && let Some(cached) = stack.pop()
                {
                    self.bytes -= cached.size;
                    state.free_cached(lane, &cached);
                }
            }
        }
        before - self.bytes
    }

    /// Frees everything, and says how many bytes that was.
    pub fn drain(&mut self, state: &mut State<B>) -> usize {
        self.evict(state, |_, len| len)
    }

    /// Frees the `count` oldest blocks of each stack, which is given its lane and its length.
    #[inline(never)]
    pub fn evict(&mut self, state: &mut State<B>, count: impl Fn(usize, usize) -> usize) -> usize {
        let before = self.bytes;
        for (index, stack) in self.stacks.iter_mut().enumerate().filter(|(_, it)| !it.is_empty()) {
            let lane = index / CLASSES;
            for cached in stack.drain(..count(lane, stack.len())) {
                self.bytes -= cached.size;
                state.free_cached(lane, &cached);
            }
        }
        before - self.bytes
    }
}

impl<B: Backend> State<B> {
    /// Never gives up the pool's last unit: caches are empty unless a `Pool` holds one.
    fn free_cached(&mut self, lane: usize, cached: &Cached<B>) {
        self.holders -= 1;
        self.lane(lane).count_holder(-1);
        self.free_unowned(lane, cached.block.id, cached.block.tag, cached.size);
    }
}
