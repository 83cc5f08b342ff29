//! The items in the form that the searches work on, which the order of the rows does not affect.

use super::{Item, PlanError, Planner, effort::Dice};
use std::{cmp::Reverse, ops::Range};

/// An item that takes room.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// It is live in the sections `start..end`.
    pub start: u32,
    pub end: u32,
    /// Rounded up to the alignment that all pieces share: nothing can begin in the rest.
    pub size: u64,
    /// What the rounding added. Only this may stick out over a capacity.
    pub padding: u64,
    pub alignment: u64,
    /// Moving others by its size keeps them aligned, and it has no padding.
    pub is_regular: bool,
    pub item: u32,
}

impl Piece {
    pub fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub fn align(&self, offset: u64) -> u64 {
        if self.alignment.is_power_of_two() {
            (offset + self.alignment - 1) & !(self.alignment - 1)
        } else {
            offset.next_multiple_of(self.alignment)
        }
    }

    /// The highest offset that is aligned and not above this one.
    pub fn align_down(&self, offset: u64) -> u64 {
        self.align(offset + 1) - self.alignment
    }

    /// The height that it needs at this offset.
    pub fn reach(&self, offset: u64) -> u64 {
        offset + self.size - self.padding
    }
}

/// Time is cut into sections, one for each set of pieces that is live together and in no larger set.
pub struct Problem {
    /// By start, then from the longest and largest down.
    pub pieces: Vec<Piece>,
    /// The sum of the sizes in each section.
    pub loads: Vec<u64>,
    pub most_padding: u64,
    /// The least height is a multiple of this.
    pub grain: u64,
    /// Of the whole, also in a part: no part gains by being lower.
    pub lower_bound: u64,
}

impl Problem {
    pub fn new(items: &[Item]) -> Result<Self, PlanError> {
        check(items)?;
        let roomy = || {
            let takes_room = |item: &Item| item.size() > 0 && !item.lifetime().is_empty();
            items.iter().enumerate().filter(move |(_, item)| takes_room(item))
        };
        let alignments = || roomy().map(|(_, item)| item.alignment() as u64);
        let shared = alignments().fold(0, gcd);
        let period = alignments().try_fold(1, |all: u64, it| (all / gcd(all, it)).checked_mul(it));
        // Rounding a multiple of the grain up to an alignment must give another.
        let mut grain = roomy().map(|(_, item)| item.size() as u64).fold(0, gcd).max(1);
        while let Some(odd) = alignments().find(|&it| gcd(grain, it) < grain.min(it)) {
            grain = gcd(grain, odd);
        }

        let (mut pieces, mut events) = (Vec::new(), Vec::new());
        for (at, (index, item)) in roomy().enumerate() {
            let (bytes, alignment) = (item.size() as u64, item.alignment() as u64);
            let size = bytes.next_multiple_of(shared);
            let is_regular = period.is_some_and(|period| bytes.is_multiple_of(period));
            let (padding, lifetime, item) = (size - bytes, item.lifetime(), index as u32);
            pieces.push(Piece { start: 0, end: 0, size, padding, alignment, is_regular, item });
            events.extend([(lifetime.start, true, at as u32), (lifetime.end, false, at as u32)]);
        }
        events.sort_unstable();

        // A section is where the first end follows a start.
        let (mut loads, mut lower_bound) = (Vec::new(), 0);
        let (mut live, mut is_rising) = (0, false);
        let mut paddings = std::collections::BTreeSet::new();
        for (_, is_start, at) in events {
            let piece = &mut pieces[at as usize];
            if is_start {
                (piece.start, live) = (loads.len() as u32, live + piece.size);
                paddings.extend((piece.padding > 0).then_some((piece.padding, at)));
            } else {
                if is_rising {
                    loads.push(live);
                    lower_bound = lower_bound.max(live - paddings.last().map_or(0, |it| it.0));
                }
                (piece.end, live) = (loads.len() as u32, live - piece.size);
                paddings.remove(&(piece.padding, at));
            }
            is_rising = is_start;
        }
        pieces.sort_by_key(|it| (it.start, Reverse((it.end, it.size, it.alignment)), it.padding));
        let most_padding = pieces.iter().map(|it| it.padding).max().unwrap_or(0);
        let lower_bound = items.iter().map(|it| it.size() as u64).fold(lower_bound, u64::max);
        Ok(Self { pieces, loads, most_padding, grain, lower_bound })
    }

