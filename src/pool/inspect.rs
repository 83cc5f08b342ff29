//! Looking into a pool: its figures, its blocks and its invariants.

use super::{builder::Growth, handle::Pool};
use crate::{
    alloc::{Stats, admin, reports},
    backend::Backend,
    block::{Corruption, Descriptor},
    error::{Error, LeakReport},
};
use std::fmt;

impl<B: Backend> Pool<B> {
    /// The pool's figures now.
    pub fn stats(&self) -> Stats {
        self.backend().free_released(false);
        let stats = reports::stats(self.core());
        Stats { metadata_bytes: stats.metadata_bytes + self.0.table().heap_bytes(), ..stats }
    }

    /// [`Stats::reserved_bytes`] alone, which takes no lock.
    pub fn reserved_bytes(&self) -> usize {
        admin::reserved_bytes(self.core())
    }

    /// Starts the peaks in [`Stats`] again from the present figures.
    pub fn reset_peaks(&self) {
        admin::reset_peaks(self.core());
    }

    /// Lists what is still live, raw blocks and those that graphs keep included.
    pub fn leak_report(&self) -> LeakReport {
        LeakReport { holdings: admin::holdings(self.core()) }
    }

    /// The descriptor of every block, chunk by chunk and from left to right.
    ///
    /// What lies between damaged descriptors shows as one [`Invalid`](crate::BlockKind::Invalid)
    /// block. Other threads wait while this walks.
    pub fn blocks(&self) -> Vec<Descriptor> {
        admin::descriptors(self.core())
    }

    /// Verifies every guard, link, bin and counter. Other threads wait while this walks.
    ///
    /// Newly found damage goes to the [handler](super::PoolBuilder::on_corruption), and its blocks are out
    /// of use from then on. The first damage that was ever found is returned every time. A live or
    /// cached block between two damaged ones is out of reach, and is verified when it is next used.
    pub fn check(&self) -> Result<(), Corruption> {
        reports::check(self.core())
    }

    /// Waits for the work on the device, and verifies the red zones of every live buffer and the poison
    /// of every freed one in the quarantine. Gives the first [`Error::Misuse`].
    ///
    /// Without [checks](crate::PoolBuilder::red_zones) there is nothing to verify.
    pub fn check_buffers(&self) -> Result<(), Error> {
        self.core().check_awake()?;
        if !self.0.table().checks().reads_memory() {
            return Ok(());
        }
        let found =
            self.core().finish(self.0.table().check_all(self.backend()).map_err(Error::from))?;
        found.map_or(Ok(()), |misuse| Err(Error::Misuse(Box::new(misuse))))
    }

    /// How the pool grows.
    pub fn growth(&self) -> Growth {
        if self.core().config().ranges.is_some() { Growth::Range } else { Growth::Chunks }
    }

    /// The pool takes memory from its backend in multiples of this.
    pub fn growth_unit(&self) -> usize {
        let config = self.core().config();
        config.ranges.map_or(config.backend.granularity, |ranges| ranges.page)
    }

    /// What every buffer's address is a multiple of.
    pub fn alignment(&self) -> usize {
        self.core().config().backend.alignment
    }

    /// The most that a block takes beyond its bytes, once those are rounded up to the [alignment](Self::alignment): its
    /// descriptor and its red zones.
    pub fn block_overhead(&self) -> usize {
        self.alignment() + 2 * self.0.table().zone()
    }

    /// Whether a recorder or another [observer](crate::PoolBuilder::observer) hears its events.
    pub fn is_observed(&self) -> bool {
        self.core().is_observed()
    }
}

impl<B: Backend> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("growth", &self.growth())
            .field("limit", &self.limit())
            .field("stats", &self.stats())
            .finish()
    }
}
