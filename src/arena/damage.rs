//! What the heap does with a damaged descriptor.

use super::heap::Heap;
use crate::block::{Corruption, Fault, Store};
use hashbrown::HashMap;

pub(super) struct Damage<I> {
    /// The first report on each block. Condemning it changes what its guards say afterwards.
    by_block: HashMap<I, Corruption, ahash::RandomState>,
    first: Option<Corruption>,
    unreported: Vec<Corruption>,
    /// Free bytes that were taken out of the bins.
    lost_bytes: usize,
}

impl<I> Default for Damage<I> {
    fn default() -> Self {
        Self { by_block: HashMap::default(), first: None, unreported: Vec::new(), lost_bytes: 0 }
    }
}

impl<S: Store, T> Heap<S, T> {
    /// Takes a block out of use for good.
    #[cold]
    #[inline(never)]
    pub fn condemn(&mut self, id: S::Id, fault: Fault) -> Corruption {
        self.cache.condemn(id);

        for bins in std::iter::once(&mut self.bins).chain(&mut self.parked) {
            if let Some(node) = bins.node_of(id) {
                self.damage.lost_bytes += bins.node(node).size;
                bins.remove(node);
            }
        }
        if let Some(known) = self.damage_of(id) {
            return known;
        }
        let report = self.corruption(id, fault);
        self.damage.by_block.insert(id, report);
        self.damage.first.get_or_insert(report);
        self.damage.unreported.push(report);
        report
    }

    pub(super) fn corruption(&self, id: S::Id, fault: Fault) -> Corruption {
        Corruption { address: self.cache.presumed_start(id).wrapping_add(S::HEADER), fault }
    }

    /// The report on a block, if it has been condemned.
    pub fn damage_of(&self, id: S::Id) -> Option<Corruption> {
        self.damage.by_block.get(&id).copied()
    }

    pub(super) fn first_damage(&self) -> Option<Corruption> {
        self.damage.first
    }

    #[inline(always)]
    pub fn has_unreported_damage(&self) -> bool {
        !self.damage.unreported.is_empty()
    }

    /// The damage found since the last call, also where the operation itself could go on.
    pub fn take_unreported_damage(&mut self) -> Vec<Corruption> {
        std::mem::take(&mut self.damage.unreported)
    }

    pub fn damaged_blocks(&self) -> usize {
        self.damage.by_block.len()
    }

    /// The bytes of free blocks that damage has put out of use.
    pub fn lost_bytes(&self) -> usize {
        self.damage.lost_bytes
    }
}
