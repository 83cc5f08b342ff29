//! Moving free blocks from one list to another.
//!
//! The pool has lists for each stream, since a block that is free for one stream may still be in use as
//! far as another can tell.

use super::heap::{Heap, List};
use crate::block::{BlockId, Links, NOT_FREE, Store};
use std::collections::BTreeSet;

/// Blocks of one list, the largest first. The list must not change before they are moved.
pub struct Chosen(Vec<u32>);

impl<S: Store, T> Heap<S, T> {
    /// Up to `most` of the largest blocks of `epoch` and earlier.
    pub fn largest(&self, from: &List<S>, epoch: usize, most: usize) -> Chosen {
        Chosen(
            from.descending().filter(|&node| self.is_due(from, node, epoch)).take(most).collect(),
        )
    }

    /// The blocks of `epoch` and earlier that a search of `beside` could use: up to `most` that have about `size` bytes, the free ends
    /// of ranges, and those that would merge with its own. With a `page`, also those that could save the request one: by their size,
    /// at a chunk's end, or beside a hole that it would consider. The cost does not depend on how many others there are.
    pub fn useful(
        &self,
        (from, epoch): (&List<S>, usize),
        beside: &List<S>,
        (size, most): (usize, usize),
        page: Option<usize>,
    ) -> Chosen {
        let links = |id| (id != S::Id::NONE).then(|| self.cache.load_links(id).ok()).flatten();
        let chunks = || page.map(|_| self.chunks().map(|(_, it)| it)).into_iter().flatten();
        let holes = page.map_or_else(Vec::new, |_| self.holes_for(self.block_size(size)));
        let holes = holes.into_iter().map(|(chunk, start)| self.chunk(chunk).holes[&start]);
        let own = beside.listed().map(|node| beside.node(node).block);
        let buddies = own.chain(holes).filter_map(links).flat_map(|it| [it.left, it.right]);
        let neighbours = buddies
            .chain(chunks().map(|chunk| chunk.last))
            .filter_map(|id| Some(links(id)?.node).filter(|&node| from.has(node, id)));

        let is_due = |&node: &u32| self.is_due(from, node, epoch);
        let large = from.down_to(size.min(page.unwrap_or(size)).max(1)).filter(is_due).take(most);
        let mut seen = BTreeSet::new();
        Chosen(large.chain(neighbours.filter(is_due)).filter(|&node| seen.insert(node)).collect())
    }

    /// The `most` smallest blocks of `epoch` and earlier that are all of their chunks, and have at least `size` bytes.
    pub fn whole_chunks(&self, from: &List<S>, epoch: usize, size: usize, most: usize) -> Chosen {
        let is_whole = |&node: &u32| {
            self.cache.load(from.node(node).block).is_ok_and(|(_, body)| {
                body.size >= size && body.size == self.chunk(body.tag.chunk()).len
            })
        };
        let mut chosen = Vec::from_iter(
            from.down_to(size).filter(is_whole).filter(|&it| self.is_due(from, it, epoch)),
        );
        Chosen(chosen.split_off(chosen.len().saturating_sub(most)))
    }

    /// A damaged block is due, so that it is marked corrupt.
    fn is_due(&self, from: &List<S>, node: u32, epoch: usize) -> bool {
        self.cache.load(from.node(node).block).map_or(true, |(_, body)| body.requested <= epoch)
    }

    /// Moves blocks to another list, where they merge with its own, and says how many.
    pub fn transfer(
        &mut self,
        from: &mut List<S>,
        Chosen(chosen): Chosen,
        to: &mut List<S>,
    ) -> usize {
        let mut moved = Vec::new();
        for &node in chosen.iter().rev() {
            if let Some((id, links, body)) = self.load_free(from, node) {
                from.remove(node);
                self.cache.save(id, Links { node: NOT_FREE, ..links }, body);
                moved.push(id);
            }
        }
        for id in moved {
            if let Some((links, body)) = self.load_if(id, |_, _| true) {
                self.merge_and_bin(to, id, links, body);
            }
        }
        chosen.len()
    }

    /// Moves a block that has become its chunk's last, or ceased to be, to the right bin, if it is free.
    pub(super) fn rebin(&mut self, lists: &mut [List<S>], id: S::Id) {
        if id != S::Id::NONE
            && self.cache.entry(id).seems_free()
            && let Some((_, body)) = self.load_if(id, |_, _| true)
            && let Some(list) = lists.get_mut(body.tag.list())
            && let Some((links, body)) = self.free_buddy(list, id, |_| true)
        {
            self.save_listed(list, id, links, body);
        }
    }
}
