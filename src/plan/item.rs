//! What the planner is told about a buffer.

use std::ops::Range;

/// A buffer to place: when it is live, its size and its alignment.
///
/// Time is in any unit. An item of size 0, or with an empty lifetime, overlaps nothing and gets offset
/// 0. Like every item, it lies within the plan's height.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Item {
    start: u64,
    end: u64,
    size: usize,
    alignment: usize,
}

impl Item {
    /// `size` bytes at any offset. The lifetime is half-open, so `0..2` and `2..4` may share memory.
    pub const fn new(lifetime: Range<u64>, size: usize) -> Self {
        Self { start: lifetime.start, end: lifetime.end, size, alignment: 1 }
    }

    /// Makes its offset a multiple of `alignment`, which may be any number but 0.
    #[must_use]
    pub const fn aligned(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// When it is live.
    pub const fn lifetime(&self) -> Range<u64> {
        self.start..self.end
    }

    /// Its bytes.
    pub const fn size(&self) -> usize {
        self.size
    }

    /// What its offset must be a multiple of.
    pub const fn alignment(&self) -> usize {
        self.alignment
    }
}
