//! The searches behind the O(1) one, which make sure that no block that fits is missed.

use super::{
    free_list::{Node, TAILS},
    heap::{Heap, List, Loaded, Miss, Placed},
};
use crate::block::{Body, Links, Store};
use std::ops::Range;

/// How many blocks an over-aligned request looks at before it turns to a tail.
const NEARBY: usize = 64;

/// The bytes to skip at `start`, so that the payload of a block there is aligned.
pub fn padding<S: Store>(start: usize, align: usize) -> usize {
    start.wrapping_add(S::HEADER).wrapping_neg() & (align - 1)
}

impl<S: Store, T> Heap<S, T> {
    /// For a request at the default alignment that no bin's oldest block holds.
    ///
    /// Tails come last whatever their size. Placement then does not depend on how far a range has
    /// grown, so a workload that repeats takes the same addresses and needs no more.
    #[inline(always)]
    pub(super) fn find_last_resort(&mut self, list: &mut List<S>, requested: usize) -> Option<u32> {
        let least = requested + S::HEADER;
        list.only_candidate(least).or_else(|| self.search_all(list, least))
    }

    #[inline(never)]
    fn search_all(&mut self, list: &mut List<S>, least: usize) -> Option<u32> {
        list.scan(least, usize::MAX, |_| true)
            .or_else(|| self.find_tail(list, |node| node.size >= least))
    }

    #[inline]
    fn find_tail(&self, list: &List<S>, fits: impl Fn(&Node<S::Id>) -> bool) -> Option<u32> {
        let mut fitting = list.ring(TAILS).filter(|&node| fits(list.node(node)));
        let first = fitting.next()?;
        // The order of the ring changes with use, so several tails go by the order of their chunks.
        let chunk_of = |node: u32| {
            let block = list.node(node).block;
            self.cache.load(block).map_or(0, |(_, body)| body.tag.chunk())
        };
        Some(fitting.fold(first, |a, b| if chunk_of(b) < chunk_of(a) { b } else { a }))
    }

    fn find_aligned(&mut self, list: &mut List<S>, requested: usize, align: usize) -> Option<u32> {
        let (least, size) = (requested + S::HEADER, self.block_size(requested));
        let cache = &self.cache;
        let fits = |node: &Node<S::Id>| {
            node.size >= padding::<S>(cache.presumed_start(node.block), align) + least
        };
        let always_fits = size + (align - self.granule);
        let quick = list.closest(size).filter(|&node| fits(list.node(node)));
        quick
            .or_else(|| list.closest(always_fits.min(isize::MAX as usize)))
            .or_else(|| list.scan(least, NEARBY, fits))
            .or_else(|| self.find_tail(list, fits))
            // Aligned requests leave many pads that never fit, so the full walk is put off the longest.
            .or_else(|| list.scan(least, usize::MAX, fits))
    }

    /// Whether `alloc` would find a block.
    pub fn can_hold(&mut self, list: &mut List<S>, requested: usize) -> bool {
        list.closest(self.block_size(requested)).is_some()
            || self.find_last_resort(list, requested).is_some()
    }

    /// Like `alloc`, but only from fixed chunks whose data `is_allowed`. It walks past the free blocks
    /// of the others.
    pub fn alloc_among(
        &mut self,
        list: &mut List<S>,
        requested: usize,
        align: usize,
        is_allowed: impl Fn(&T) -> bool,
    ) -> Result<Placed<S::Id>, Miss> {
        let (least, cache, chunks) = (requested + S::HEADER, &self.cache, &self.chunks);
        // A damaged block is chosen, so that it is marked corrupt.
        let fits = |node: &Node<S::Id>| {
            cache.load(node.block).map_or(true, |(_, free)| {
                free.size >= padding::<S>(free.start, align) + least
                    && chunks[free.tag.chunk()].as_ref().is_some_and(|it| is_allowed(&it.data))
            })
        };
        let node = list.scan(least, usize::MAX, fits).ok_or(Miss::NoFit)?;
        let node = self.cut_off_pad(list, node, requested, align)?;
        self.take(list, node, requested, self.block_size(requested))
    }

    /// Finds a block for an over-aligned request.
    #[inline(never)]
    pub(super) fn find_and_align(
        &mut self,
        list: &mut List<S>,
        requested: usize,
        align: usize,
    ) -> Result<u32, Miss> {
        let node = self.find_aligned(list, requested, align).ok_or(Miss::NoFit)?;
        self.cut_off_pad(list, node, requested, align)
    }

    /// Splits a free block so that the second part is aligned, and returns the node of that part.
    fn cut_off_pad(
        &mut self,
        list: &mut List<S>,
        node: u32,
        requested: usize,
        align: usize,
    ) -> Result<u32, Miss> {
        let (id, links, free) = self.load_free(list, node).ok_or(Miss::Corrupt)?;
        let pad = padding::<S>(free.start, align);
        if free.size < pad + requested + S::HEADER {
            return Err(Miss::NoFit);
        }
        Ok(self.split_free(list, (id, links, free), pad))
    }

    /// Cuts the first `front` bytes off a free block, and returns the node of the rest. The two are free
    /// buddies until the caller takes the rest.
    pub(super) fn split_free(
        &mut self,
        list: &mut List<S>,
        (id, links, free): Loaded<S::Id>,
        front: usize,
    ) -> u32 {
        if front > 0 {
            let rest = self.cache.create(free.start + front);
            self.set_left(links.right, rest);
            self.save_unlisted(
                list,
                id,
                Links { right: rest, ..links },
                Body { size: front, ..free },
            );
            let body = Body { start: free.start + front, size: free.size - front, ..free };
            self.save_listed(list, rest, Links { left: id, ..links }, body);
        }
        links.node
    }

    /// Hands out exactly `span`, which lies within the free block `id`. Also returns the free block that
    /// is left after it, or else `id`.
    pub fn alloc_at(
        &mut self,
        list: &mut List<S>,
        id: S::Id,
        span: Range<usize>,
        requested: usize,
    ) -> Option<(Placed<S::Id>, S::Id)> {
        let (links, free) = self.free_buddy(list, id, |_| true)?;
        if span.start < free.start || span.end > free.end() {
            return None;
        }
        let node = self.split_free(list, (id, links, free), span.start - free.start);
        let placed = self.take(list, node, requested, span.len()).ok()?;
        Some((placed, if span.end < free.end() { list.node(node).block } else { id }))
    }
}
