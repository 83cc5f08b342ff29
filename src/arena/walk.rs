//! Listing the blocks of a heap, damaged or not.

use super::{chunks::Chunk, heap::Heap};
use crate::block::{BlockId, BlockKind, BlockState, Body, Descriptor, Links, Store, Tag};

impl<S: Store, T> Heap<S, T> {
    /// Every block, chunk by chunk and left to right. Reads descriptors only.
    pub fn descriptors(&self) -> Vec<Descriptor> {
        self.chunks().flat_map(|(index, _)| self.descriptors_of(index)).collect()
    }

    /// Every block that is not free, apart from those behind a damaged one in its chunk.
    pub fn held_blocks(&self) -> impl Iterator<Item = (S::Id, Body)> {
        let load = |id| self.intact(id).map(|(links, body)| (id, links, body));
        let walks = self.chunks().map(move |(_, chunk)| {
            // An outdated link must not lead round in a circle.
            std::iter::successors(load(chunk.first), move |(_, links, body)| {
                load(links.right).filter(|(_, _, next)| next.start == body.end())
            })
        });
        walks
            .flatten()
            .map(|(id, _, body)| (id, body))
            .filter(|(_, it)| !it.tag.is(BlockKind::Free))
    }

    /// The block that spans `address`, in a heap whose chunks do not overlap.
    pub fn descriptor_at(&self, address: usize) -> Option<Descriptor> {
        let spans = |start: usize, len: usize| address.wrapping_sub(start) < len;
        let (index, _) = self.chunks().find(|(_, chunk)| spans(chunk.start, chunk.len))?;
        self.descriptors_of(index).into_iter().find(|block| spans(block.start, block.size))
    }

    fn descriptors_of(&self, index: usize) -> Vec<Descriptor> {
        let bodies = self.bodies_of(self.chunk(index));
        let describe = |(at, body): (usize, &Body)| Descriptor {
            kind: body.tag.kind(),
            state: body.tag.state(),
            chunk: index,
            start: body.start,
            address: body.start + S::HEADER,
            size: body.size,
            requested: if body.tag.is(BlockKind::Free) { 0 } else { body.requested },
            generation: if body.tag.is(BlockKind::Free) { 0 } else { body.tag.generation() },
            left: at.checked_sub(1).map(|left| bodies[left].start),
            right: bodies.get(at + 1).map(|right| right.start),
        };
        bodies.iter().enumerate().map(describe).collect()
    }

    /// Walks in from both ends. What neither walk reaches becomes one invalid span.
    fn bodies_of(&self, chunk: &Chunk<S::Id, T>) -> Vec<Body> {
        let (mut low, mut high) = (chunk.start, chunk.start + chunk.len);
        let (mut bodies, mut from_right) = (Vec::new(), Vec::new());

        let mut id = chunk.first;
        while let Some((links, body)) = self.intact(id)
            && body.start == low
            && body.end() <= high
        {
            bodies.push(body);
            (id, low) = (links.right, body.end());
        }
        id = chunk.last;
        // Without the first test, a block of no bytes would be met from both ends.
        while low < high
            && let Some((links, body)) = self.intact(id)
            && body.end() == high
            && body.start >= low
        {
            from_right.push(body);
            (id, high) = (links.left, body.start);
        }

        if low < high {
            let tag = Tag::new(0, 0, BlockKind::Invalid, BlockState::Quarantined);
            bodies.push(Body { start: low, size: high - low, requested: 0, tag });
        }
        bodies.extend(from_right.into_iter().rev());
        bodies
    }

    fn intact(&self, id: S::Id) -> Option<(Links<S::Id>, Body)> {
        (id != S::Id::NONE).then(|| self.cache.load(id).ok())?
    }
}
