//! Splitting the address space at its wide gaps, which the map then leaves out.

use super::sample::Life;

/// A gap is never kept if it is more than this part of the addresses in use.
const WIDEST_GAP_DIVISOR: usize = 32;

/// The blocks of each stretch of addresses, from low to high. Each starts with its lowest block.
pub fn ranges(lives: &mut [Life]) -> Vec<&[Life]> {
    lives.sort_unstable_by_key(|life| (life.address, life.block.born));

    // Each gap that no block ever touches, and the index of the first block above it.
    let mut gaps = Vec::new();
    let (mut top, mut used) = (lives.first().map_or(0, |life| life.address), 0);
    for (index, &Life { address, ref block, .. }) in lives.iter().enumerate() {
        if address > top {
            gaps.push((address - top, index));
            top = address;
        }
        let end = address.saturating_add(block.size).max(top);
        used += end - top;
        top = end;
    }

    // However many gaps stay, together they take at most half of the map.
    let widest = used / gaps.len().max(WIDEST_GAP_DIVISOR) as u64;
    let cuts = gaps.iter().filter(|(gap, _)| *gap > widest).map(|&(_, index)| index);
    let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([lives.len()]).collect();
    bounds.windows(2).map(|pair| &lives[pair[0]..pair[1]]).filter(|run| !run.is_empty()).collect()
}
