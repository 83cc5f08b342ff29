//! The most that one run can have on a device, beside its networks.
//!
//! Networks keep whole pages, of which an eviction may leave only a part in use. So it is the largest block that fits beside
//! them, where that is less than their bytes say. Finding that block walks the pool, and is put off until the answer matters.

use super::hardware::Memory;
use std::sync::Arc;

pub(super) struct Capacity {
    memory: Arc<dyn Memory>,
    limit: usize,
    /// The bytes that networks hold until they are evicted.
    resident: usize,
    /// A block of this size is known to fit.
    known: usize,
    /// Whether no larger one does. A function's own buffers may be freed unseen, so it is never set beside those.
    is_exact: bool,
}

impl Capacity {
    pub fn new(memory: Arc<dyn Memory>, limit: usize) -> Self {
        Self { memory, limit, resident: 0, known: limit, is_exact: true }
    }

    /// What the networks' bytes leave.
    pub fn by_bytes(&self) -> usize {
        self.limit.saturating_sub(self.resident)
    }

    /// The capacity, or any figure of at least `needed` if it is more.
    pub fn up_to(&mut self, needed: usize) -> usize {
        if self.known < needed.min(self.by_bytes()) && !self.is_exact {
            let (largest, kept) = self.memory.room_for_values(self.limit);
            (self.known, self.is_exact) = (largest, kept <= self.resident);
        }
        self.known.min(self.by_bytes())
    }

    pub fn add_network(&mut self, bytes: usize) {
        self.resident += bytes;
        (self.known, self.is_exact) = (self.memory.unreserved(self.limit), false);
    }

    pub fn remove_network(&mut self, bytes: usize) {
        self.resident -= bytes;
        self.is_exact = false;
    }
}
