//! Looking into a pool: its figures, its blocks and its invariants.

use super::{Pool, Stats};
use crate::{
    backend::Backend,
    block::{Corruption, Descriptor},
};

impl<B: Backend> Pool<B> {
    /// The pool's figures now.
    pub fn stats(&self) -> Stats {
        self.backend().free_released(false);
        let mut state = self.core().state.lock();
        let backend_calls = self.core().source.calls();
        let mut stats =
            Stats { backend_calls, ..state.frozen(|state, cached| state.stats(cached)) };
        state.each_cache(|cache, _| stats.metadata_bytes += cache.metadata_bytes());
        stats
    }

    #[cfg(feature = "trace")]
    pub(crate) fn reserved_bytes(&self) -> usize {
        self.core().state.lock().reserved.now()
    }

    #[cfg(feature = "trace")]
    pub(crate) fn is_recorded(&self) -> bool {
        self.core().is_observed()
    }

    /// Starts the peaks in [`Stats`] again from the present figures.
    pub fn reset_peaks(&self) {
        let mut state = self.core().state.lock();
        state.frozen(|_, _| ());
        state.load.live.reset_peak();
        state.load.requested.reset_peak();
        state.reserved.reset_peak();
    }

    /// The descriptor of every block, chunk by chunk and from left to right.
    ///
    /// What lies between damaged descriptors shows as one [`Invalid`](crate::BlockKind::Invalid)
    /// block. Other threads wait while this walks.
    pub fn blocks(&self) -> Vec<Descriptor> {
        self.core().state.lock().frozen(|state, _| state.heap.descriptors())
    }

    /// Verifies every guard, link, bin and counter. Other threads wait while this walks.
    ///
    /// Newly found damage goes to the [handler](super::PoolBuilder::on_corruption), and its blocks are out
    /// of use from then on. The first damage that was ever found is returned every time. A live or
    /// cached block between two damaged ones is out of reach, and is verified when it is next used.
    pub fn check(&self) -> Result<(), Corruption> {
        let mut state = self.core().state.lock();
        state.frozen_mut(|state, _| state.heap.condemn_damaged());
        let verdict = state.check();
        self.core().report_damage(state);
        verdict
    }
}
