//! The exact search: whether the pieces fit under a ceiling.
//!
//! Any plan can be *settled*, by letting its pieces fall until each lies on the bottom or on another.
//! So the search builds settled plans from the bottom up. It picks a piece that could lie on what is
//! placed, and tries both cases: it lies there, or it lies on a piece that is yet to be placed. After
//! each choice, [`infer`] bounds the offsets of the rest, and [`choose`] picks where to go on. Pieces
//! that no longer share time are solved apart.
//!
//! A fixed piece has a ground of its own, at its offset, and may lie nowhere else. A window is taken to
//! begin at its piece's offset. Where one does not, the plans are still valid, but finding none proves
//! nothing.
//!
//! A run that fails too often starts again in another order, and remembers which sections it failed
//! in. The allowance grows without bound, so the search is complete.

mod choose;
mod infer;
#[cfg(test)]
mod tests;

use super::{
    effort::{Dice, Effort},
    part::Goal,
    piece::Piece,
    problem::Problem,
};
use choose::Taste;
use std::ops::Range;

/// The allowance of the shortest runs.
const FAILURES: u64 = 50;

pub enum Verdict {
    Fits(Vec<u64>),
    /// No plan has this height or less.
    TooLow(u64),
    Unknown,
}

/// What is known of a piece's offset.
#[derive(Clone, Copy, Default)]
struct Spot {
    /// Where it would lie on the pieces that are placed.
    ground: u64,
    /// It is no lower in any settled plan. Once it is placed, it is here.
    low: u64,
    is_placed: bool,
}

impl Spot {
    fn may_be_grounded(&self) -> bool {
        self.low == self.ground
    }
}

/// A piece that was put on the ground, and may yet be tried higher up.
struct Choice {
    at: usize,
    trail_len: usize,
    group: Range<usize>,
}

