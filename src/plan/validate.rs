//! Checking a plan. This shares no code with the search, so that one mistake cannot be in both.

use super::{Item, Violation};
use std::collections::BTreeMap;

/// Checks that each offset is aligned, and that no two items share a byte while both are live.
/// Returns the height. Takes O(n log n), for offsets from anywhere.
pub fn validate(items: &[Item], offsets: &[usize]) -> Result<usize, Violation> {
    if items.len() != offsets.len() {
        return Err(Violation::Count);
    }
    let (mut height, mut events) = (0, Vec::with_capacity(2 * items.len()));
    for (index, (item, &offset)) in items.iter().zip(offsets).enumerate() {
        let lifetime = item.lifetime();
        if lifetime.start > lifetime.end {
            return Err(Violation::BackwardLifetime(index));
        }
        if offset.checked_rem(item.alignment()) != Some(0) {
            return Err(Violation::Misaligned(index));
        }
        height = offset.checked_add(item.size()).ok_or(Violation::Overflow(index))?.max(height);
        if item.size() > 0 && !lifetime.is_empty() {
            events.extend([(lifetime.start, true, index), (lifetime.end, false, index)]);
        }
    }
    // At one moment, ends come before starts.
    events.sort_unstable();

    let top = |index: usize| offsets[index] + items[index].size();
    let mut live = BTreeMap::new();
    for (_, is_start, index) in events {
        if !is_start {
            live.remove(&offsets[index]);
            continue;
        }
        // The live items are disjoint, so of those that start below its top, the last ends highest.
        match live.range(..top(index)).next_back() {
            Some((_, &other)) if top(other) > offsets[index] => {
                return Err(Violation::Overlap(index.min(other), index.max(other)));
            }
            _ => live.insert(offsets[index], index),
        };
    }
    Ok(height)
}
