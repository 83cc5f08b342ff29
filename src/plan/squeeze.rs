//! Lowering a plan by guided local search. What sticks out over a ceiling is pushed under it, and each
//! piece that collides moves to where it collides least. A collision costs more each time that it
//! recurs, so that pieces give way in turn. Work goes only to the times that are too full.

use super::{
    effort::{Dice, Effort},
    neighbours::Neighbours,
    piece::Piece,
    problem::Problem,
    profile::Profile,
};
use std::{collections::VecDeque, ops::Range};

const FIRST_STRIDE: f64 = 0.005;
const FIRST_PATIENCE: usize = 2000;
/// About what a grudge grows by with each collision.
const GROWTH: f64 = 0.7;
/// Keeps the sum of the rates of all pieces within 63 bits.
const MOST_GRUDGE: f32 = 1e6;

pub struct Squeeze<'a> {
    problem: &'a Problem,
    neighbours: Neighbours<'a>,
    offsets: Vec<u64>,
    ceiling: u64,
    /// How far below the best height the next ceiling is, as a fraction of it.
    stride: f64,
    /// The moves left to this ceiling, and those that the next one gets.
    moves_left: usize,
    patience: usize,
    /// Of every two pieces that collide, one is here. None is fixed.
    suspects: VecDeque<usize>,
    is_suspect: Vec<bool>,
    /// For each piece, those that it has hit in rising order, and the factor on hitting them again.
    grudges: Vec<Vec<(usize, f32)>>,
    near: Vec<usize>,
    profile: Profile,
    dice: Dice,
}

impl<'a> Squeeze<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let count = problem.pieces.len();
        Self {
            problem,
            neighbours: Neighbours::new(&problem.pieces),
            offsets: Vec::new(),
            ceiling: u64::MAX,
            stride: FIRST_STRIDE,
            moves_left: 0,
            patience: FIRST_PATIENCE,
            suspects: VecDeque::new(),
            is_suspect: vec![false; count],
            grudges: vec![Vec::new(); count],
            near: Vec::new(),
            profile: Profile::default(),
            dice: Dice::default(),
        }
    }

    /// Works on the `best` plan, whose height is the end of `heights`, towards their start.
    pub fn advance(
        &mut self,
        best: &[u64],
        heights: Range<u64>,
        effort: &mut Effort,
    ) -> Option<Vec<u64>> {
        if self.moves_left == 0 || !heights.contains(&self.ceiling) {
            self.lower_ceiling(best, heights.clone());
            effort.spend(10 * best.len());
        }
        while effort.has_turn() {
            let Some(at) = self.suspects.pop_front() else {
                self.stride = (1.5 * self.stride).min(1.0);
                return Some(self.offsets.clone());
            };
            self.is_suspect[at] = false;
            self.neighbours.find(at, &mut self.near);
            let comparisons = self.problem.comparisons(&self.problem.pieces[at], &self.near);
            effort.spend(100 + 8 * comparisons);
            if self.near.iter().any(|&other| self.collide(at, other)) {
                self.shift(at);
                effort.spend(300 + 70 * comparisons);
                self.moves_left -= 1;
            }
            if self.moves_left == 0 {
                self.relent(heights.end);
                effort.spend(5 * best.len());
                break;
            }
        }
        None
    }

    fn lower_ceiling(&mut self, best: &[u64], heights: Range<u64>) {
        let step =
            ((heights.end as f64 * self.stride) as u64).clamp(1, heights.end - heights.start);
        (self.ceiling, self.moves_left) = (heights.end - step, self.patience);
        self.grudges.iter_mut().for_each(Vec::clear);
        best.clone_into(&mut self.offsets);
        self.suspects.clear();
        self.is_suspect.fill(false);
        for (at, &offset) in best.iter().enumerate() {
            if self.problem.pieces[at].reach(offset) > self.ceiling {
                self.offsets[at] = self.highest(at);
                self.suspect(at);
            }
        }
    }

    /// Mostly, the ceiling rises half way back, which keeps what was gained at other times.
    fn relent(&mut self, best: u64) {
        self.patience += self.patience / 8;
        if self.dice.roll() < 0.8 {
            self.ceiling += (best - self.ceiling) / 2;
            (self.moves_left, self.stride) = (self.patience, self.stride / 2.0);
            self.grudges.iter_mut().for_each(Vec::clear);
        } else {
            self.stride = 2.0 * FIRST_STRIDE * self.dice.roll().powi(2);
        }
    }

    fn highest(&self, at: usize) -> u64 {
        let piece = &self.problem.pieces[at];
        piece.align_down(self.ceiling - piece.reach(0))
    }

    /// Of two whose spans overlap.
    fn collide(&self, a: usize, b: usize) -> bool {
        let (pieces, at_a, at_b) = (&self.problem.pieces, self.offsets[a], self.offsets[b]);
        let (a, b) = (&pieces[a], &pieces[b]);
        a.whole().collides(at_a, &b.whole(), at_b)
            && self.problem.concurrent(a, b).any(|(a, b)| a.collides(at_a, &b, at_b))
    }

    fn suspect(&mut self, at: usize) {
        if !std::mem::replace(&mut self.is_suspect[at], true) {
            self.suspects.push_back(at);
        }
    }

    fn shift(&mut self, at: usize) {
        let pieces = &self.problem.pieces;
        let (piece, mut grudges) = (&pieces[at], &self.grudges[at][..]);
        // The profile prices one range of bytes. Each window's collisions are moved and stretched so
        // that a range as long as the smallest window meets them at the same offsets.
        let size =
            self.problem.windows(piece).fold(piece.size, |it, own| it.min(own.top - own.bottom));
        for &other in &self.near {
            let mut factor = 1.0;
            if let [(whom, grudge), rest @ ..] = grudges
                && *whom == other
            {
                (factor, grudges) = (*grudge, rest);
            }
            let offset = self.offsets[other];
            for (own, its) in self.problem.concurrent(piece, &pieces[other]) {
                let shared = (own.end.min(its.end) - own.start.max(its.start)) as f32;
                let bottom = (offset + its.bottom + size).saturating_sub(own.top);
                let top = (offset + its.top).saturating_sub(own.bottom);
                self.profile.add(bottom, top, (16.0 * factor * shared.sqrt()) as i64);
            }
        }
        let highest = self.highest(at);
        self.offsets[at] = self.profile.take_cheapest(&Piece { size, ..*piece }, highest);

        for index in 0..self.near.len() {
            let other = self.near[index];
            if self.collide(at, other) {
                let growth = (1.0 + GROWTH * (0.5 + self.dice.roll())) as f32;
                self.resent(at, other, growth);
                self.resent(other, at, growth);
                self.suspect(if pieces[other].fixed.is_some() { at } else { other });
            }
        }
    }

    fn resent(&mut self, at: usize, other: usize, growth: f32) {
        let grudges = &mut self.grudges[at];
        match grudges.binary_search_by_key(&other, |it| it.0) {
            Ok(index) => grudges[index].1 = (grudges[index].1 * growth).min(MOST_GRUDGE),
            Err(index) => grudges.insert(index, (other, growth)),
        }
    }
}
