//! How large a pool's mappings are, where a mapping can only be undone whole.
//!
//! Each mapping costs driver calls, but one live byte keeps all of it. That matters only in a full pool whose free
//! blocks lie between live ones. So mappings are coarse until there is a sign of either. `docs/performance.md` has the
//! measurements.

use crate::backend::Ranges;
use std::collections::VecDeque;

/// With fine mappings, a full pool has this many.
const FINE_MAPPINGS: usize = 2048;

/// A coarse mapping is at most this large, and at most one part in so many of the room that is left.
const COARSE: usize = 12 << 20;
const PARTS_OF_ROOM: usize = 128;

/// A request of a size that has come before fits where that one was. After this many new sizes in a row, mappings are fine.
const NEW_SIZES: usize = 4;
const SIZES_REMEMBERED: usize = 256;

#[derive(Default)]
pub struct MappingSizes {
    has_met_pressure: bool,
    /// The sizes of the last requests that the pool has grown for.
    sizes: VecDeque<usize>,
    new_in_a_row: usize,
}

impl MappingSizes {
    pub fn note_pressure(&mut self) {
        self.has_met_pressure = true;
    }

    pub fn note_growth_for(&mut self, size: usize) {
        if self.sizes.contains(&size) {
            self.new_in_a_row = 0;
            return;
        }
        self.new_in_a_row += 1;
        self.sizes.truncate(SIZES_REMEMBERED - 1);
        self.sizes.push_front(size);
    }

    /// The most to map in one piece, in a pool that holds `reserved` bytes and can reach `ceiling`.
    pub fn largest(&self, ranges: Ranges, reserved: usize, ceiling: usize) -> Option<usize> {
        let is_fine = self.has_met_pressure || self.new_in_a_row >= NEW_SIZES;
        let coarse = (ceiling.saturating_sub(reserved) / PARTS_OF_ROOM).min(COARSE);
        let size = (ceiling / FINE_MAPPINGS).max(if is_fine { 0 } else { coarse });
        Some((size / ranges.page * ranges.page).clamp(ranges.page, ranges.piece?))
    }
}
