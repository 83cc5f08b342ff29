//! Which memory an operation may give back to the backend.

use super::{Model, Subject, Taken, expect::RECLAIMABLE};
use crate::shadow::spy::overlap;
use device_buddy::BlockKind;
use std::ops::Range;

/// How things stood before an operation.
pub struct Snapshot {
    returns: usize,
    /// The addresses and the requested sizes of the live blocks.
    live: Vec<(usize, usize)>,
    /// The regions that hold one block each, and go back with it, and those whose spare pages any request may take.
    lone_regions: Vec<Range<usize>>,
}

impl<B: Subject> Model<B> {
    pub(super) fn snapshot_mappings(&mut self) -> Snapshot {
        self.may_unmap = false;
        let books = self.tracker.books();
        let live = self.taken.iter().filter(|(_, it)| !RECLAIMABLE.contains(&it.tile.state));
        let lone = books.regions.iter().filter(|(_, region)| {
            let is_its_block =
                |it: &Taken<B>| it.region == region.born && it.tile.kind == BlockKind::Huge;
            self.growable_regions.contains_key(&region.born)
                || self.taken.values().any(is_its_block)
        });
        Snapshot {
            returns: books.returned.len(),
            live: live.map(|(&address, it)| (address, it.tile.requested)).collect(),
            lone_regions: lone.map(|(&base, region)| base..base + region.size).collect(),
        }
    }

    /// Unlike a look at the mappings, this also sees pages that were mapped again at once.
    pub(super) fn judge_unmapping(&self, snapshot: Snapshot) {
        let books = self.tracker.books();
        for span in &books.returned[snapshot.returns..] {
            for &(address, requested) in &snapshot.live {
                let Some(block) = self.taken.get(&address) else { continue };
                let kept = block.tile.start..address + requested.min(block.tile.requested);
                let is_live = !RECLAIMABLE.contains(&block.tile.state);
                assert!(!(is_live && overlap(span, &kept)), "{span:x?} was under a live block");
            }
            let is_lone = snapshot.lone_regions.iter().any(|region| overlap(region, span));
            assert!(
                self.may_unmap || is_lone || !books.fired.is_empty(),
                "{span:x?} went back with no pressure and no trim"
            );
        }
    }
}
