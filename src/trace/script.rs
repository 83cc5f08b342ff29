//! Turning a log's pointers into small slot numbers, so that replaying them needs no hashing.

use super::{Action, Event, LogError, LogFault};
use hashbrown::{HashMap, hash_map::Entry};

/// One call on the pool.
#[derive(Clone, Copy)]
pub struct Step {
    pub line: u64,
    pub slot: usize,
    /// The size to allocate, or `None` to free.
    pub size: Option<usize>,
}

/// What a log left open, and how the replay dealt with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gaps {
    /// Frees of pointers that the log had not allocated. They were skipped.
    pub unmatched_frees: u64,
    /// `allocate failure` rows. They were skipped.
    pub failed_allocations: u64,
    /// Allocations that the log never freed. They were freed at its end.
    pub unfreed_allocations: u64,
}

#[derive(Default)]
pub struct Script {
    /// Each live pointer's slot, and the line that allocated it.
    live: HashMap<u64, (usize, u64), ahash::RandomState>,
    vacant: Vec<usize>,
    pub slots: usize,
    pub gaps: Gaps,
    last_line: u64,
}

impl Script {
    pub fn translate(&mut self, event: Event, steps: &mut Vec<Step>) -> Result<(), LogError> {
        let Event { line, action, pointer, size } = event;
        self.last_line = line;
        // All empty allocations may share the null pointer, and need not be freed.
        let is_empty = pointer == 0 && size == 0;
        match action {
            Action::AllocateFailure => self.gaps.failed_allocations += 1,
            Action::Allocate => {
                let slot = self.vacant.pop().unwrap_or(self.slots);
                self.slots = self.slots.max(slot + 1);
                steps.push(Step { line, slot, size: Some(size) });
                match self.live.entry(pointer) {
                    _ if is_empty => self.free(slot, steps),
                    Entry::Vacant(entry) => _ = entry.insert((slot, line)),
                    Entry::Occupied(entry) => {
                        let fault = LogFault::StillLive { pointer, since: entry.get().1 };
                        return Err(LogError { line, fault });
                    }
                }
            }
            Action::Free if is_empty => {}
            Action::Free => match self.live.remove(&pointer) {
                Some((slot, _)) => self.free(slot, steps),
                None => self.gaps.unmatched_frees += 1,
            },
        }
        Ok(())
    }

    /// Frees whatever is still live, oldest first.
    pub fn finish(&mut self, steps: &mut Vec<Step>) {
        let mut live: Vec<_> = self.live.drain().map(|(_, (slot, line))| (line, slot)).collect();
        live.sort_unstable();
        self.gaps.unfreed_allocations = live.len() as u64;
        live.into_iter().for_each(|(_, slot)| self.free(slot, steps));
    }

    fn free(&mut self, slot: usize, steps: &mut Vec<Step>) {
        self.vacant.push(slot);
        steps.push(Step { line: self.last_line, slot, size: None });
    }
}
