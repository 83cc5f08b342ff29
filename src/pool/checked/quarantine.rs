//! Freed, poisoned blocks that are kept for a while, to see if anything still writes to them.

use super::{
    Misuse, MisuseKind,
    probe::{FREED, Probe},
};
use crate::{
    backend::{Backend, BackendError},
    block::BlockState,
    pool::{core::Core, state::Held},
};
use std::{collections::VecDeque, sync::Arc};

/// With their blocks' sizes, oldest first. Each block counts as a holder of its lane, but not of the
/// pool, which empties this when its last handle goes.
pub(in crate::pool) struct Quarantine<B: Backend>(VecDeque<(Probe<B>, usize)>);

impl<B: Backend> Default for Quarantine<B> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<B: Backend> Quarantine<B> {
    pub(super) fn probes(&self) -> impl Iterator<Item = &Probe<B>> {
        self.0.iter().map(|(probe, _)| probe)
    }
}

impl<B: Backend> Core<B> {
    /// Hands the block back if the pool is closed or the descriptor is damaged.
    pub(super) fn put_in_quarantine(&self, mut probe: Probe<B>) -> Result<(), Probe<B>> {
        let (Held { id, tag, .. }, local) = (probe.block.block, probe.block.home().pool.local());
        let mut quarantine = self.quarantine.lock();
        let mut state = self.state.lock();
        local.inspect(|local| local.settle(&mut state));
        let body = match state.is_closed {
            true => None,
            false => state.heap.set_state(id, tag, BlockState::Poisoned).ok(),
        };
        let Some(body) = body else { return Err(probe) };
        state.load.sub(body.size, body.requested);
        state.quarantined_bytes += body.size;
        probe.block.home().count_holder(1);
        probe.block.block.tag = body.tag;
        let is_over = state.quarantined_bytes > self.config.checks.quarantine;
        drop(state);
        quarantine.0.push_back((probe, body.size));
        drop(quarantine);
        // By half, since each release waits for the device.
        _ = is_over && self.release_quarantine(self.config.checks.quarantine / 2);
        Ok(())
    }

    pub(super) fn check_quarantined(
        &self,
        probe: &Probe<B>,
    ) -> Result<Option<Misuse>, BackendError> {
        match probe.find_change(probe.payload.clone(), FREED, MisuseKind::WriteAfterFree)? {
            None => probe.check_zones(self.zone()),
            found => Ok(found),
        }
    }

    /// Verifies and frees the oldest blocks until at most `keep` bytes are left. False if none was
    /// freed. The caller holds no lock.
    ///
    /// It waits only for the pool's own streams. A wait for the whole device would invalidate any capture
    /// that the pool does not know of.
    pub fn release_quarantine(&self, keep: usize) -> bool {
        self.release_quarantine_after(keep, || {
            let lanes = Vec::from_iter(
                self.state.lock().lanes.iter().flatten().map(|it| Arc::clone(&it.lane)),
            );
            lanes.iter().try_for_each(|lane| {
                match self.source.backend.may_release(&lane.stream)? {
                    true => self.source.drain(&lane.stream),
                    false => Err(BackendError::Capturing),
                }
            })
        })
    }

    /// The same after `wait`, which lets the stray writes arrive that are to be found.
    pub fn release_quarantine_after(
        &self,
        keep: usize,
        wait: impl FnOnce() -> Result<(), BackendError>,
    ) -> bool {
        if !self.config.checks.poison {
            return false;
        }
        let mut has_released = false;
        // Only blocks that are there now: the wait does not cover writes to later ones.
        let present = self.quarantine.lock().0.len();
        let synchronized = if present > 0 { wait() } else { Ok(()) };
        // A capture forbids the wait. The blocks can stay, unless the pool is closing.
        if synchronized == Err(BackendError::Capturing) && !self.state.lock().is_closed {
            return false;
        }
        for _ in 0..present {
            let mut quarantine = self.quarantine.lock();
            let has_too_much = self.state.lock().quarantined_bytes > keep;
            let Some((mut probe, size)) = has_too_much.then(|| quarantine.0.pop_front()).flatten()
            else {
                break;
            };
            let found = synchronized.clone().and_then(|()| self.check_quarantined(&probe));
            // Under the lock, so that a thread that is short of memory does not miss the block.
            let is_intact = self.revive(&mut probe, size);
            let (home, block) = (probe.block.home(), probe.block.block);
            if is_intact && !matches!(found, Ok(Some(_))) {
                self.free_silently(home, block, self.source.backend.fences_of(&probe.block.usage));
            }
            drop(quarantine);
            match found {
                Ok(Some(misuse)) => self.retire(&probe, &misuse),
                Ok(None) => {}
                Err(error) => self.notice(&error),
            }
            drop(std::mem::take(&mut probe.block.usage));
            let state = self.state.lock();
            probe.block.home().count_holder(-1);
            self.report_damage(state);
            has_released = true;
        }
        has_released
    }

    /// Counts a block as live again, for the ordinary way of freeing it. False if it is damaged.
    fn revive(&self, probe: &mut Probe<B>, size: usize) -> bool {
        let (Held { id, tag, .. }, mut state) = (probe.block.block, self.state.lock());
        state.quarantined_bytes -= size;
        match state.heap.set_state(id, tag, BlockState::Live) {
            Ok(body) => {
                state.load.restore(body.size, body.requested);
                probe.block.block.tag = body.tag;
                true
            }
            Err(_) => {
                state.lost_bytes += size;
                false
            }
        }
    }

    /// Takes a live block that something has strayed into out of use for good.
    pub(super) fn retire(&self, probe: &Probe<B>, misuse: &Misuse) {
        let Held { id, tag, .. } = probe.block.block;
        // The pool's end will not know of the block's uses.
        let has_ended = self.source.backend.synchronize().is_ok();
        let mut state = self.state.lock();
        state.has_unordered_work |= !has_ended;
        _ = state.heap.set_state(id, tag, BlockState::Quarantined);
        drop(state);
        self.report_misuse(misuse);
    }
}
