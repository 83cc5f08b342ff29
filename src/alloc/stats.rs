//! A pool's statistics.

/// A pool's figures at one moment. Sizes are in bytes.
///
/// `reserved_bytes`, with any `sleeping_bytes`, is the sum of the live, idle, fenced, quarantined and lost bytes. The figures are exact
/// whenever no other thread is in a call. Where several threads allocate, the peaks of live and requested
/// bytes are right to within 256 KiB for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct Stats {
    /// Blocks that are handed out. Empty buffers have none.
    pub live_blocks: usize,
    /// What they take, with rounding and inline descriptors.
    pub live_bytes: usize,
    /// What was asked for them, and any red zones.
    pub requested_bytes: usize,
    /// The part of `live_bytes` that is the pages of [growable](crate::Growable) buffers.
    pub growable_bytes: usize,
    /// The part of `growable_bytes` that lies past those buffers' capacities.
    pub page_rounding_bytes: usize,
    /// What the pool holds from the backend. The limit caps this.
    pub reserved_bytes: usize,
    /// What a [sleeping](crate::Pool::sleep) pool has given back, and takes again when it wakes.
    pub sleeping_bytes: usize,
    /// Reserved but not in use.
    pub idle_bytes: usize,
    /// The part of `idle_bytes` that is in thread caches.
    pub cached_bytes: usize,
    /// Freed blocks that wait for the device: those used on other streams, and huge ones.
    pub fenced_bytes: usize,
    /// Freed blocks that checked mode keeps, to catch writes to them.
    pub quarantined_bytes: usize,
    /// Free blocks that corruption has put out of use. A damaged live block stays counted as live.
    pub lost_bytes: usize,
    /// The most `live_bytes` since the pool was built or its peaks were reset.
    pub peak_live_bytes: usize,
    /// The most `requested_bytes` in that time.
    pub peak_requested_bytes: usize,
    /// The most `reserved_bytes` in that time.
    pub peak_reserved_bytes: usize,
    /// The largest request that a free block holds, leaving out cached blocks and those of graphs and admissions.
    pub largest_free_block: usize,
    /// Chunks and address ranges.
    pub chunks: usize,
    /// Calls that took or returned memory or addresses, failed ones too.
    pub backend_calls: u64,
    /// What command scopes have copied so far to suit wgpu's rules for bindings.
    pub staged_bytes: u64,
    /// Host memory held for bookkeeping, apart from inline descriptors.
    pub metadata_bytes: usize,
    /// Those who wait for memory now: [requests](crate::Pool::waiting), runs, and threads that need a workspace region.
    pub waiting_requests: usize,
    /// Damaged descriptors found so far.
    pub corrupt_blocks: usize,
}

/// How far a thread's own count of bytes may rise before it is added to the pool's.
pub const PEAK_TOLERANCE: usize = 256 << 10;

/// A quantity and the most that it has been. A thread's share of one can be negative, since it may
/// free what others allocated.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    peak: isize,
    /// How far it is below its peak. Kept this way, most changes are one subtraction.
    slack: isize,
}

impl Gauge {
    #[inline(always)]
    fn level(&self) -> isize {
        self.peak - self.slack
    }

    #[inline(always)]
    pub fn now(&self) -> usize {
        self.level().max(0) as usize
    }

    pub fn peak(&self) -> usize {
        self.peak as usize
    }

    #[inline(always)]
    pub fn add(&mut self, amount: usize) {
        self.slack -= amount as isize;
        if self.slack < 0 {
            self.peak -= std::mem::take(&mut self.slack);
        }
    }

    #[inline(always)]
    pub fn sub(&mut self, amount: usize) {
        self.slack += amount as isize;
    }

    /// Adds the changes that `later` has seen, as if they had come after this one's.
    #[inline(always)]
    pub fn append(&mut self, later: Self) {
        self.add(later.peak as usize);
        self.slack += later.slack;
    }

    /// Whether a thread's share, which is within the tolerance, would stay so if it rose by `amount`.
    #[inline(always)]
    pub fn tolerates(&self, amount: usize) -> bool {
        amount as isize <= self.slack || self.level() + amount as isize <= PEAK_TOLERANCE as isize
    }

    /// The sum of its changes, and the highest that the sum has been.
    pub fn changes(self) -> (isize, isize) {
        (self.level(), self.peak)
    }

    pub fn reset_peak(&mut self) {
        let level = self.level();
        (self.peak, self.slack) = (level.max(0), level.max(0) - level);
    }
}

/// The blocks that are handed out, and their bytes.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub blocks: i32,
    pub live: Gauge,
    pub requested: Gauge,
}

impl Load {
    #[inline(always)]
    pub fn add(&mut self, size: usize, requested: usize) {
        self.blocks += 1;
        self.live.add(size);
        self.requested.add(requested);
    }

    #[inline(always)]
    pub fn sub(&mut self, size: usize, requested: usize) {
        self.blocks -= 1;
        self.live.sub(size);
        self.requested.sub(requested);
    }

    /// Undoes a `sub` for a moment, with no mark on the peaks.
    pub fn restore(&mut self, size: usize, requested: usize) {
        self.blocks += 1;
        self.live.slack -= size as isize;
        self.requested.slack -= requested as isize;
    }

    #[inline(always)]
    pub fn append(&mut self, later: Self) {
        self.blocks += later.blocks;
        self.live.append(later.live);
        self.requested.append(later.requested);
    }
}

/// The live and the requested bytes up to which a pool's peaks need no word from other threads.
#[derive(Clone, Copy, Default)]
pub struct TrustedPeak {
    live: usize,
    requested: usize,
}

impl TrustedPeak {
    /// Trusts a load that every thread has just confirmed.
    pub fn raise_to(&mut self, load: &Load) {
        self.live = self.live.max(load.live.now() + PEAK_TOLERANCE);
        self.requested = self.requested.max(load.requested.now() + PEAK_TOLERANCE);
    }

    /// Whether `load` would pass it with so many more live and requested bytes.
    #[inline(always)]
    pub fn is_passed_by(self, load: &Load, [live, requested]: [usize; 2]) -> bool {
        load.live.now() + live > self.live || load.requested.now() + requested > self.requested
    }
}
