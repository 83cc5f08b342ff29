//! How large chunks are where memory has no addresses, and so cannot be moved by pages.
//!
//! One live byte keeps all of its chunk. So a large request gets a chunk of just its size, and idle chunks go back before
//! the pool grows far past its peak. Near the limit a chunk is no longer split for a much smaller request, which costs
//! new chunks instead of memory. `docs/performance.md` has the measurements.

const FIRST_SHARED: usize = 256 << 10;
const LARGEST_SHARED: usize = 32 << 20;

/// The largest request that shares a chunk with others from the start.
pub fn largest_sharing(limit: usize) -> usize {
    (limit / 1024).min(1 << 20)
}

/// The chunk for a request of `size` bytes, where such requests have `shared` bytes already.
pub fn for_request(size: usize, shared: usize, limit: usize) -> usize {
    let step = (shared / 2).clamp(FIRST_SHARED, LARGEST_SHARED).min(limit / 256);
    if size > largest_sharing(limit) { size } else { step.max(size) }
}

/// The most that a pool holds before it gives idle chunks back for a new one.
pub fn most_reserved(peak: usize, limit: usize) -> usize {
    peak.saturating_mul(2).saturating_add(LARGEST_SHARED).min(limit)
}

/// Which chunks a request may take a part of, in a pool whose peak is near its limit.
#[derive(Clone, Copy)]
pub struct Splitting {
    /// Any request may split a chunk of up to this size.
    largest_for_any: usize,
}

impl Splitting {
    pub fn near(limit: usize, peak: usize) -> Option<Self> {
        (peak > limit / 10 * 7).then_some(Self { largest_for_any: limit / 64 })
    }

    pub fn allows(self, chunk: usize, footprint: usize) -> bool {
        chunk <= self.largest_for_any || chunk <= footprint + footprint / 4
    }
}
