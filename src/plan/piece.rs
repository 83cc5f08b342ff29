//! What the searches place.

use std::ops::Range;

/// An item that takes room. A fixed item with gaps is one piece for each time that it needs bytes.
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
    /// Moving others by its size keeps them aligned, and it has no padding, gaps or fixed offset.
    pub is_regular: bool,
    pub fixed: Option<u64>,
    /// The bounds of its entries in the problem's windows. It has some only if it has gaps.
    pub windows: (u32, u32),
    pub item: u32,
}

impl Piece {
    pub fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn has_gaps(&self) -> bool {
        self.windows.0 < self.windows.1
    }

    /// Whether it is a rectangle that may lie anywhere.
    pub fn is_plain(&self) -> bool {
        self.fixed.is_none() && !self.has_gaps()
    }

    /// All of its bytes, for all of its span.
    pub fn whole(&self) -> Window {
        Window { start: self.start, end: self.end, bottom: 0, top: self.size }
    }

    /// Whether their spans do, gaps included.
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

/// The bytes that a piece needs in the sections `start..end`, counted from its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Window {
    pub start: u32,
    pub end: u32,
    pub bottom: u64,
    /// Rounded up as a piece's size is.
    pub top: u64,
}

impl Window {
    pub fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Of two that share time, with their pieces at these offsets.
    pub fn collides(&self, offset: u64, other: &Self, other_offset: u64) -> bool {
        offset + self.bottom < other_offset + other.top
            && other_offset + other.bottom < offset + self.top
    }
}
