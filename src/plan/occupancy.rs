//! The addresses that are taken over time, for finding the lowest gap that holds a piece.

use super::problem::Piece;

/// Disjoint ranges of addresses in rising order, joined where they touch.
type Taken = Vec<(u64, u64)>;

/// A segment tree over the sections.
pub struct Occupancy {
    /// By the pieces for which a node is one of the few that make up their span.
    throughout: Vec<Taken>,
    /// By the pieces that start in one of a node's sections.
    starting: Vec<Taken>,
}

impl Occupancy {
    pub fn new(sections: usize) -> Self {
        let nodes = vec![Taken::new(); 2 * sections];
        Self { throughout: nodes.clone(), starting: nodes }
    }

    pub fn clear(&mut self) {
        self.throughout.iter_mut().chain(&mut self.starting).for_each(Vec::clear);
    }

    /// The lowest offset at which it overlaps nothing, and the steps that finding it took.
    pub fn lowest_gap(&self, piece: &Piece) -> (u64, usize) {
        // Another piece overlaps it if it is live at its start, or starts later within it.
        let sections = self.starting.len() / 2;
        let live = above(sections, piece).map(|node| &self.throughout[node][..]);
        let later = covering(sections, piece.start + 1, piece.end).map(|it| &self.starting[it][..]);
        let (mut lists, mut count) = ([&[][..]; 96], 0);
        for list in live.chain(later).filter(|list| !list.is_empty()) {
            (lists[count], count) = (list, count + 1);
        }
        let (mut offset, mut steps) = (0, 100);
        loop {
            let before = offset;
            for list in &mut lists[..count] {
                while let [(bottom, top), rest @ ..] = list
                    && *bottom < offset + piece.size
                {
                    if *top > offset {
                        offset = piece.align(*top);
                    }
                    (*list, steps) = (rest, steps + 3);
                }
            }
            steps += 2 * count;
            if offset == before {
                return (offset, steps);
            }
        }
    }

    /// Returns the steps that it took.
    pub fn take(&mut self, piece: &Piece, offset: u64) -> usize {
        let (sections, range) = (self.starting.len() / 2, (offset, offset + piece.size));
        let live = covering(sections, piece.start, piece.end);
        live.map(|node| add(&mut self.throughout[node], range)).sum::<usize>()
            + above(sections, piece).map(|node| add(&mut self.starting[node], range)).sum::<usize>()
    }
}

/// The leaf of the piece's first section, and its ancestors.
fn above(sections: usize, piece: &Piece) -> impl Iterator<Item = usize> {
    let leaf = sections + piece.start as usize;
    (0..=leaf.ilog2()).map(move |level| leaf >> level)
}

/// The fewest nodes that make up `start..end`.
fn covering(sections: usize, start: u32, end: u32) -> impl Iterator<Item = usize> {
    let (mut left, mut right) = (sections + start as usize, sections + end as usize);
    std::iter::from_fn(move || {
        while left < right {
            if left % 2 == 1 {
                left += 1;
                return Some(left - 1);
            }
            if right % 2 == 1 {
                right -= 1;
                return Some(right);
            }
            (left, right) = (left / 2, right / 2);
        }
        None
    })
}

fn add(taken: &mut Taken, (bottom, top): (u64, u64)) -> usize {
    let first = taken.partition_point(|it| it.1 < bottom);
    let touched = taken[first..].iter().take_while(|it| it.0 <= top).count();
    if touched == 0 {
        taken.insert(first, (bottom, top));
    } else {
        taken[first] = (bottom.min(taken[first].0), top.max(taken[first + touched - 1].1));
        taken.drain(first + 1..first + touched);
    }
    25 + if touched == 1 { 0 } else { (taken.len() - first) / 4 }
}
