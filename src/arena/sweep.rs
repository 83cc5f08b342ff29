//! Looking for damage that no operation has met yet, and condemning it.

use super::heap::Heap;
use crate::block::{BlockId, BlockState, Fault, Links, Store};

/// Where a walk along a chunk could not go on.
enum Stop<I> {
    /// The guards of the block that `named_by` links to have failed.
    Unreadable { id: I, fault: Fault, named_by: I },
    /// Its guards hold, but its buddy or the bins know it otherwise.
    Outdated(I),
}

impl<S: Store, T> Heap<S, T> {
    /// Condemns every damaged free block, and the damaged block nearest to either end of each chunk.
    /// No link that can be trusted leads to those in between.
    pub fn condemn_damaged(&mut self) {
        let listed: Vec<_> = self
            .lanes()
            .flat_map(|(_, bins)| bins.listed().map(move |node| (node, *bins.node(node))))
            .collect();
        for (node, entry) in listed {
            _ = self.load_if(entry.block, |_, links, body| {
                links.node == node && body.size == entry.size
            });
        }

        let ends: Vec<_> = self.chunks().map(|(_, chunk)| (chunk.first, chunk.last)).collect();
        for (first, last) in ends {
            let stops = [
                self.walk_to_damage(first, |links| (links.left, links.right)),
                self.walk_to_damage(last, |links| (links.right, links.left)),
            ];
            let is_outdated = |block: S::Id| {
                stops.iter().any(|stop| matches!(stop, Some(Stop::Outdated(id)) if *id == block))
            };
            for stop in stops.iter().flatten() {
                match *stop {
                    Stop::Outdated(id) => _ = self.condemn(id, Fault::Outdated),
                    // An outdated link may lead into a payload, which must not be written to.
                    Stop::Unreadable { named_by, .. } if is_outdated(named_by) => {}
                    Stop::Unreadable { id, fault, .. } => _ = self.condemn(id, fault),
                }
            }
        }
    }

    /// `direction` gives the link back and the link onward.
    fn walk_to_damage(
        &self,
        end: S::Id,
        direction: impl Fn(&Links<S::Id>) -> (S::Id, S::Id),
    ) -> Option<Stop<S::Id>> {
        let (mut previous, mut id) = (S::Id::NONE, end);
        while id != S::Id::NONE {
            let (links, body) = match self.cache.load(id) {
                Ok(loaded) => loaded,
                Err(fault) => return Some(Stop::Unreadable { id, fault, named_by: previous }),
            };
            let (back, onward) = direction(&links);
            let is_unlisted = body.tag.state() == BlockState::Idle
                && !self.bins_of(body.tag.lane()).lists(links.node, id, body.size);
            if back != previous || is_unlisted {
                return Some(Stop::Outdated(id));
            }
            (previous, id) = (id, onward);
        }
        None
    }
}
