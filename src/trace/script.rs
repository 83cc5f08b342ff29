//! Turning a log's pointers, threads and streams into small numbers, so that replaying them needs
//! no hashing.

use super::{Action, Event, TraceError, TraceFault};
use hashbrown::{HashMap, hash_map::Entry};
use std::hash::Hash;

const MAX_THREADS: usize = 64;
const MAX_STREAMS: usize = 256;

/// CUDA's names for the default stream end here, and this is the next.
const PER_THREAD_STREAM: u64 = 2;

/// One call on the pool.
#[derive(Clone, Copy)]
pub struct Step {
    pub line: u64,
    pub slot: usize,
    /// The size to allocate, or `None` to free.
    pub size: Option<usize>,
    pub place: Place,
}

/// Where a call is made: by the log's names, and by our numbers, in which 0 is the caller's own.
#[derive(Clone, Copy)]
pub struct Place {
    pub thread_name: u64,
    pub stream_name: u64,
    pub thread: u16,
    pub stream: u16,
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
    /// Rows of threads past the 64th, or of streams past the 256th. They went to the first one.
    pub reassigned_rows: u64,
}

/// Numbers names as they first appear, up to a limit.
struct Numbers<K>(HashMap<K, u16, ahash::RandomState>);

impl<K: Hash + Eq> Numbers<K> {
    fn of(&mut self, name: K, limit: usize) -> Option<u16> {
        let next = self.0.len();
        match self.0.entry(name) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(new) => (next < limit).then(|| *new.insert(next as u16)),
        }
    }
}

pub struct Script {
    /// The step that allocated each live pointer.
    live: HashMap<u64, Step, ahash::RandomState>,
    vacant: Vec<usize>,
    threads: Numbers<u64>,
    /// By name and, for the per-thread stream, by thread.
    streams: Numbers<(u64, u64)>,
    live_bytes: u128,
    pub peak_live_bytes: u128,
    pub slots: usize,
    pub gaps: Gaps,
    last_line: u64,
}

impl Script {
    pub fn new() -> Self {
        Self {
            live: HashMap::default(),
            vacant: Vec::new(),
            threads: Numbers(HashMap::default()),
            streams: Numbers(HashMap::from_iter([((0, 0), 0)])),
            live_bytes: 0,
            peak_live_bytes: 0,
            slots: 0,
            gaps: Gaps::default(),
            last_line: 0,
        }
    }

    pub fn translate(&mut self, event: &Event, steps: &mut Vec<Step>) -> Result<(), TraceError> {
        let Event { line, action, pointer, size, .. } = *event;
        self.last_line = line;
        // All empty allocations may share the null pointer, and need not be freed.
        let is_empty = pointer == 0 && size == 0;
        if action == Action::Reallocate
            && let Some(made) = self.live.remove(&pointer)
        {
            steps.push(self.free(made));
        }
        match action {
            Action::AllocateFailure => self.gaps.failed_allocations += 1,
            Action::Allocate | Action::Reallocate => {
                let slot = self.vacant.pop().unwrap_or(self.slots);
                self.slots = self.slots.max(slot + 1);
                self.live_bytes += size as u128;
                self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
                let step = Step { line, slot, size: Some(size), place: self.place_of(event) };
                steps.push(step);
                match self.live.entry(pointer) {
                    _ if is_empty => steps.push(self.free(step)),
                    Entry::Vacant(entry) => _ = entry.insert(step),
                    Entry::Occupied(entry) => {
                        let fault = TraceFault::StillLive { pointer, since: entry.get().line };
                        return Err(TraceError { line, fault });
                    }
                }
            }
            Action::Free if is_empty => {}
            Action::Free => match self.live.remove(&pointer) {
                Some(made) => steps.push(Step { place: self.place_of(event), ..self.free(made) }),
                None => self.gaps.unmatched_frees += 1,
            },
        }
        Ok(())
    }

    fn place_of(&mut self, event: &Event) -> Place {
        let (thread_name, stream_name) = (event.thread, event.stream);
        let key = match stream_name {
            ..PER_THREAD_STREAM => (0, 0),
            PER_THREAD_STREAM => (stream_name, thread_name),
            _ => (stream_name, 0),
        };
        let thread = self.threads.of(thread_name, MAX_THREADS);
        let stream = self.streams.of(key, MAX_STREAMS);
        self.gaps.reassigned_rows += u64::from(thread.is_none() || stream.is_none());
        Place { thread_name, stream_name, thread: thread.unwrap_or(0), stream: stream.unwrap_or(0) }
    }

    /// Frees whatever is still live, oldest first, each where it was allocated.
    pub fn finish(&mut self, steps: &mut Vec<Step>) {
        let mut live: Vec<_> = self.live.drain().map(|(_, made)| made).collect();
        live.sort_unstable_by_key(|made| (made.line, made.slot));
        self.gaps.unfreed_allocations = live.len() as u64;
        steps.extend(live.into_iter().map(|made| self.free(made)));
    }

    /// The step that undoes `made`.
    fn free(&mut self, made: Step) -> Step {
        self.vacant.push(made.slot);
        self.live_bytes -= made.size.unwrap_or(0) as u128;
        Step { line: self.last_line, size: None, ..made }
    }
}
