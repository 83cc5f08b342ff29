//! Freed, poisoned blocks that are kept for a while, to see if anything still writes to them.

use super::patterns::{BufferInfo, Checker, FREED};
use crate::{
    alloc::{Allocation, Core, admin},
    backend::{Backend, BackendError},
    error::{Misuse, MisuseKind},
    sync::{Mutex, MutexGuard},
};
use std::collections::VecDeque;

/// The pool empties it when its last handle goes, so that its blocks cannot keep the pool for good.
pub struct Quarantine<B: Backend> {
    blocks: Mutex<Blocks<B>>,
    /// The size of a red zone.
    zone: usize,
    runs_callbacks: bool,
}

pub struct Blocks<B: Backend> {
    /// Each with its block's size, oldest first.
    queue: VecDeque<(Allocation<B>, BufferInfo, usize)>,
    bytes: usize,
}

impl<B: Backend> Quarantine<B> {
    pub fn new(zone: usize, runs_callbacks: bool) -> Self {
        Self {
            blocks: Mutex::new(Blocks { queue: VecDeque::new(), bytes: 0 }),
            zone,
            runs_callbacks,
        }
    }

    /// Takes a block and says how many bytes it holds then. It hands the block back if the pool is closed or the
    /// descriptor is damaged.
    ///
    /// # Safety
    ///
    /// The buffer lies in the block and has been filled with `FREED`, and its red zones have been filled.
    pub unsafe fn put(
        &self,
        mut block: Allocation<B>,
        info: BufferInfo,
    ) -> Result<usize, Allocation<B>> {
        let mut blocks = self.blocks.lock();
        let Some(size) = block.enter_quarantine() else { return Err(block) };
        blocks.queue.push_back((block, info, size));
        blocks.bytes += size;
        Ok(blocks.bytes)
    }

    fn check(
        &self,
        block: &Allocation<B>,
        info: &BufferInfo,
    ) -> Result<Option<Misuse>, BackendError> {
        // SAFETY: `put` demands that the buffer and its zones have been filled.
        let checker = unsafe { Checker::new(block, info) };
        match checker.find_change(info.payload.clone(), FREED, MisuseKind::WriteAfterFree)? {
            None => checker.check_zones(self.zone),
            found => Ok(found),
        }
    }

    /// The first stray write into any of its blocks.
    pub fn check_all(&self) -> Result<Option<Misuse>, BackendError> {
        let mut blocks = self.blocks.lock();
        let mut queue = std::mem::take(&mut blocks.queue);
        let check =
            || queue.iter().find_map(|(block, info, _)| self.check(block, info).transpose());
        let (mut blocks, found) = self.reading(blocks, check);
        queue.append(&mut blocks.queue);
        blocks.queue = queue;
        found.transpose()
    }

    /// Runs `read` on blocks that have left the queue. The lock stays held, so that a thread that is short of memory does
    /// not miss them, unless a callback of the backend might need it.
    fn reading<'a, T>(
        &'a self,
        locked: MutexGuard<'a, Blocks<B>>,
        read: impl FnOnce() -> T,
    ) -> (MutexGuard<'a, Blocks<B>>, T) {
        let locked = Some(locked).filter(|_| !self.runs_callbacks);
        let found = read();
        (locked.unwrap_or_else(|| self.blocks.lock()), found)
    }

    /// Verifies and frees the oldest blocks until at most `keep` bytes are left, and says whether it freed any.
    /// `wait` first lets the stray writes arrive that are to be found. A block that has one goes to `retire`.
    pub fn release(
        &self,
        core: &Core<B>,
        keep: usize,
        wait: impl FnOnce() -> Result<(), BackendError>,
        retire: impl Fn(Allocation<B>, &Misuse),
    ) -> bool {
        // Only blocks that are there now: the wait does not cover writes to later ones.
        let present = self.blocks.lock().queue.len();
        let synchronized = if present > 0 { wait() } else { Ok(()) };
        // A capture forbids the wait. The blocks can stay, unless the pool is closing.
        if synchronized == Err(BackendError::Capturing) && !admin::is_closed(core) {
            return false;
        }
        let mut has_released = false;
        for _ in 0..present {
            let mut blocks = self.blocks.lock();
            let oldest = (blocks.bytes > keep).then(|| blocks.queue.pop_front());
            let Some((mut block, info, size)) = oldest.flatten() else { break };
            blocks.bytes -= size;
            let check = || synchronized.clone().and_then(|()| self.check(&block, &info));
            let (blocks, found) = self.reading(blocks, check);
            block.leave_quarantine(size);
            let failure = if matches!(found, Ok(Some(_))) { None } else { block.free_block() };
            drop(blocks);
            match found {
                Ok(Some(misuse)) => retire(block, &misuse),
                found => {
                    found.err().or(failure).iter().for_each(|error| core.check_for_loss(error))
                }
            }
            core.report();
            has_released = true;
        }
        has_released
    }

    pub fn lock_for_fork(&self) -> MutexGuard<'_, Blocks<B>> {
        self.blocks.lock()
    }
}