    /// Takes out the regular pieces that are live throughout, which lose nothing by lying at the
    /// bottom. The rest falls into parts that share no time, with offsets counted from above those.
    pub fn split(self) -> (Vec<Piece>, Vec<Self>) {
        let is_base = |it: &Piece| it.is_regular && it.span().len() == self.loads.len();
        let (base, rest): (Vec<_>, Vec<_>) = self.pieces.into_iter().partition(is_base);
        let below: u64 = base.iter().map(|it| it.size).sum();
        let mut end = 0;
        let groups = rest.chunk_by(|before, next| {
            end = before.end.max(end);
            next.start < end
        });
        let parts = groups.map(|group| {
            let (first, end) = (group[0].start, group.iter().fold(0, |end, it| it.end.max(end)));
            let shift = |it: &Piece| Piece { start: it.start - first, end: it.end - first, ..*it };
            let loads = &self.loads[first as usize..end as usize];
            Self {
                pieces: group.iter().map(shift).collect(),
                loads: loads.iter().map(|load| load - below).collect(),
                most_padding: group.iter().fold(0, |most, it| it.padding.max(most)),
                grain: self.grain,
                lower_bound: self.lower_bound - below,
            }
        });
        (base, parts.collect())
    }

    pub fn height(&self, offsets: &[u64]) -> u64 {
        self.pieces.iter().zip(offsets).map(|(it, &offset)| it.reach(offset)).max().unwrap_or(0)
    }

    /// For each piece, the load of the fullest section that it crosses.
    pub fn peaks(&self, loads: &[u64]) -> Vec<u64> {
        let mut by_end: Vec<usize> = (0..self.pieces.len()).collect();
        by_end.sort_unstable_by_key(|&at| self.pieces[at].end);
        // The sections so far that are fuller than all after them.
        let (mut records, mut seen) = (Vec::<usize>::new(), 0);
        let mut peaks = vec![0; self.pieces.len()];
        for at in by_end {
            let span = self.pieces[at].span();
            for section in seen..span.end {
                while records.pop_if(|it| loads[*it] <= loads[section]).is_some() {}
                records.push(section);
            }
            seen = span.end;
            peaks[at] = loads[records[records.partition_point(|&it| it < span.start)]];
        }
        peaks
    }

    /// How early to place each piece, by a rule drawn at random. Long pieces always rank high. Large
    /// ones, and those with high peaks, do under some rules.
    pub fn ranks(&self, peaks: &[u64], dice: &mut Dice) -> Vec<f64> {
        let size = if dice.roll() < 0.15 { 1.0 } else { 0.01 };
        let fullness = if dice.roll() < 0.6 { 100.0 / self.lower_bound as f64 } else { 0.0 };
        let rank = |(piece, &peak): (&Piece, &u64)| {
            (piece.span().len() as f64).ln()
                + size * (piece.size as f64).ln()
                + fullness * peak as f64
                + 0.3 * dice.roll()
        };
        self.pieces.iter().zip(peaks).map(rank).collect()
    }
}

/// Past this, no sum of an offset, a size and an alignment can overflow.
fn check(items: &[Item]) -> Result<(), PlanError> {
    if items.len() > Planner::MAX_ITEMS {
        return Err(PlanError::TooManyItems);
    }
    let mut total = 0;
    for (index, item) in items.iter().enumerate() {
        if item.lifetime().start > item.lifetime().end {
            return Err(PlanError::BackwardLifetime(index));
        }
        let padding = item.alignment().checked_sub(1).ok_or(PlanError::ZeroAlignment(index))?;
        total += item.size() as u128 + padding as u128;
    }
    if total > 1 << 62 { Err(PlanError::TooLarge) } else { Ok(()) }
}

fn gcd(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
