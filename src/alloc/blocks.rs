//! The arena and the stream heaps, with the counts that change whenever a block does.

use super::{
    chunk_sizes::Splitting,
    chunks::{ArenaOf, Backing, ChunkId, ChunkState, Chunks},
    config::{Config, HandleOf, IdOf, StoreOf},
    placement::{self, Placement},
    request::Request,
    stats::Load,
    stream::SizePool,
    stream_heaps::{EVERY_EPOCH, StreamHeaps},
};
use crate::{
    arena::{FreeSpan, Heap, MAX_BLOCKS, Miss, Placed, broken},
    backend::{Backend, StoreChoice},
    block::{AddressMap, BlockKind, BlockState, Body, Corruption, Store, Tag},
};
use std::ops::Range;

/// Which of a stream heap's free blocks go to another.
#[derive(Clone, Copy)]
pub enum Pick {
    /// Up to this many of the largest, in each size pool.
    Largest(usize),
    /// Those that could help stream heap `heap` to `size` bytes; see `Heap::useful`.
    Useful { heap: usize, size: usize, most: usize, page: Option<usize> },
    /// The least chunk of this size pool that is all free and holds this many bytes.
    ChunkFor(SizePool, usize),
    /// Every chunk that is all free.
    Chunks,
}

impl Pick {
    pub const ALL: Self = Self::Largest(usize::MAX);
}

pub struct Blocks<B: Backend> {
    arena: ArenaOf<B>,
    streams: StreamHeaps<B>,
    chunks: ChunkState,
    /// One for each live, raw or cached block, each empty buffer and each stream handle. The last frees the
    /// pool. An `Arc` in each buffer would add two atomic operations to every allocation.
    references: usize,
    /// The blocks that have been cut from each size pool, and have not merged again.
    cut_blocks: [usize; 2],
    /// Set while a large chunk is kept for requests of about its size.
    pub splitting: Option<Splitting>,
    /// It lacks what threads have not flushed yet.
    load: Load,
    growables: Load,
    /// How often a thread has added any change to the load.
    flushes: u64,
    /// The blocks that checked mode keeps, and the dropped ones that graphs keep.
    quarantined_bytes: usize,
    graph_bytes: usize,
    /// Freed blocks whose descriptors turned out to be damaged.
    lost_bytes: usize,
}

impl<B: Backend> Blocks<B> {
    pub fn new(config: &Config) -> Self {
        // SAFETY: the arena gets only this backend's memory, which leaves the arena before it is
        // returned. Its handles are those of blocks that are not free, each freed once.
        let store = unsafe { B::Memory::store() };
        let mut arena = Heap::new(store, config.backend.alignment);
        arena.leave_gaps(config.largest_gap);
        Self {
            arena,
            streams: StreamHeaps::new(),
            chunks: ChunkState::default(),
            references: 0,
            cut_blocks: [0; 2],
            splitting: None,
            load: Load::default(),
            growables: Load::default(),
            flushes: 0,
            quarantined_bytes: 0,
            graph_bytes: 0,
            lost_bytes: 0,
        }
    }

    #[inline(always)]
    pub fn arena(&self) -> &ArenaOf<B> {
        &self.arena
    }

    #[inline(always)]
    pub fn streams(&mut self) -> &mut StreamHeaps<B> {
        &mut self.streams
    }

