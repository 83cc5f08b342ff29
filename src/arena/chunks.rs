//! Adding, growing, shrinking and removing the chunks of a heap.

use super::{
    chunk::Chunk,
    heap::{Heap, List, Placed},
    search::padding,
};
use crate::block::{BlockId, BlockKind, Body, Corruption, Handle, Links, NOT_FREE, Store, Tag};
use std::collections::BTreeMap;

impl<S: Store, T> Heap<S, T> {
    #[inline(always)]
    pub fn chunk(&self, index: usize) -> &Chunk<S::Id, T> {
        self.chunks[index].as_ref().expect("the chunk exists")
    }

    #[inline(always)]
    pub(super) fn chunk_mut(&mut self, index: usize) -> &mut Chunk<S::Id, T> {
        self.chunks[index].as_mut().expect("the chunk exists")
    }

    pub fn data_mut(&mut self, index: usize) -> &mut T {
        &mut self.chunk_mut(index).data
    }

    pub fn chunks(&self) -> impl Iterator<Item = (usize, &Chunk<S::Id, T>)> {
        self.chunks.iter().enumerate().filter_map(|(index, chunk)| Some((index, chunk.as_ref()?)))
    }

    /// The chunks that can grow.
    pub fn ranges(&self) -> impl Iterator<Item = usize> {
        self.ranges.iter().copied()
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len() - self.vacant_chunks.len()
    }

    pub fn can_add_chunk(&self) -> bool {
        self.chunk_count() < Tag::MAX_CHUNKS
    }

    /// Adds a chunk with no bytes yet. `start` is a multiple of the granule.
    pub fn add_chunk(&mut self, start: usize, grows: bool, data: T) -> usize {
        assert!(self.can_add_chunk());
        let index = self.vacant_chunks.pop().unwrap_or_else(|| {
            self.chunks.push(None);
            self.chunks.len() - 1
        });
        let none = S::Id::NONE;
        self.chunks[index] = Some(Chunk {
            start,
            len: 0,
            grows,
            data,
            fresh_from: usize::MAX,
            first: none,
            last: none,
            holes: BTreeMap::new(),
            unmapped: 0,
        });
        self.ranges.extend(grows.then_some(index));
        index
    }

    /// Lets a chunk grow. It has no bytes, or grows already.
    pub fn let_grow(&mut self, index: usize) {
        self.chunk_mut(index).grows = true;
        self.ranges.insert(index);
    }

    /// Removes a chunk that has no bytes.
    pub fn remove_chunk(&mut self, index: usize) {
        assert_eq!(self.chunk(index).len, 0);
        self.chunks[index] = None;
        self.ranges.remove(&index);
        self.vacant_chunks.push(index);
    }

    /// Adds `bytes` at the end of a chunk, as free space of the list numbered `list`. They are `is_fresh` if they
    /// are all zero.
    pub fn extend(
        &mut self,
        lists: &mut [List<S>],
        list: usize,
        index: usize,
        bytes: usize,
        is_fresh: bool,
    ) {
        let chunk = self.chunk(index);
        let (start, left) = (chunk.start + chunk.len, chunk.last);
        let id = self.cache.create(start);
        let links = Links { node: NOT_FREE, left, right: S::Id::NONE };
        let body = Body::free(index, start, bytes);
        self.cache.save(id, links, body);
        self.relink(left, |links| links.right = id);
        let chunk = self.chunk_mut(index);
        chunk.len += bytes;
        if left == S::Id::NONE {
            chunk.first = id;
        }
        self.rebin(lists, left);
        self.merge_and_bin(&mut lists[list], id, links, body);

        let has_merged = self.chunk(index).last != id;
        if S::HEADER > 0 && is_fresh && has_merged {
            self.cache.erase(id);
        }
        let fresh_from = &mut self.chunk_mut(index).fresh_from;
        *fresh_from = match (is_fresh, has_merged) {
            (false, _) => usize::MAX,
            (true, false) => start + S::HEADER,
            (true, true) => start.min(*fresh_from),
        };
    }

    /// A chunk's last block, if that is free in `list`.
    pub(super) fn load_tail(
        &mut self,
        list: &List<S>,
        index: usize,
    ) -> Option<(Links<S::Id>, Body)> {
        self.free_buddy(list, self.chunk(index).last, |links| links.right == S::Id::NONE)
    }

    /// Takes all of a chunk's bytes away, if they are one free block of `list`.
    pub fn clear(&mut self, list: &mut List<S>, index: usize) -> bool {
        let len = self.chunk(index).len;
        let whole = self.load_tail(list, index).filter(|(_, tail)| tail.size == len);
        if let Some((links, _)) = whole {
            list.remove(links.node);
            self.drop_only_block(index);
        }
        whole.is_some()
    }

    fn drop_only_block(&mut self, index: usize) {
        self.cache.invalidate(self.chunk(index).last);
        let chunk = self.chunk_mut(index);
        (chunk.first, chunk.last, chunk.len) = (S::Id::NONE, S::Id::NONE, 0);
        chunk.fresh_from = usize::MAX;
    }

    /// Forgets a chunk's last block, of `bytes`, whose left buddy is `left`.
    pub(super) fn end_before(
        &mut self,
        lists: &mut [List<S>],
        index: usize,
        left: S::Id,
        bytes: usize,
    ) {
        let chunk = self.chunk_mut(index);
        (chunk.last, chunk.len) = (left, chunk.len - bytes);
        if left == S::Id::NONE {
            chunk.first = left;
        }
        self.relink(left, |links| links.right = S::Id::NONE);
        self.rebin(lists, left);
    }

    /// Fills a chunk that has no bytes yet with one huge block. `len` bytes are there, enough for
    /// any alignment pad, and the chunk starts after that pad from now on.
    pub fn place_huge(
        &mut self,
        index: usize,
        len: usize,
        requested: usize,
        align: usize,
    ) -> Placed<S::Id> {
        let pad = padding::<S>(self.chunk(index).start, align);
        let (start, size) = (self.chunk(index).start + pad, len - pad);
        assert!(size >= requested + S::HEADER);
        let id = self.cache.create(start);
        let tag = self.next_tag(index, BlockKind::Huge);
        let links = Links { node: NOT_FREE, left: S::Id::NONE, right: S::Id::NONE };
        let record = self.cache.save(id, links, Body { start, size, requested, tag }).into();
        let chunk = self.chunk_mut(index);
        (chunk.start, chunk.len, chunk.first, chunk.last) = (start, size, id, id);
        Placed {
            handle: Handle { id, record, tag },
            address: start + S::HEADER,
            size,
            fresh_from: usize::MAX,
        }
    }

    /// Makes a huge block, and with it its chunk, reach to `end`. Returns what it was and what it is.
    #[inline]
    pub fn resize_huge(
        &mut self,
        id: S::Id,
        tag: Tag,
        end: usize,
        requested: usize,
    ) -> Result<(Body, Body), Corruption> {
        let (_, old) = self.load_held(id, tag)?;
        let new = Body { size: end - old.start, requested, ..old };
        self.cache.save_body(id, new);
        self.chunk_mut(tag.chunk()).len = new.size;
        Ok((old, new))
    }

    /// Undoes `place_huge`: the chunk has no bytes again, and starts at `start`. Refused if the
    /// block is damaged.
    pub fn clear_huge(&mut self, index: usize, start: usize) -> bool {
        if self.load_if(self.chunk(index).first, |_, body| body.tag.is(BlockKind::Huge)).is_none() {
            return false;
        }
        self.drop_only_block(index);
        self.chunk_mut(index).start = start;
        true
    }
}
