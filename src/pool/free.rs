//! The slow path of a free: huge blocks, and those that other streams have used.

use super::{Error, core::Core, state::Held, streams::Lane};
use crate::{
    backend::{Backend, BackendError},
    block::{BlockKind, BlockState},
};

/// The ends of a block's uses off its home stream, or why they are not known.
pub(super) type Uses<B> = Result<Vec<(u64, <B as Backend>::Fence)>, BackendError>;

impl<B: Backend> Core<B> {
    /// Frees a block of any kind past the thread's cache, and says what went wrong.
    #[cold]
    pub fn free(&self, home: &Lane<B>, block: Held<B>, uses: Uses<B>) -> Result<(), Error> {
        let failure = self.free_silently(home, block, uses);
        failure.as_ref().inspect(|error| self.notice(error));
        let state = self.state.lock();
        let damage = state.heap.damage_of(block.id).or(self.report_damage(state));
        failure.map(Error::from).or(damage.map(Error::from)).map_or(Ok(()), Err)
    }

    /// The same, but it calls no user code, and leaves damage for the next report.
    pub fn free_silently(
        &self,
        home: &Lane<B>,
        block: Held<B>,
        uses: Uses<B>,
    ) -> Option<BackendError> {
        let Held { id, tag, .. } = block;
        // Within a capture a fence can be waited for, but never asked about.
        let uses = match uses {
            Ok(fences) if home.is_private() => {
                self.source.follow_all(&home.stream, &fences).map(|()| Vec::new())
            }
            uses => uses,
        };
        let bypass_from = home.pool.thread_settings().bypass_from();
        let (local, mut state) = (home.pool.local(), self.state.lock());
        local.inspect(|local| local.settle(&mut state));

        match uses {
            Err(error) => {
                state.has_unordered_work = true;
                _ = state.heap.set_state(id, tag, BlockState::Quarantined);
                return Some(error);
            }
            Ok(fences) if fences.is_empty() && !tag.is(BlockKind::Huge) => {
                _ = state.free(home.index, id, tag)
            }
            Ok(fences) => {
                drop(state);
                // SAFETY: the block is still live. If its descriptor is damaged, it goes nowhere.
                let requested = unsafe { block.record() }.unverified_requested();
                let returns = tag.is(BlockKind::Huge)
                    && (self.config.checks.isolate
                        || requested >= bypass_from.min(self.config.huge_threshold));
                self.free_behind(home, (id, tag), fences, returns);
            }
        }
        None
    }
}
