//! The items in the form that the search works on.

use super::{Item, PlanError, Planner};

/// An item that takes room. It is live in the sections `start..end`.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub start: u32,
    pub end: u32,
    pub size: u64,
    pub alignment: u64,
    pub item: u32,
}

pub struct Problem {
    pub pieces: Vec<Piece>,
    pub lower_bound: u64,
}

impl Problem {
    pub fn new(items: &[Item]) -> Result<Self, PlanError> {
        if items.len() > Planner::MAX_ITEMS {
            return Err(PlanError::TooManyItems);
        }
        let (mut total, mut largest) = (0u128, 0);
        let (mut pieces, mut events) = (Vec::new(), Vec::new());
        for (index, item) in items.iter().enumerate() {
            let (lifetime, size, alignment) =
                (item.lifetime(), item.size() as u64, item.alignment() as u64);
            if lifetime.start > lifetime.end {
                return Err(PlanError::BackwardLifetime(index));
            }
            if alignment == 0 {
                return Err(PlanError::ZeroAlignment(index));
            }
            total += u128::from(size) + u128::from(alignment - 1);
            largest = largest.max(size);
            if size > 0 && !lifetime.is_empty() {
                let at = pieces.len();
                events.extend([(lifetime.start, true, at), (lifetime.end, false, at)]);
                pieces.push(Piece { start: 0, end: 0, size, alignment, item: index as u32 });
            }
        }
        if total > 1 << 62 {
            return Err(PlanError::TooLarge);
        }
        events.sort_unstable();
        let (mut live, mut lower_bound) = (0, largest);
        for (section, (_, is_start, at)) in events.into_iter().enumerate() {
            let piece = &mut pieces[at];
            if is_start {
                (piece.start, live) = (section as u32, live + piece.size);
            } else {
                (piece.end, live) = (section as u32, live - piece.size);
            }
            lower_bound = lower_bound.max(live);
        }
        Ok(Self { pieces, lower_bound })
    }
}
