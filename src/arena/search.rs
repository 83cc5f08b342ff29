//! The searches behind the O(1) one, which make sure that no block that fits is missed.

use super::{
    bins::{Node, TAILS},
    heap::{Heap, Miss, Placed},
};
use crate::block::{Body, Links, Store};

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
    pub(super) fn find_last_resort(&mut self, requested: usize) -> Option<u32> {
        let least = requested + S::HEADER;
        self.bins.only_candidate(least).or_else(|| self.search_all(least))
    }

    #[inline(never)]
    fn search_all(&mut self, least: usize) -> Option<u32> {
        self.bins
            .scan(least, usize::MAX, |_| true)
            .or_else(|| self.find_tail(|node| node.size >= least))
    }

    #[inline]
    fn find_tail(&self, fits: impl Fn(&Node<S::Id>) -> bool) -> Option<u32> {
        let mut fitting = self.bins.ring(TAILS).filter(|&node| fits(self.bins.node(node)));
        let first = fitting.next()?;
        // The order of the ring changes with use, so several tails go by the order of their chunks.
        let chunk_of = |node: u32| {
            let block = self.bins.node(node).block;
            self.cache.load(block).map_or(0, |(_, body)| body.tag.chunk())
        };
        Some(fitting.fold(first, |a, b| if chunk_of(b) < chunk_of(a) { b } else { a }))
    }

    fn find_aligned(&mut self, requested: usize, align: usize) -> Option<u32> {
        let (least, size) = (requested + S::HEADER, self.block_size(requested));
        let cache = &self.cache;
        let fits = |node: &Node<S::Id>| {
            node.size >= padding::<S>(cache.presumed_start(node.block), align) + least
        };
        let always_fits = size + (align - self.granule);
        let quick = self.bins.closest(size).filter(|&node| fits(self.bins.node(node)));
        quick
            .or_else(|| self.bins.closest(always_fits.min(isize::MAX as usize)))
            .or_else(|| self.bins.scan(least, NEARBY, fits))
            .or_else(|| self.find_tail(fits))
            // Aligned requests leave many pads that never fit, so the full walk is put off the longest.
            .or_else(|| self.bins.scan(least, usize::MAX, fits))
    }

    /// Whether `alloc` would find a block.
    pub fn can_hold(&mut self, requested: usize) -> bool {
        self.bins.closest(self.block_size(requested)).is_some()
            || self.find_last_resort(requested).is_some()
    }

    /// Like `alloc`, but only from fixed chunks whose data `is_allowed`. It walks past the free blocks
    /// of the others.
    pub fn alloc_among(
        &mut self,
        requested: usize,
        align: usize,
        is_allowed: impl Fn(&T) -> bool,
    ) -> Result<Placed<S::Id>, Miss> {
        let (least, cache, chunks) = (requested + S::HEADER, &self.cache, &self.chunks);
        // A damaged block is chosen, so that it is condemned.
        let fits = |node: &Node<S::Id>| {
            cache.load(node.block).map_or(true, |(_, free)| {
                free.size >= padding::<S>(free.start, align) + least
                    && chunks[free.tag.chunk()].as_ref().is_some_and(|it| is_allowed(&it.data))
            })
        };
        let node = self.bins.scan(least, usize::MAX, fits).ok_or(Miss::NoFit)?;
        let node = self.cut_off_pad(node, requested, align)?;
        self.take(node, requested, self.block_size(requested))
    }

    /// Finds a block for an over-aligned request.
    #[inline(never)]
    pub(super) fn find_and_align(&mut self, requested: usize, align: usize) -> Result<u32, Miss> {
        let node = self.find_aligned(requested, align).ok_or(Miss::NoFit)?;
        self.cut_off_pad(node, requested, align)
    }

    /// The two halves are free buddies until the caller takes the second, whose node this returns.
    fn cut_off_pad(&mut self, node: u32, requested: usize, align: usize) -> Result<u32, Miss> {
        let (id, links, free) = self.load_free(node)?;
        let pad = padding::<S>(free.start, align);
        if free.size < pad + requested + S::HEADER {
            return Err(Miss::NoFit);
        }
        if pad == 0 {
            return Ok(node);
        }

        let aligned = self.cache.create(free.start + pad);
        let pad_node = self.bins.create();
        self.bins.unlink(node);
        self.set_left(links.right, aligned);
        let pad_links = Links { node: pad_node, left: links.left, right: aligned };
        self.save_free(id, pad_links, Body { size: pad, ..free });
        let body = Body { start: free.start + pad, size: free.size - pad, ..free };
        self.save_free(aligned, Links { node, left: id, right: links.right }, body);
        Ok(node)
    }
}
