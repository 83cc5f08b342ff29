//! The latest events of a pool, with its state before the first of them and after the last.

use crate::{block::Site, sync::Mutex};
use backtrace::Backtrace;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

/// A buffer, from its allocation to its free.
pub struct Allocated {
    pub address: u64,
    pub size: usize,
    pub stream: u64,
    /// It can be set later on.
    pub label: Mutex<Option<Arc<str>>>,
    pub site: Site,
    pub backtrace: Option<Backtrace>,
}

impl Allocated {
    pub fn label(&self) -> Option<Arc<str>> {
        self.label.lock().clone()
    }
}

/// A chunk, or mapped pages of a range.
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: u64,
    pub size: usize,
    pub is_range: bool,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.address + self.size as u64
    }
}

#[derive(Clone)]
pub enum Happening {
    Allocate(Arc<Allocated>),
    Free(Arc<Allocated>),
    Failure { size: usize, device_free: usize },
    Take(Segment),
    Return(Segment),
}

#[derive(Clone)]
pub struct Entry {
    /// Since the Unix epoch.
    pub time: Duration,
    pub thread: u64,
    pub happening: Happening,
}

impl Entry {
    pub fn now(happening: Happening) -> Self {
        let (time, thread) = time_and_thread();
        Self { time, thread, happening }
    }
}

/// Threads are numbered from 1, and the number can be read while the thread ends.
pub fn time_and_thread() -> (Duration, u64) {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
    (UNIX_EPOCH.elapsed().unwrap_or_default(), NUMBER.try_with(|number| *number).unwrap_or(0))
}

/// Both by address.
#[derive(Default)]
pub struct Layout {
    pub live: BTreeMap<u64, Arc<Allocated>>,
    /// Pages of a range that touch are one segment.
    segments: BTreeMap<u64, Segment>,
}

impl Layout {
    fn apply(&mut self, happening: &Happening) {
        match *happening {
            Happening::Allocate(ref block) => {
                _ = self.live.insert(block.address, Arc::clone(block))
            }
            Happening::Free(ref block) => _ = self.live.remove(&block.address),
            Happening::Failure { .. } => {}
            Happening::Take(mut new) => {
                let joins = |other: &Segment| new.is_range && other.is_range;
                let right = self.segments.get(&new.end()).copied().filter(joins);
                let left = self.around(new.address.wrapping_sub(1)).filter(joins);
                for other in right.into_iter().chain(left) {
                    self.segments.remove(&other.address);
                    (new.address, new.size) =
                        (new.address.min(other.address), new.size + other.size);
                }
                self.segments.insert(new.address, new);
            }
            Happening::Return(gone) => {
                let Some(whole) = self.around(gone.address) else { return };
                self.segments.remove(&whole.address);
                for (address, end) in [(whole.address, gone.address), (gone.end(), whole.end())] {
                    if address < end {
                        self.segments.insert(
                            address,
                            Segment { address, size: (end - address) as usize, ..whole },
                        );
                    }
                }
            }
        }
    }

    fn around(&self, address: u64) -> Option<Segment> {
        let (_, &segment) = self.segments.range(..=address).next_back()?;
        (address < segment.end()).then_some(segment)
    }

    /// Each with its live blocks. Memory that has no addresses gets a segment for each block.
    pub fn segments(&self) -> Vec<(Segment, Vec<&Allocated>)> {
        let span = |segment: Segment| (segment.address, segment.end());
        let mut all: BTreeMap<_, _> =
            self.segments.values().map(|&it| (span(it), (it, Vec::new()))).collect();
        let mut end = 0;
        for block in self.live.values() {
            let own = Segment { address: block.address, size: block.size, is_range: false };
            // Only two pools of a backend whose addresses repeat between devices can overlap.
            if own.address >= end {
                end = own.end();
                let segment = self.around(own.address).filter(|it| it.end() >= end).unwrap_or(own);
                all.entry(span(segment)).or_insert((segment, Vec::new())).1.push(&**block);
            }
        }
        all.into_values().collect()
    }
}

#[derive(Default)]
pub struct History {
    pub before: Layout,
    pub ring: VecDeque<Entry>,
    pub now: Layout,
    pub capacity: usize,
}

impl History {
    /// About how many records an export has.
    pub fn len(&self) -> usize {
        self.ring.len() + self.before.live.len()
    }

    /// An allocation for each buffer that is live now.
    pub fn live_entries(&self) -> impl Iterator<Item = Entry> {
        let (time, thread) = time_and_thread();
        let happenings = self.now.live.values().cloned().map(Happening::Allocate);
        happenings.map(move |happening| Entry { time, thread, happening })
    }

    pub fn push(&mut self, entry: Entry) {
        self.now.apply(&entry.happening);
        self.ring.push_back(entry);
        if self.ring.len() > self.capacity
            && let Some(oldest) = self.ring.pop_front()
        {
            self.before.apply(&oldest.happening);
        }
    }
}
