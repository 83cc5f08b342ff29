//! A pool's statistics.

/// A pool's figures at one moment. Sizes are in bytes.
///
/// `reserved_bytes` is the sum of the live, idle, fenced and lost bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Blocks that are handed out. Empty buffers have none.
    pub live_blocks: usize,
    /// What they take, with rounding and inline descriptors.
    pub live_bytes: usize,
    /// What was asked for them.
    pub requested_bytes: usize,
    /// What the pool holds from the backend. The limit caps this.
    pub reserved_bytes: usize,
    /// Reserved but not in use.
    pub idle_bytes: usize,
    /// Freed huge blocks that wait for the device before they go back.
    pub fenced_bytes: usize,
    /// Free blocks that corruption has put out of use. A damaged live block stays counted as live.
    pub lost_bytes: usize,
    /// The most `live_bytes` since the pool was built or its peaks were reset.
    pub peak_live_bytes: usize,
    /// The same for `requested_bytes`.
    pub peak_requested_bytes: usize,
    /// The same for `reserved_bytes`.
    pub peak_reserved_bytes: usize,
    /// The largest request that needs no more memory from the backend.
    pub largest_free_block: usize,
    /// Chunks and address ranges.
    pub chunks: usize,
    /// Calls that took or returned memory or addresses, failed ones too.
    pub backend_calls: u64,
    /// Host memory held for bookkeeping, apart from inline descriptors.
    pub metadata_bytes: usize,
    /// Damaged descriptors found so far.
    pub corrupt_blocks: usize,
}

/// A quantity and the most that it has been.
#[derive(Clone, Copy, Default)]
pub(super) struct Gauge {
    pub now: usize,
    pub peak: usize,
}

impl Gauge {
    #[inline(always)]
    pub fn add(&mut self, amount: usize) {
        self.now += amount;
        self.peak = self.peak.max(self.now);
    }

    #[inline(always)]
    pub fn sub(&mut self, amount: usize) {
        self.now -= amount;
    }

    pub fn reset_peak(&mut self) {
        self.peak = self.now;
    }
}
