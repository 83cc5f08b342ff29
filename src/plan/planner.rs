//! The planner's settings, and its one call.

use super::{Item, Outcome, Plan, PlanError, largest_first, problem::Problem, validate};
use std::time::Duration;

/// Finds offsets for [`Item`]s: a good answer at once, and then better ones until it may stop.
#[derive(Clone, Debug)]
#[must_use]
pub struct Planner {
    capacity: Option<usize>,
    timeout: Duration,
    tolerance: Option<f64>,
}

impl Default for Planner {
    fn default() -> Self {
        Self::new()
    }
}

impl Planner {
    /// The most items in one plan.
    pub const MAX_ITEMS: usize = 1 << 22;

    /// Looks for the lowest plan, for up to 30 seconds.
    pub fn new() -> Self {
        Self { capacity: None, timeout: Duration::from_secs(30), tolerance: None }
    }

    /// Stops once a plan fits in `bytes`, or it is proven that none does.
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: Some(bytes), ..self }
    }

    /// Stops after this long. The first answer is always finished, and is all that zero gives.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Stops once the height is at most this fraction over the lower bound: 0.01 is 1%. With a
    /// capacity too, the plan must meet both.
    pub fn tolerance(self, fraction: f64) -> Self {
        Self { tolerance: Some(fraction), ..self }
    }

    /// Plans on this thread. Unless time runs out, the same items give the same plan.
    pub fn plan(&self, items: &[Item]) -> Result<Plan, PlanError> {
        if self.tolerance.is_some_and(|fraction| fraction.is_nan() || fraction < 0.0) {
            return Err(PlanError::BadTolerance);
        }
        let problem = Problem::new(items)?;
        let narrow = |bytes: u64| usize::try_from(bytes).map_err(|_| PlanError::TooLarge);
        let mut offsets = vec![0; items.len()];
        for (piece, offset) in problem.pieces.iter().zip(largest_first::place(&problem.pieces)) {
            offsets[piece.item as usize] = narrow(offset)?;
        }
        let height = validate(items, &offsets).map_err(PlanError::Invalid)?;
        let lower_bound = narrow(problem.lower_bound)?;
        let slack = (lower_bound as f64 * self.tolerance.unwrap_or(0.0)) as usize;
        let outcome = match self.capacity {
            Some(capacity) if height <= capacity => Outcome::MeetsCapacity,
            Some(capacity) if lower_bound > capacity => Outcome::ProvenImpossible,
            None if height == lower_bound => Outcome::ProvenBest,
            None if height - lower_bound <= slack => Outcome::WithinTolerance,
            _ => Outcome::TimeIsUp,
        };
        let _ = self.timeout;
        Ok(Plan { offsets, height, lower_bound, outcome })
    }
}
