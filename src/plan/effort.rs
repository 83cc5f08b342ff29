//! Counting work, so that searches take turns in the same way on every machine, and watching the clock.

use std::time::Instant;

/// Well under a millisecond.
const STEPS_BETWEEN_LOOKS: u64 = 1 << 15;

/// A step is roughly a nanosecond's work.
pub struct Effort {
    pub steps: u64,
    next_look: u64,
    turn_end: u64,
    deadline: Option<Instant>,
    is_late: bool,
}

impl Effort {
    /// The first `free` steps are taken even if the deadline has passed.
    pub fn new(free: u64, deadline: Option<Instant>) -> Self {
        Self { steps: 0, next_look: free, turn_end: 0, deadline, is_late: false }
    }

    pub fn begin_turn(&mut self, steps: u64) {
        self.turn_end = self.steps + steps;
    }

    /// Whether the search whose turn it is may go on.
    pub fn has_turn(&self) -> bool {
        self.steps < self.turn_end && !self.is_late
    }

    /// Counts the steps, and says whether there is time for more.
    pub fn spend(&mut self, steps: usize) -> bool {
        self.steps += steps as u64;
        if self.steps >= self.next_look {
            self.next_look = self.steps + STEPS_BETWEEN_LOOKS;
            self.is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        }
        !self.is_late
    }
}

/// SplitMix64 from a fixed seed, so that plans can be repeated.
#[derive(Default)]
pub struct Dice(u64);

impl Dice {
    /// In `0.0..1.0`.
    pub fn roll(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
}
