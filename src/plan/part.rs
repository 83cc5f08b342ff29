//! The best plan so far for pieces that share no time with others, and the searches that take turns
//! to better it.

use super::{
    effort::Effort,
    first_fit::FirstFit,
    problem::Problem,
    search::{Search, Verdict},
    skyline,
    squeeze::Squeeze,
};

const TURN_STEPS: u64 = 200_000;
/// Up to so many pieces, the exact search finds most plans. Past the second, it never ends a dive.
const FEW_PIECES: usize = 1000;
const MOST_SEARCHED_PIECES: usize = 10_000;

#[derive(Clone, Copy)]
pub struct Goal {
    /// Below the best plan's, and not below the lower bound.
    pub height: u64,
    /// A plan that comes close is of little use.
    pub is_required: bool,
}

pub struct Part<'a> {
    problem: &'a Problem,
    pub offsets: Vec<u64>,
    pub height: u64,
    searches: Option<Box<Searches<'a>>>,
}

struct Searches<'a> {
    first_fit: FirstFit<'a>,
    squeeze: Option<Squeeze<'a>>,
    exact: Option<Search<'a>>,
    /// The steps of each, over its share.
    spent: [u64; 3],
}

impl<'a> Part<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let offsets = skyline::place(problem);
        Self { problem, height: problem.height(&offsets), offsets, searches: None }
    }

    /// Gives one search a turn. Returns a height that no plan is below.
    pub fn improve(&mut self, goal: Goal, effort: &mut Effort) -> u64 {
        let (problem, count) = (self.problem, self.problem.pieces.len());
        let Searches { first_fit, squeeze, exact, spent } =
            &mut **self.searches.get_or_insert_with(|| {
                let spent = [0, 0, if count > MOST_SEARCHED_PIECES { u64::MAX } else { 0 }];
                Box::new(Searches {
                    first_fit: FirstFit::new(problem),
                    squeeze: None,
                    exact: None,
                    spent,
                })
            });
        let shares = match count {
            _ if first_fit.is_surveying() => [64, 1, 1],
            ..=FEW_PIECES => [1, 1, 8],
            _ => [2, 6, 1],
        };
        let turn = (0..3).min_by_key(|&it| spent[it]).unwrap_or(0);
        let (before, mut bound) = (effort.steps, 0);
        effort.begin_turn(TURN_STEPS);
        let found = match turn {
            0 => first_fit.advance(goal.height, effort),
            1 => {
                let squeeze = squeeze.get_or_insert_with(|| Squeeze::new(problem));
                squeeze.advance(&self.offsets, goal.height..self.height, effort)
            }
            _ => match exact.get_or_insert_with(|| Search::new(problem)).advance(
                goal,
                self.height,
                effort,
            ) {
                Verdict::Fits(offsets) => Some(offsets),
                Verdict::TooLow(height) => {
                    bound = (height + 1).next_multiple_of(problem.grain);
                    None
                }
                Verdict::Unknown => None,
            },
        };
        spent[turn] += (effort.steps - before).div_ceil(shares[turn]);

        if let Some(offsets) = found {
            let height = problem.height(&offsets);
            if height < self.height {
                (self.offsets, self.height) = (offsets, height);
            }
        }
        if self.height <= goal.height {
            self.searches = None;
        }
        bound
    }
}
