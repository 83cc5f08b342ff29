//! The blocks that the address map draws: those that cover the most of it.

use super::{block::Block, labels};
use crate::trace::step::Origin;
use std::cmp::Reverse;

pub const MAX_BLOCKS: usize = 40_000;

/// A block that the pool placed, and the event at which it stopped being live.
#[derive(Clone, Debug)]
pub struct Life {
    pub block: Block,
    pub address: u64,
    pub end: u64,
    pub was_freed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Up to twice the limit, so that the cost of choosing is spread over many offers.
    kept: Vec<Life>,
    /// Blocks with less area than this cannot make the cut any more.
    least_area: u128,
    /// How many were offered, not counting empty ones, which cover nothing.
    pub offered: u64,
    /// Their bytes times their lifetimes.
    pub offered_area: u128,
}

impl Life {
    pub fn area(&self) -> u128 {
        area(&self.block, self.end)
    }
}

fn area(block: &Block, end: u64) -> u128 {
    u128::from(block.size) * u128::from(end - block.born)
}

impl Sample {
    pub fn offer(&mut self, block: &Block, end: u64, was_freed: bool) {
        let Some(address) = block.address else { return };
        let area = area(block, end);
        self.offered += u64::from(area > 0);
        self.offered_area = self.offered_area.saturating_add(area);
        if area == 0 || area < self.least_area {
            return;
        }
        let [name, site] = [&block.origin.name, &block.origin.site]
            .map(|it| it.as_ref().map(labels::shorten_shared));
        let block = Block { origin: Origin { name, site }, ..*block };
        self.kept.push(Life { block, address, end, was_freed });
        if self.kept.len() == 2 * MAX_BLOCKS {
            self.least_area = self.kept.select_nth_unstable_by_key(MAX_BLOCKS - 1, rank).1.area();
            self.kept.truncate(MAX_BLOCKS);
        }
    }

    /// The largest first.
    pub fn into_lives(mut self) -> Vec<Life> {
        self.kept.sort_unstable_by_key(rank);
        self.kept.truncate(MAX_BLOCKS);
        self.kept
    }
}

/// Ties are scattered, or a run of equal blocks would fill one end of the map and leave the other
/// empty.
fn rank(life: &Life) -> (Reverse<u128>, u64) {
    (Reverse(life.area()), life.block.born.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}
