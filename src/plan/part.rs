//! The best plan so far for pieces that share no time with others, and the searches that take turns
//! to better it.

use super::{
    dive::Dive,
    effort::Effort,
    first_fit::FirstFit,
    problem::Problem,
    search::{Search, Verdict},
    skyline,
    squeeze::Squeeze,
};

const TURN_STEPS: u64 = 200_000;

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

#[derive(Clone, Copy)]
enum Method {
    Dive,
    FirstFit,
    Squeeze,
    Exact,
}

/// Each is made at its first turn.
#[derive(Default)]
struct Searches<'a> {
    dive: Option<Dive<'a>>,
    first_fit: Option<FirstFit<'a>>,
    squeeze: Option<Squeeze<'a>>,
    exact: Option<Search<'a>>,
    /// The steps of each method, over its share.
    spent: [u64; 4],
}

impl Searches<'_> {
    /// The method that is furthest behind its share of the work, and that share.
    fn next(&self, pieces: usize) -> (Method, u64) {
        use Method::{Dive, Exact, FirstFit, Squeeze};
        let shares: &[_] = match pieces {
            // The quick ones often end it, and otherwise give the squeeze a better start.
            _ if self.first_fit.as_ref().is_none_or(|it| it.is_surveying()) => {
                &[(FirstFit, 64), (Dive, 64)]
            }
            ..=1000 => &[(Exact, 16), (Squeeze, 2), (Dive, 1), (FirstFit, 1)],
            1001..=5000 => &[(Exact, 8), (Squeeze, 8), (Dive, 3), (FirstFit, 1)],
            5001..=10_000 => &[(Exact, 2), (Squeeze, 12), (Dive, 5), (FirstFit, 1)],
            // The exact search would take too long to place them all even once.
            _ => &[(Squeeze, 12), (Dive, 6), (FirstFit, 2)],
        };
        *shares.iter().min_by_key(|it| self.spent[it.0 as usize]).expect("there are methods")
    }
}

impl<'a> Part<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let offsets = skyline::place(problem);
        Self { problem, height: problem.height(&offsets), offsets, searches: None }
    }

    /// Gives one search a turn. Returns a height that no plan is below.
    pub fn improve(&mut self, goal: Goal, effort: &mut Effort) -> u64 {
        let (problem, searches) = (self.problem, self.searches.get_or_insert_default());
        let (method, share) = searches.next(problem.pieces.len());
        let Searches { dive, first_fit, squeeze, exact, spent } = &mut **searches;
        let (before, mut bound) = (effort.steps, 0);
        effort.begin_turn(TURN_STEPS);
        let found = match method {
            Method::Dive => {
                dive.get_or_insert_with(|| Dive::new(problem)).advance(goal.height, effort)
            }
            Method::FirstFit => {
                first_fit.get_or_insert_with(|| FirstFit::new(problem)).advance(goal.height, effort)
            }
            Method::Squeeze => {
                let squeeze = squeeze.get_or_insert_with(|| Squeeze::new(problem));
                squeeze.advance(&self.offsets, goal.height..self.height, effort)
            }
            Method::Exact => {
                let exact = exact.get_or_insert_with(|| Search::new(problem));
                match exact.advance(goal, self.height, effort) {
                    Verdict::Fits(offsets) => Some(offsets),
                    Verdict::TooLow(height) => {
                        bound = (height + 1).next_multiple_of(problem.grain);
                        None
                    }
                    Verdict::Unknown => None,
                }
            }
        };
        spent[method as usize] += (effort.steps - before) / share + 1;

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
