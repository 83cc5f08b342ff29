//! A greedy plan: each piece, from the largest down, takes the lowest gap that holds it.

use super::problem::Piece;
use std::cmp::Reverse;

pub fn place(pieces: &[Piece]) -> Vec<u64> {
    let mut order: Vec<usize> = (0..pieces.len()).collect();
    order.sort_by_key(|&at| Reverse((pieces[at].size, pieces[at].end - pieces[at].start)));
    let (mut offsets, mut placed) = (vec![0; pieces.len()], Vec::<(u64, u64, u32, u32)>::new());
    for at in order {
        let Piece { start, end, size, alignment, .. } = pieces[at];
        let mut offset = 0;
        for &(bottom, top, ..) in placed.iter().filter(|other| other.2 < end && start < other.3) {
            if offset + size <= bottom {
                break;
            }
            offset = offset.max(top.next_multiple_of(alignment));
        }
        let after = placed.partition_point(|other| other.0 <= offset);
        placed.insert(after, (offset, offset + size, start, end));
        offsets[at] = offset;
    }
    offsets
}
