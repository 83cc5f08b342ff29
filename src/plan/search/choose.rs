//! Which piece to try next. This decides how soon the search ends, but never what it concludes.

use super::{Dice, Problem, Search};
use std::ops::Range;

/// What is kept of a section's blame from one run to the next.
const MEMORY: f64 = 0.9;

/// The preferences of one run.
pub struct Taste {
    /// For each section, 1 and its share in the failures so far.
    blame: Vec<f64>,
    /// Whether a section with few pieces to try comes earlier.
    counts_options: bool,
    /// Added to a section's slack, as a fraction of the ceiling, so that its blame counts for more.
    cushion: f64,
    peaks: Vec<u64>,
    ranks: Vec<f64>,
    /// What a piece's rank gains for each end at which it leaves no step in the floor.
    snugness: f64,
    /// Scratch: the pieces that may be placed; for each section, how many more of them it has than
    /// the one before, and the last section at which the floor has a step.
    ready: Vec<usize>,
    changes: Vec<i32>,
    level_since: Vec<usize>,
}

impl Taste {
    pub fn new(problem: &Problem) -> Self {
        let sections = problem.loads.len();
        Self {
            blame: vec![1.0; sections],
            counts_options: false,
            cushion: 0.0,
            peaks: problem.peaks(&problem.loads),
            ranks: Vec::new(),
            snugness: 0.0,
            ready: Vec::new(),
            changes: vec![0; sections + 1],
            level_since: vec![0; sections],
        }
    }

    pub fn vary(&mut self, problem: &Problem, dice: &mut Dice) {
        self.ranks = problem.ranks(&self.peaks, dice);
        self.snugness = if dice.roll() < 0.5 { 2.0 } else { 0.0 };
        self.counts_options = dice.roll() < 0.7;
        self.cushion = if dice.roll() < 0.8 { 0.3 } else { 0.003 };
        for blame in &mut self.blame {
            *blame = 1.0 + (*blame - 1.0) * MEMORY + 0.01 * dice.roll();
        }
    }

    pub fn blame(&mut self, sections: impl Iterator<Item = usize> + Clone) {
        let share = 1.0 / sections.clone().count() as f64;
        sections.for_each(|section| self.blame[section] += share);
    }
}

impl Search<'_> {
    /// A piece that may be on the ground, and that no open piece can be under.
    pub(super) fn choose(&mut self) -> usize {
        self.find_ready();
        let (section, sections) = (self.tightest_section(), self.sections());
        let rank = |at: usize| {
            let (piece, floor) = (&self.pieces[at], self.floors[section]);
            let beside = [(piece.start as usize).wrapping_sub(1), piece.end as usize];
            let snug_ends = beside.map(|it| match self.floors.get(it) {
                Some(&next) if sections.contains(&it) && self.loads[it] > 0 => {
                    f64::from(u8::from(next != floor) + u8::from(next == floor + piece.size))
                }
                _ => 1.0,
            });
            self.taste.ranks[at] + self.taste.snugness * (snug_ends[0] + snug_ends[1])
        };
        let options = self.taste.ready.iter().filter(|&&at| {
            self.problem.windows(&self.pieces[at]).any(|it| it.span().contains(&section))
        });
        let best = options.map(|&at| (rank(at), at)).max_by(|a, b| a.0.total_cmp(&b.0));
        best.expect("the lowest open piece is ready").1
    }

    fn find_ready(&mut self) {
        let sections = self.sections();
        let Taste { ready, changes, level_since, .. } = &mut self.taste;
        let mut since = sections.start;
        for section in sections.clone() {
            if self.floors[section] != self.floors[since] {
                since = section;
            }
            level_since[section] = since;
        }
        changes[sections.start..=sections.end].fill(0);
        ready.clear();
        for &at in &self.open {
            let (windows, spot) = (|| self.problem.windows(&self.pieces[at]), self.spots[at]);
            let is_level_at_low = |span: Range<usize>| {
                level_since[span.end - 1] <= span.start && self.floors[span.start] == spot.low
            };
            if spot.may_be_grounded() && windows().all(|it| is_level_at_low(it.span())) {
                ready.push(at);
                for window in windows() {
                    changes[window.start as usize] += 1;
                    changes[window.end as usize] -= 1;
                }
            }
        }
    }

    /// Of the lowest that have a ready piece, the one that is likeliest to fail.
    fn tightest_section(&self) -> usize {
        let (mut options, mut best) = (0, ((u64::MAX, f64::MAX), 0));
        for section in self.sections() {
            options += self.taste.changes[section];
            let floor = self.floors[section];
            if options == 0 || floor > best.0.0 {
                continue;
            }
            let slack = self.ceiling + self.problem.most_padding - floor - self.loads[section];
            let slack = slack as f64 / self.ceiling as f64 + self.taste.cushion;
            let ease = slack / self.taste.blame[section];
            let ease = if self.taste.counts_options { ease * f64::from(options) } else { ease };
            if (floor, ease) < best.0 {
                best = ((floor, ease), section);
            }
        }
        best.1
    }
}
