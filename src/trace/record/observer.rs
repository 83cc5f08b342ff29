//! One pool's connection to a recorder.

use super::{Allocated, Happening, Recorder, Segment};
use crate::{
    pool::{BufferKind, Observer, PoolEvent},
    sync::Mutex,
};
use backtrace::Backtrace;
use std::sync::Arc;

/// Above every real address, and low enough that no block's end overflows.
const SPACE_SHIFT: u32 = 53;
const SPACES: u64 = 1 << 10;

pub struct PoolObserver {
    recorder: Recorder,
    /// Keeps its addresses apart from those of the recorder's other pools. `None` if they are unique.
    space: Option<u64>,
}

impl PoolObserver {
    pub fn new(recorder: Recorder, has_unique_addresses: bool) -> Self {
        let mut taken = recorder.0.address_spaces.lock();
        let space = (0..SPACES).find(|&space| !has_unique_addresses && taken.insert(space));
        drop(taken);
        Self { recorder, space }
    }
}

impl Drop for PoolObserver {
    fn drop(&mut self) {
        self.space.inspect(|space| _ = self.recorder.0.address_spaces.lock().remove(space));
    }
}

impl Observer for PoolObserver {
    fn observe(&self, event: PoolEvent<'_>) {
        let is_traced =
            matches!(event, PoolEvent::Allocated { .. }) && self.recorder.takes_backtraces();
        let backtrace = is_traced.then(Backtrace::new_unresolved);
        let recorded = |address: u64| address | self.space.unwrap_or(0) << SPACE_SHIFT;
        let recording = &mut *self.recorder.0.recording.lock();
        let live = |address| recording.history().now.live.get(&recorded(address)).cloned();
        let segment =
            |address, size, is_range| Segment { address: recorded(address), size, is_range };
        match event {
            PoolEvent::Opened { .. } | PoolEvent::GraphPoolReleased { .. } => {}
            PoolEvent::Allocated { address, size, stream, label, site, kind } => {
                if let (BufferKind::Growable { .. }, Some(block)) = (kind, live(address)) {
                    recording.add(Happening::Free(block));
                }
                if size == 0 {
                    return;
                }
                let (address, label) = (recorded(address), Mutex::new(label.cloned()));
                let block = Allocated { address, size, stream, label, site, backtrace };
                recording.add(Happening::Allocate(Arc::new(block)));
            }
            PoolEvent::Labelled { address, label } => {
                if let Some(block) = live(address) {
                    recording.relabel(&block, label);
                }
            }
            PoolEvent::Freed { address } => {
                if let Some(block) = live(address) {
                    recording.add(Happening::Free(block));
                }
            }
            PoolEvent::Refused { size, device_free } => {
                recording.add(Happening::Failure { size, device_free: device_free.unwrap_or(0) });
            }
            PoolEvent::Took { address, size, is_range } => {
                recording.add(Happening::Take(segment(address, size, is_range)));
            }
            PoolEvent::Returned { address, size, is_range } => {
                recording.add(Happening::Return(segment(address, size, is_range)));
            }
            PoolEvent::Closed => recording.close(),
        }
    }
}