pub struct Search<'a> {
    problem: &'a Problem,
    pieces: &'a [Piece],
    ceiling: u64,
    spots: Vec<Spot>,
    /// Spots as they were before each change.
    trail: Vec<(usize, Spot)>,
    choices: Vec<Choice>,
    /// The pieces that are being solved, and those of them that are not placed.
    group: Range<usize>,
    open: Vec<usize>,
    by_low: Vec<(u64, usize)>,
    /// For each section, the least offset and the total size of its open pieces.
    floors: Vec<u64>,
    loads: Vec<u64>,
    taste: Taste,
    runs: u64,
    /// 0 between runs.
    failures_left: u64,
    dice: Dice,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (trail, choices, group, open, by_low, dice) = Default::default();
        Self {
            problem,
            pieces: &problem.pieces,
            ceiling: 0,
            spots: vec![Spot::default(); problem.pieces.len()],
            trail,
            choices,
            group,
            open,
            by_low,
            floors: vec![0; problem.loads.len()],
            loads: vec![0; problem.loads.len()],
            taste: Taste::new(problem),
            runs: 0,
            failures_left: 0,
            dice,
        }
    }

    /// Goes on with a run, or starts one, for a ceiling below `best`.
    pub fn advance(&mut self, goal: Goal, best: u64, effort: &mut Effort) -> Verdict {
        if self.failures_left == 0 || !(goal.height..best).contains(&self.ceiling) {
            self.restart(goal, best);
            effort.spend(50 * self.pieces.len());
        }
        while effort.has_turn() && self.failures_left > 0 {
            self.open.clear();
            self.open.extend(self.group.clone().filter(|&at| !self.spots[at].is_placed));
            effort.spend(50 + 2 * self.group.len());
            if self.open.is_empty() {
                if !self.widen_group() {
                    self.failures_left = 0;
                    return Verdict::Fits(self.spots.iter().map(|it| it.low).collect());
                }
            } else if self.infer(effort) {
                // Once time is up, inference is cut short, and leaves nothing to choose by.
                if effort.spend(0) {
                    let at = self.choose();
                    self.descend(at);
                }
            } else if let Some(choice) = self.choices.pop() {
                self.failures_left -= 1;
                self.refute(choice);
            } else {
                self.failures_left = 0;
                return Verdict::TooLow(self.ceiling);
            }
        }
        Verdict::Unknown
    }

    /// Most runs go for the goal. The others gain what they can, or prove that the best is the best.
    fn restart(&mut self, goal: Goal, best: u64) {
        let way = best - 1 - goal.height;
        self.ceiling = match self.dice.roll() * if goal.is_required { 4.0 } else { 1.0 } {
            ..0.2 => best - 1,
            ..0.6 => goal.height + ((way as f64 * self.dice.roll()) as u64).min(way),
            _ => goal.height,
        };
        self.runs += 1;
        self.failures_left = FAILURES * luby(self.runs);
        for (spot, piece) in self.spots.iter_mut().zip(self.pieces) {
            let ground = piece.fixed.unwrap_or(0);
            *spot = Spot { ground, low: ground, is_placed: false };
        }
        self.trail.clear();
        self.choices.clear();
        self.group = 0..self.pieces.len();
        self.taste.vary(self.problem, &mut self.dice);
    }

    /// The group is solved. It bears on no other, so its choices are never taken back on their own.
    fn widen_group(&mut self) -> bool {
        while self.choices.pop_if(|it| it.group == self.group).is_some() {}
        let wider = self.choices.last().map_or(0..self.pieces.len(), |it| it.group.clone());
        std::mem::replace(&mut self.group, wider).len() < self.pieces.len()
    }

    /// Narrows the group to the pieces that are linked in time to this one, and places it.
    fn descend(&mut self, at: usize) {
        let (pieces, mut end) = (self.pieces, 0);
        let mut groups = self.open.chunk_by(|&before, &next| {
            end = pieces[before].end.max(end);
            pieces[next].start < end
        });
        let group = groups.find(|it| it[it.len() - 1] >= at).expect("the piece is open");
        self.group = group[0]..group[group.len() - 1] + 1;

        // There is no other case to try for a fixed piece, nor for one that spans all the others: that
        // can be drawn out of any plan, and put under them.
        let piece = &pieces[at];
        let is_within = |&it: &usize| {
            pieces[it].is_plain() && pieces[it].start >= piece.start && pieces[it].end <= piece.end
        };
        if piece.fixed.is_none() && !(piece.is_regular && group.iter().all(is_within)) {
            self.choices.push(Choice {
                at,
                trail_len: self.trail.len(),
                group: self.group.clone(),
            });
        }
        self.place(at);
    }

    fn place(&mut self, at: usize) {
        let (piece, spot) = (&self.pieces[at], self.spots[at]);
        self.set(at, Spot { is_placed: true, ..spot });
        for index in 0..self.open.len() {
            let above = self.open[index];
            let (other, was) = (&self.pieces[above], self.spots[above]);
            let Some(clearance) = self.problem.clearance(piece, other).filter(|_| above != at)
            else {
                continue;
            };
            // If it lay directly on this one, the two could swap, into a case that is ruled out.
            let would_swap = (was.ground == spot.low && !was.may_be_grounded())
                && (other.span() == piece.span() && other.is_regular && piece.is_regular);
            let ground = other.align(spot.low + clearance).max(was.ground);
            let low = was.low.max(ground + if would_swap { other.alignment } else { 0 });
            self.set(above, Spot { ground, low, is_placed: false });
        }
    }

    /// Takes the other case: neither the piece nor any twin of it lies on the ground.
    fn refute(&mut self, choice: Choice) {
        for (at, spot) in self.trail.drain(choice.trail_len..).rev() {
            self.spots[at] = spot;
        }
        let shape = |it: &Piece| (it.span(), it.size, it.padding, it.alignment, it.fixed);
        let (problem, refuted) = (self.problem, &self.pieces[choice.at]);
        for at in choice.group.clone() {
            let (piece, spot) = (&self.pieces[at], self.spots[at]);
            if !spot.is_placed
                && spot.may_be_grounded()
                && shape(piece) == shape(refuted)
                && problem.windows(piece).eq(problem.windows(refuted))
            {
                self.set(at, Spot { low: spot.low + piece.alignment, ..spot });
            }
        }
        self.group = choice.group;
    }

    fn set(&mut self, at: usize, spot: Spot) {
        let was = std::mem::replace(&mut self.spots[at], spot);
        if !self.choices.is_empty() {
            self.trail.push((at, was));
        }
    }

    /// Those that the open pieces lie in.
    fn sections(&self) -> Range<usize> {
        let end = self.open.iter().fold(0, |end, &at| self.pieces[at].end.max(end));
        self.pieces[self.open[0]].start as usize..end as usize
    }
}

/// 1, 1, 2, 1, 1, 2, 4, ...: within a logarithm of the best allowance, whichever that is.
fn luby(mut run: u64) -> u64 {
    while !(run + 1).is_power_of_two() {
        run -= (1 << run.ilog2()) - 1;
    }
    run.div_ceil(2)
}
