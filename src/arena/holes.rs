//! Holes: spans in the middle of a range that have no memory behind them.
//!
//! A hole is a block that is never handed out and never merges with a free one. Its descriptor is
//! kept apart from the memory, whatever the store.

use super::heap::{Heap, List};
use crate::block::{BlockId, BlockKind, BlockState, Body, Links, NOT_FREE, Store, Tag};
use std::ops::Range;

/// A free block.
pub struct FreeSpan<I> {
    pub id: I,
    pub chunk: usize,
    pub span: Range<usize>,
}

/// With more holes than this, a request looks only at some of them.
const HOLES_SEARCHED: usize = 64;

/// Among more holes than this, the closest few are nearly as good as any.
const MANY_HOLES: usize = 4096;

/// Part of a chunk, and whether it is a hole rather than free.
pub type Tile = (Range<usize>, bool);

impl<S: Store, T> Heap<S, T> {
    /// The intact blocks of `list` that have about `size` bytes or more, from small to large. The free ends
    /// of ranges are left out.
    pub fn free_spans(&self, list: &List<S>, size: usize) -> impl Iterator<Item = FreeSpan<S::Id>> {
        list.ascending(size).filter_map(|node| {
            let id = list.node(node).block;
            let (_, body) = self.cache.load(id).ok()?;
            Some(FreeSpan { id, chunk: body.tag.chunk(), span: body.start..body.end() })
        })
    }

    /// A chunk's last block, if that is free in `list`.
    pub fn free_tail(&mut self, list: &List<S>, chunk: usize) -> Option<FreeSpan<S::Id>> {
        let (_, body) = self.load_tail(list, chunk)?;
        Some(FreeSpan { id: self.chunk(chunk).last, chunk, span: body.start..body.end() })
    }

    /// The holes that a request of `size` bytes should consider, as chunks and starts. Where there are
    /// many, those are the closest to it in size.
    pub fn holes_for(&self, size: usize) -> Vec<(usize, usize)> {
        let most = if self.holes.len() > MANY_HOLES { HOLES_SEARCHED / 8 } else { HOLES_SEARCHED };
        let smaller = self.holes.range(..(size, 0, 0)).rev();
        let larger = self.holes.range((size, 0, 0)..);
        let mut chosen = Vec::from_iter(larger.take(most).chain(smaller.take(most)));
        chosen.sort_unstable_by_key(|&&(_, chunk, start)| (chunk, start));
        chosen.into_iter().map(|&(_, chunk, start)| (chunk, start)).collect()
    }

