//! Letting values share memory, in whatever order a graph's nodes run.
//!
//! A value may take the slot of an earlier one only if that one's maker and readers are all ancestors
//! of its own maker. So the slots together are a run's worst case.

use super::layout::{Node, Value};

/// For each node, a bit for each of its ancestors.
struct Ancestry {
    words: usize,
    bits: Vec<u64>,
}

impl Ancestry {
    fn new(order: &[usize], parents: &[Vec<usize>]) -> Self {
        let words = order.len().div_ceil(64);
        let mut bits = vec![0; words * order.len()];
        for &node in order {
            for &parent in &parents[node] {
                (0..words)
                    .for_each(|word| bits[node * words + word] |= bits[parent * words + word]);
                bits[node * words + parent / 64] |= 1 << (parent % 64);
            }
        }
        Self { words, bits }
    }

    fn precedes(&self, ancestor: usize, node: usize) -> bool {
        self.bits[node * self.words + ancestor / 64] >> (ancestor % 64) & 1 == 1
    }
}

struct Slot {
    size: usize,
    latest: usize,
}

/// Gives each value its slot, and returns how many there are. `order` has parents first.
pub(super) fn assign(
    nodes: &[Node],
    order: &[usize],
    parents: &[Vec<usize>],
    values: &mut [Value],
) -> usize {
    if values.is_empty() {
        return 0;
    }
    let (ancestry, mut users) = (Ancestry::new(order, parents), vec![Vec::new(); values.len()]);
    for &number in order {
        let node = &nodes[number];
        node.inputs
            .iter()
            .chain(&node.outputs)
            .for_each(|&value| users[value as usize].push(number));
    }
    let mut slots = Vec::new();
    for (latest, value) in values.iter_mut().enumerate().filter(|(_, value)| value.maker.is_err()) {
        value.slot = slots.len();
        slots.push(Slot { size: value.size, latest });
    }
    for &node in order {
        for &latest in &nodes[node].outputs {
            let (latest, size) = (latest as usize, values[latest as usize].size);
            let is_over = |slot: &Slot| {
                users[slot.latest].iter().rev().all(|&it| ancestry.precedes(it, node))
            };
            // The smallest that is large enough, or else the one that has to grow least.
            let vacant = slots.iter().enumerate().filter(|(_, slot)| is_over(slot));
            let best = vacant.min_by_key(|(_, slot)| (slot.size < size, slot.size.abs_diff(size)));
            let at = best.map_or(slots.len(), |(at, _)| at);
            match slots.get_mut(at) {
                Some(slot) => *slot = Slot { size: slot.size.max(size), latest },
                None => slots.push(Slot { size, latest }),
            }
            values[latest].slot = at;
        }
    }
    slots.len()
}