    pub fn chunks(&mut self) -> Chunks<'_, B> {
        Chunks::new(&mut self.arena, &mut self.streams, &mut self.chunks)
    }

    pub fn chunk_state(&self) -> &ChunkState {
        &self.chunks
    }

    #[inline(always)]
    pub fn addresses(&mut self) -> &mut AddressMap<IdOf<B>> {
        self.arena.addresses_mut()
    }

    #[inline(always)]
    pub fn load(&self) -> &Load {
        &self.load
    }

    #[inline(always)]
    pub fn add_load(&mut self, later: Load) {
        self.flushes += u64::from(later.live.changes() != (0, 0));
        self.load.append(later);
    }

    /// Changes with nearly every allocation and free that has been flushed.
    pub fn activity(&self) -> (u64, u32, usize) {
        (self.flushes, self.arena.generation(), self.load.live.now())
    }

    pub fn reset_peaks(&mut self) {
        self.load.live.reset_peak();
        self.load.requested.reset_peak();
    }

    pub fn quarantined_bytes(&self) -> usize {
        self.quarantined_bytes
    }

    pub fn graph_bytes(&self) -> usize {
        self.graph_bytes
    }

    /// The idle bytes that admissions keep for their tasks.
    pub fn admitted_bytes(&mut self) -> usize {
        self.streams.free_bytes().in_reservations + self.chunks.reservations().spare_bytes()
    }

    /// The first bytes of a growable buffer's range that an admission keeps.
    pub fn claimed_bytes(&self, chunk: usize) -> usize {
        self.chunks.reservations().claim_on(chunk).map_or(0, |claim| claim.bytes)
    }

    pub fn lost_bytes(&self) -> usize {
        self.lost_bytes + self.chunks.lost_bytes() + self.arena.damage().lost_bytes()
    }

    pub fn metadata_bytes(&mut self) -> usize {
        let mappings = self.arena.chunks().filter_map(|(_, chunk)| chunk.data.mappings.as_ref());
        self.arena.metadata_bytes()
            + self.streams.heap_bytes()
            + mappings.map(|it| it.heap_bytes()).sum::<usize>()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.references >= MAX_BLOCKS
    }

    /// How many blocks of the large pool are not free.
    #[inline(always)]
    pub fn large_blocks(&self) -> usize {
        self.cut_blocks[SizePool::Large as usize]
    }

    /// Counts a reference to the pool, and with `home` one to that stream too.
    #[inline(always)]
    pub fn add_reference(&mut self, home: Option<usize>) {
        self.references += 1;
        if let Some(home) = home {
            self.streams.add_block(home);
        }
    }

    /// Undoes `add_reference`, and says whether that was the pool's last.
    ///
    /// # Safety
    ///
    /// The caller gives up those references. If this gives true, it frees the pool.
    #[inline(always)]
    pub unsafe fn remove_reference(&mut self, home: Option<usize>) -> bool {
        if let Some(home) = home {
            // SAFETY: the caller gives up its reference to the stream.
            unsafe { self.streams.remove_blocks(home, 1) };
        }
        self.references -= 1;
        self.references == 0
    }

    #[inline(always)]
    fn count_placed(
        &mut self,
        home: usize,
        placed: Placed<IdOf<B>>,
        requested: usize,
    ) -> Placed<IdOf<B>> {
        self.add_reference(Some(home));
        self.load.add(placed.size, requested);
        placed
    }

    /// Hands out a block of up to `size` bytes from the heap that is also its home. A damaged block on the
    /// way counts as no fit. The caller adds the block to a load.
    #[inline(always)]
    pub fn take(
        &mut self,
        heap: usize,
        pool: SizePool,
        request: Request<'_>,
        size: usize,
    ) -> Option<Placed<IdOf<B>>> {
        if !B::Memory::HAS_ADDRESSES && pool == SizePool::Large && self.splitting.is_some() {
            return None;
        }
        let list = self.streams.list_of_counted(pool.list_of(heap));
        let mut placed = self.arena.alloc_sized(list, request.size, size, request.align).ok()?;
        if request.overhead > 0 {
            let hooked = placed.handle.tag.hooked();
            _ = self.retag(&mut placed.handle, hooked);
        }
        self.cut_blocks[pool as usize] += 1;
        self.add_reference(Some(heap));
        Some(placed)
    }

    /// Hands out a block from `list` for the stream heap `home`, in no chunk of `apart`. It goes on past damage.
    pub fn take_from(
        &mut self,
        list: usize,
        home: usize,
        request: Request<'_>,
        apart: &[ChunkId],
    ) -> Option<Placed<IdOf<B>>> {
        let placed = self.cut(list, request, apart, self.splitting)?;
        Some(self.count_placed(home, placed, request.size))
    }

    fn cut(
        &mut self,
        list: usize,
        request: Request<'_>,
        apart: &[ChunkId],
        splitting: Option<Splitting>,
    ) -> Option<Placed<IdOf<B>>> {
        if self.streams.list(list).is_empty() {
            return None;
        }
        let splitting = splitting.filter(|_| !self.streams.is_reserving(list / 2));
        let (list, Request { size, align, .. }) = (self.streams.list_mut(list), request);
        let footprint = self.arena.block_size(size) + align.saturating_sub(self.arena.granule());
        let is_allowed = |chunk: &Backing<B>| {
            splitting.is_none_or(|it| it.allows(chunk.region.size, footprint))
                && !apart.iter().any(|id| chunk.is(id))
        };
        loop {
            let placed = match (apart, splitting) {
                ([], None) => self.arena.alloc(list, size, align),
                _ => self.arena.alloc_among(list, size, align, is_allowed),
            };
            if !matches!(placed, Err(Miss::Corrupt)) {
                return placed.ok().inspect(|_| self.cut_blocks[list.id() % 2] += 1);
            }
        }
    }

    /// The free blocks of `list`, in order of address.
    pub fn free_spans(&mut self, list: usize) -> Vec<FreeSpan<IdOf<B>>> {
        let mut free = Vec::from_iter(self.arena.free_spans(self.streams.list(list), 1));
        for range in Vec::from_iter(self.arena.ranges()) {
            free.extend(self.arena.free_tail(self.streams.list(list), range));
        }
        free.sort_unstable_by_key(|free| free.span.start);
        free.dedup_by_key(|free| free.span.start);
        free
    }

    /// Hands out the block at `span`, if that is free. `free` is from `free_spans`, and stays right for the
    /// addresses after `span`.
    pub fn take_at(
        &mut self,
        list: usize,
        free: &mut [FreeSpan<IdOf<B>>],
        span: Range<usize>,
        requested: usize,
    ) -> Option<Placed<IdOf<B>>> {
        let around = free.get_mut(free.partition_point(|free| free.span.end <= span.start))?;
        let cut = self.arena.alloc_at(self.streams.list_mut(list), around.id, span, requested);
        let (placed, rest) = cut?;
        around.id = rest;
        self.cut_blocks[list % 2] += 1;
        Some(self.count_placed(list / 2, placed, requested))
    }

    /// Fills a chunk that has no blocks with one huge block of `len` bytes.
    pub fn place_huge(
        &mut self,
        chunk: usize,
        len: usize,
        home: usize,
        request: Request<'_>,
    ) -> Placed<IdOf<B>> {
        let placed = self.arena.place_huge(chunk, len, request.size, request.align);
        self.count_placed(home, placed, request.size)
    }

    /// Makes one span that holds `request` free in the stream heap `to` instead of `from`.
    pub fn move_free_span(&mut self, from: usize, to: usize, request: Request<'_>) -> bool {
        let Some(Placed { handle, size, .. }) =
            self.cut(SizePool::Large.list_of(from), request, &[], None)
        else {
            return false;
        };
        // SAFETY: the block has just been cut, and nobody else knows of it.
        unsafe { self.free_uncounted(to, handle, size) };
        true
    }

    /// Makes about `request.size` free bytes of the stream heap `from`, or all that it has, free in `to`, and says how many.
    pub fn move_free_bytes(&mut self, from: usize, to: usize, request: Request<'_>) -> usize {
        let (mut left, before) = (request.size, self.streams.large_bytes(to));
        while let size @ 1.. =
            left.min(self.streams.list_mut(SizePool::Large.list_of(from)).largest())
            && let size @ 1.. = size.saturating_sub(StoreOf::<B>::HEADER)
            && self.move_free_span(from, to, Request { size, ..request })
        {
            left = left.saturating_sub(self.arena.block_size(size));
        }
        self.streams.large_bytes(to) - before
    }

    /// Like `move_free_bytes`, with only those that share a mapping with other blocks. No request could have their pages moved.
    pub fn move_stranded_bytes(&mut self, from: usize, to: usize, most: usize) -> usize {
        const LOOKED_AT: usize = 64;
        let (list, mut moved) = (SizePool::Large.list_of(from), 0);
        let mut free =
            Vec::from_iter(self.arena.free_spans(self.streams.list(list), 1).take(LOOKED_AT));
        for range in Vec::from_iter(self.arena.ranges()) {
            free.extend(self.arena.free_tail(self.streams.list(list), range));
        }
        for FreeSpan { mut id, chunk, span } in free {
            let Some(mappings) = &self.arena.chunk(chunk).data.mappings else { continue };
            let whole =
                mappings.whole_within(span.clone(), usize::MAX).unwrap_or(span.end..span.end);
            let before = span.start..whole.start.min(span.start + (most - moved));
            let left = most - moved - before.len();
            let after = whole.end.max(span.end.saturating_sub(left))..span.end;
            for end in [before, after].into_iter().filter(|end| !end.is_empty()) {
                let cut =
                    self.arena.alloc_at(self.streams.list_mut(list), id, end.clone(), end.len());
                let Some((Placed { handle, size, .. }, rest)) = cut else { break };
                self.cut_blocks[SizePool::Large as usize] += 1;
                // SAFETY: the block has just been cut, and nobody else knows of it.
                unsafe { self.free_uncounted(to, handle, size) };
                (id, moved) = (rest, moved + size);
            }
        }
        moved
    }

    /// If `heap` is a reservation that has ended within another, that one gets its free blocks back.
    #[cold]
    pub fn pass_to_outer_reservation(&mut self, heap: usize) {
        let stream = self.streams.stream(heap);
        if let Some(outer) = stream.outer_reservation().filter(|_| !stream.is_reserving()) {
            self.transfer_all(heap, outer.index);
        }
    }

    /// Whether one free block of the heap's large pool holds `size` bytes.
    pub fn can_hold(&mut self, heap: usize, size: usize) -> bool {
        self.arena.can_hold(self.streams.list_mut(SizePool::Large.list_of(heap)), size)
    }

    /// The gap that a range of the large pool has to grow by too, so that `heap` can serve a request of `size`.
    pub fn required_gap(&self, heap: usize, size: usize) -> usize {
        self.arena.required_gap(
            self.streams.list(SizePool::Large.list_of(heap)),
            self.arena.block_size(size),
        )
    }

    /// Sets whether a free end that has no room for a gap counts as too small.
    pub fn require_gaps(&mut self, are_required: bool) {
        self.arena.require_gaps(are_required);
    }

    /// Where a range should grow, so that `heap` can serve `request`.
    pub fn cheapest_placement(
        &mut self,
        heap: usize,
        pool: SizePool,
        request: Request<'_>,
        page: usize,
    ) -> Option<Placement> {
        let shape = (self.arena.block_size(request.size), request.align);
        placement::cheapest(
            &mut self.arena,
            self.streams.list(pool.list_of(heap)),
            pool,
            shape,
            page,
        )
    }

    /// Moves free blocks of `epochs` and earlier from one stream heap to another. It returns the larger of the two size pools' counts.
    pub fn transfer(&mut self, from: usize, epochs: [usize; 2], pick: Pick, to: usize) -> usize {
        let mut moved = 0;
        for (pool, epoch) in SizePool::BOTH.into_iter().zip(epochs) {
            let list = |heap| self.streams.list(pool.list_of(heap));
            let chosen = match pick {
                _ if list(from).is_empty() => continue,
                Pick::Largest(most) => self.arena.largest(list(from), epoch, most),
                Pick::ChunkFor(wanted, _) if wanted != pool => continue,
                Pick::ChunkFor(_, size) => self.arena.whole_chunks(list(from), epoch, size, 1),
                Pick::Chunks => self.arena.whole_chunks(list(from), epoch, 1, usize::MAX),
                Pick::Useful { heap, size, most, page } => {
                    self.arena.useful((list(from), epoch), list(heap), (size, most), page)
                }
            };
            let [from, to] = self.streams.two_lists([from, to].map(|heap| pool.list_of(heap)));
            moved = self.arena.transfer(from, chosen, to).max(moved);
        }
        moved
    }

    pub fn transfer_all(&mut self, from: usize, to: usize) {
        self.transfer(from, EVERY_EPOCH, Pick::ALL, to);
    }

    /// Merges an `Arena` block into the heap of `home`, and returns what it was unless it is damaged. The caller takes it
    /// off that heap's count, and off a load.
    ///
    /// # Safety
    ///
    /// The caller owns the block, a block of this pool, and nothing uses it afterwards.
    #[inline(always)]
    pub unsafe fn merge(&mut self, home: usize, block: HandleOf<B>) -> Option<Body> {
        let list = self.streams.list_of_counted(2 * home + block.tag.low_bit_of_list());
        let body = self.arena.free(list, block.id, block.tag)?;
        self.cut_blocks[block.tag.low_bit_of_list()] -= 1;
        Some(body)
    }

    /// Removes the entry that stayed in the address map while the block was cached, if it has one.
    pub fn unindex(&mut self, block: HandleOf<B>) {
        self.arena.unindex(block.id, block.tag);
    }

    /// Frees cached blocks of these sizes, with their references. None is the pool's last: caches are empty unless
    /// the pool is open.
    ///
    /// # Safety
    ///
    /// The caller gives up the blocks, each of which counts as a reference to the pool and to `home`.
    #[inline(always)]
    pub unsafe fn free_cached(
        &mut self,
        home: usize,
        blocks: impl ExactSizeIterator<Item = (HandleOf<B>, usize)>,
    ) {
        self.references -= blocks.len();
        // SAFETY: each block is a reference to the stream, which the caller gives up.
        unsafe { self.streams.remove_blocks(home, blocks.len()) };
        for (block, size) in blocks {
            // SAFETY: the caller gives up the block.
            if unsafe { self.merge(home, block) }.is_none() {
                self.lost_bytes += size;
            }
        }
    }

    /// # Safety
    ///
    /// As for `free_cached`.
    #[inline(never)]
    pub unsafe fn free_one_cached(&mut self, home: usize, block: HandleOf<B>, size: usize) {
        // SAFETY: the caller gives up the block and its references.
        unsafe { self.free_cached(home, std::iter::once((block, size))) };
    }

    /// Frees a block of `size` bytes that counts neither as live nor as a reference.
    ///
    /// # Safety
    ///
    /// As for `merge`.
    pub unsafe fn free_uncounted(&mut self, heap: usize, block: HandleOf<B>, size: usize) {
        self.add_reference(Some(heap));
        // SAFETY: the caller gives up the block, whose references have just been counted.
        unsafe { self.free_one_cached(heap, block, size) };
    }

    /// Changes who has a block, in its descriptor and in `block`, and returns its body unless it is damaged.
    pub fn set_state(
        &mut self,
        block: &mut HandleOf<B>,
        state: BlockState,
    ) -> Result<Body, Corruption> {
        let old = block.tag.state();
        let body = self.retag(block, block.tag.with_state(state))?;
        match old {
            BlockState::HeldByGraph => self.graph_bytes -= body.size,
            BlockState::Poisoned => {
                self.quarantined_bytes -= body.size;
                self.load.restore(body.size, body.requested);
                if self.is_growable(*block) {
                    self.growables.restore(body.size, body.requested);
                }
            }
            _ => {}
        }
        match state {
            BlockState::HeldByGraph => self.graph_bytes += body.size,
            BlockState::Poisoned => self.quarantined_bytes += body.size,
            _ => {}
        }
        if matches!(state, BlockState::Poisoned | BlockState::Fenced) {
            self.load.sub(body.size, body.requested);
            if self.is_growable(*block) {
                self.growables.sub(body.size, body.requested);
            }
        }
        Ok(body)
    }

    /// Counts a block in quarantine as lost, since its descriptor is damaged.
    pub fn lose_quarantined(&mut self, size: usize) {
        self.quarantined_bytes -= size;
        self.lost_bytes += size;
    }

    pub fn retag(&mut self, block: &mut HandleOf<B>, tag: Tag) -> Result<Body, Corruption> {
        self.arena.retag(block.id, block.tag, tag).inspect(|_| block.tag = tag)
    }

    /// The verified body of a block that is not free.
    #[inline]
    pub fn verify(
        &mut self,
        id: IdOf<B>,
        is_expected: impl FnOnce(&Body) -> bool,
    ) -> Result<Body, Corruption> {
        self.arena.verify(id, is_expected)
    }

    /// Gives a live `Arena` block another size in place, and returns what it was, if that can be done.
    pub fn resize(&mut self, home: usize, block: HandleOf<B>, requested: usize) -> Option<Body> {
        let list = self.streams.list_mut(2 * home + block.tag.low_bit_of_list());
        let (old, size) = self.arena.resize(list, block.id, block.tag, requested)?;
        self.load.sub(old.size, old.requested);
        self.load.add(size, requested);
        Some(old)
    }

    /// Fills a growable buffer's range that has no block with one that has `len` bytes. Its `fresh_from` is the address up
    /// to which blocks have had the range's pages.
    pub fn place_growable(
        &mut self,
        chunk: usize,
        len: usize,
        home: usize,
        request: Request<'_>,
    ) -> Placed<IdOf<B>> {
        let placed = self.place_huge(chunk, len, home, request);
        self.growables.add(placed.size, request.size);
        self.chunks().list_spare(chunk, home);
        let backing = self.arena.data_mut(chunk);
        let fresh_from = backing.used_end;
        backing.used_end = fresh_from.max(backing.region.address + len);
        Placed { fresh_from, ..placed }
    }

    /// Makes a growable block reach to `end`, within the mapped pages of its range. Returns what it was, and the address up
    /// to which other blocks, or this one before, have had the pages that it gains.
    #[inline]
    pub fn resize_growable(
        &mut self,
        block: HandleOf<B>,
        end: usize,
        requested: usize,
    ) -> Result<(Body, usize), Corruption> {
        let (old, new) = self.arena.resize_huge(block.id, block.tag, end, requested)?;
        for load in [&mut self.load, &mut self.growables] {
            load.sub(old.size, old.requested);
            load.add(new.size, new.requested);
        }
        self.chunks().update_claim(block.tag.chunk());
        let used_end = &mut self.arena.data_mut(block.tag.chunk()).used_end;
        let used_before = std::mem::replace(used_end, end.max(*used_end));
        Ok((old, if used_before > old.end() { used_before } else { 0 }))
    }

    pub fn is_growable(&self, block: HandleOf<B>) -> bool {
        block.tag.is(BlockKind::Huge) && self.arena.chunk(block.tag.chunk()).data.mappings.is_some()
    }

    /// The part of the load that is in growable blocks.
    pub fn growables(&self) -> &Load {
        &self.growables
    }

    /// No thread cache may be rewriting a descriptor during this or the next two.
    pub fn contain_damage(&mut self) {
        self.arena.contain_damage(self.streams.all_lists_mut());
    }

    pub fn find_damage(&mut self) {
        self.arena.find_damage(self.streams.all_lists_mut());
        self.contain_damage();
    }

    /// Verifies every invariant. Every thread has flushed its counts.
    pub fn check(&self, cached_bytes: usize, reserved_bytes: usize) -> Result<(), Corruption> {
        let (tally, load) = (self.arena.check(self.streams.lists())?, &self.load);
        let counted = (load.blocks as usize, load.live.now(), load.requested.now());
        if (tally.live_blocks, tally.live_bytes, tally.requested_bytes) != counted {
            return Err(broken("the live blocks are miscounted"));
        }
        if tally.cached_bytes != cached_bytes {
            return Err(broken("the cached blocks are miscounted"));
        }
        // Less is fine: memory leaves the arena before the backend is called, and is counted after.
        if self.arena.chunks().map(|(_, chunk)| chunk.len - chunk.unmapped).sum::<usize>()
            > reserved_bytes
        {
            return Err(broken("the chunks hold more than is reserved"));
        }
        Ok(())
    }

    pub fn take_unreported_damage(&mut self) -> Vec<Corruption> {
        self.arena.take_unreported_damage()
    }
}