    /// The holes of a chunk that begin at `starts`, the blocks of `list` beside them, and the chunk's free
    /// end; from left to right.
    pub fn tiles_around(
        &mut self,
        list: &List<S>,
        chunk: usize,
        starts: impl Iterator<Item = usize>,
    ) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for start in starts {
            let id = self.chunk(chunk).holes[&start];
            let Some((links, hole)) = self.load_hole(id) else { continue };
            let left = self.free_buddy(list, links.left, |links| links.right == id);
            let right = self.free_buddy(list, links.right, |links| links.left == id);
            tiles.extend(left.map(|(_, body)| (body.start..body.end(), false)));
            tiles.push((hole.start..hole.end(), true));
            tiles.extend(right.map(|(_, body)| (body.start..body.end(), false)));
        }
        tiles.extend(self.free_tail(list, chunk).map(|tail| (tail.span, false)));
        tiles.dedup();
        tiles
    }

    /// Makes `span`, which lies within a free block of `list`, a hole. False if that is damaged.
    pub fn punch(&mut self, list: &mut List<S>, id: S::Id, span: Range<usize>) -> bool {
        let Some((links, free)) = self.free_buddy(list, id, |_| true) else { return false };
        let (chunk, mut hole) = (free.tag.chunk(), span.clone());
        list.remove(links.node);
        self.cache.invalidate(id);

        let (mut left, mut right) = (links.left, links.right);
        let before = self.chunk(chunk).holes.range(..span.start).next_back().map(|(_, &id)| id);
        if span.start == free.start
            && before == Some(left)
            && let Some((links, body)) = self.remove_hole(left)
        {
            (left, hole.start) = (links.left, body.start);
        }
        if self.chunk(chunk).holes.contains_key(&span.end)
            && let Some((links, body)) = self.remove_hole(right)
        {
            (right, hole.end) = (links.right, body.end());
        }
        let tiles = [(free.start..span.start, false), (hole, true), (span.end..free.end(), false)];
        self.lay(list, chunk, left, tiles, right);
        true
    }

    /// Makes `span`, which lies within a hole, free in `list`. False if that is damaged.
    pub fn fill(&mut self, list: &mut List<S>, chunk: usize, span: Range<usize>) -> bool {
        let around = self.chunk(chunk).holes.range(..=span.start).next_back().map(|(_, &id)| id);
        let Some((links, hole)) = around.and_then(|id| self.remove_hole(id)) else { return false };
        assert!(span.end <= hole.end());
        let tiles =
            [(hole.start..span.start, true), (span.clone(), false), (span.end..hole.end(), true)];
        self.lay(list, chunk, links.left, tiles, links.right);
        true
    }

    /// If a chunk ends in a hole, makes it end before that.
    pub fn cut_off_last_hole(&mut self, lists: &mut [List<S>], index: usize) {
        let chunk = self.chunk(index);
        if chunk.holes.last_key_value().is_some_and(|(_, &id)| id == chunk.last)
            && let Some((links, hole)) = self.remove_hole(chunk.last)
        {
            self.end_before(lists, index, links.left, hole.size);
        }
    }

    pub fn holes(&self) -> usize {
        self.holes.len()
    }

    fn load_hole(&mut self, id: S::Id) -> Option<(Links<S::Id>, Body)> {
        self.load_if(id, |_, body| body.tag.state() == BlockState::Unmapped)
    }

    fn remove_hole(&mut self, id: S::Id) -> Option<(Links<S::Id>, Body)> {
        let (links, body) = self.load_hole(id)?;
        let chunk = self.chunk_mut(body.tag.chunk());
        chunk.holes.remove(&body.start);
        chunk.unmapped -= body.size;
        self.holes.remove(&(body.size, body.tag.chunk(), body.start));
        self.cache.invalidate_apart(id);
        Some((links, body))
    }

    /// Puts new blocks between `left` and `right`. Empty tiles are left out.
    fn lay(
        &mut self,
        list: &mut List<S>,
        index: usize,
        left: S::Id,
        tiles: [Tile; 3],
        right: S::Id,
    ) {
        let tiles: Vec<Tile> = tiles.into_iter().filter(|(span, _)| !span.is_empty()).collect();
        let mut ids = vec![left];
        for (span, is_hole) in &tiles {
            ids.push(if *is_hole {
                self.cache.create_apart()
            } else {
                self.cache.create(span.start)
            });
        }
        ids.push(right);
        let (first, last) = (ids[1], ids[tiles.len()]);
        self.relink(left, |links| links.right = first);
        self.set_left(right, last);
        let chunk = self.chunk_mut(index);
        if left == S::Id::NONE {
            chunk.first = first;
        }
        if right == S::Id::NONE {
            (chunk.last, chunk.fresh_from) = (last, usize::MAX);
        }

        let mut free = Vec::new();
        for ((span, is_hole), ids) in tiles.into_iter().zip(ids.windows(3)) {
            let links = Links { node: NOT_FREE, left: ids[0], right: ids[2] };
            let mut body = Body::free(index, span.start, span.len());
            if is_hole {
                body.tag = Tag::new(0, index, BlockKind::Free, BlockState::Unmapped);
                let chunk = self.chunk_mut(index);
                chunk.holes.insert(span.start, ids[1]);
                chunk.unmapped += span.len();
                self.holes.insert((span.len(), index, span.start));
            } else {
                free.push((ids[1], links, body));
            }
            self.cache.save(ids[1], links, body);
        }
        // A hole stands between any two of these, so one's merge leaves the other's links alone.
        free.into_iter().for_each(|(id, links, body)| self.merge_and_bin(list, id, links, body));
    }
}
