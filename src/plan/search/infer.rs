//! What follows from the choices so far, in any settled plan.

use super::{Effort, Search, Spot};

impl Search<'_> {
    /// False if no plan follows. Otherwise, the floors and loads are those of the open pieces.
    pub(super) fn infer(&mut self, effort: &mut Effort) -> bool {
        self.avoid_fixed(effort) && self.lift(effort) && self.stack(effort)
    }

    /// A fixed piece cannot rise, and a piece that cannot be under it is above it.
    fn avoid_fixed(&mut self, effort: &mut Effort) -> bool {
        for index in 0..self.open.len() {
            let fixed = &self.pieces[self.open[index]];
            let Some(offset) = fixed.fixed else { continue };
            if self.spots[self.open[index]].low > offset {
                self.taste.blame(fixed.span());
                return false;
            }
            if !effort.spend(2 * self.problem.comparisons(fixed, &self.open)) {
                break;
            }
            for index in 0..self.open.len() {
                let at = self.open[index];
                let (piece, spot) = (&self.pieces[at], self.spots[at]);
                if piece.fixed.is_none()
                    && spot.low < offset + fixed.size
                    && self.problem.clearance(piece, fixed).is_some_and(|it| spot.low + it > offset)
                {
                    self.set(at, Spot { low: piece.align(offset + fixed.size), ..spot });
                }
            }
        }
        true
    }

    /// A piece that is not on the ground lies on an open one, at the end of a chain from one that is.
    fn lift(&mut self, effort: &mut Effort) -> bool {
        let grounded = self.open.iter().filter(|&&at| self.spots[at].may_be_grounded());
        let Some(least_top) = grounded.map(|&at| self.least_top(at)).min() else { return false };
        for index in 0..self.open.len() {
            let at = self.open[index];
            let (piece, spot) = (&self.pieces[at], self.spots[at]);
            if spot.may_be_grounded()
                || !effort.spend(2 * self.problem.comparisons(piece, &self.open))
            {
                continue;
            }
            let (mut low, mut top) = (u64::MAX, u64::MAX);
            for &other in self.open.iter().take_while(|&&it| self.pieces[it].start < piece.end) {
                if other != at
                    && let Some(clearance) = self.problem.clearance(&self.pieces[other], piece)
                {
                    let under = self.spots[other].low;
                    (low, top) = (low.min(under), top.min(under + clearance));
                }
            }
            // Nothing could keep it from falling to the ground.
            if low >= spot.ground + piece.size {
                return false;
            }
            let low = piece.align(top.max(least_top));
            if piece.reach(low) > self.ceiling {
                self.taste.blame(piece.span());
                return false;
            }
            if low > spot.low {
                self.set(at, Spot { low, ..spot });
            }
        }
        true
    }

    fn least_top(&self, at: usize) -> u64 {
        let piece = &self.pieces[at];
        self.spots[at].low + self.problem.windows(piece).fold(piece.size, |top, it| it.top.min(top))
    }

    /// In each section, the pieces that are no lower than an offset must fit above it.
    fn stack(&mut self, effort: &mut Effort) -> bool {
        self.by_low.clear();
        self.by_low.extend(self.open.iter().map(|&at| (self.spots[at].low, at)));
        self.by_low.sort_unstable_by_key(|it| it.0);
        let sections = self.sections();
        effort.spend(50 * self.open.len() + 5 * sections.len());
        self.loads[sections].fill(0);
        for &(low, at) in self.by_low.iter().rev() {
            let piece = &self.pieces[at];
            if piece.reach(low) > self.ceiling {
                self.taste.blame(piece.span());
                return false;
            }
            // The sign of a difference, unlike a comparison, is gathered by any vector unit.
            let (room, mut signs) = (self.ceiling + self.problem.most_padding - low, 0);
            for window in self.problem.windows(piece) {
                for load in &mut self.loads[window.span()] {
                    *load += window.top;
                    signs |= room.wrapping_sub(*load);
                }
                self.floors[window.span()].fill(low);
            }
            effort.spend(piece.span().len() / 2);
            if signs >> 63 != 0 {
                self.taste.blame(piece.span().filter(|&section| self.loads[section] > room));
                return false;
            }
        }
        true
    }
}
