//! The end of a pool: all its memory goes back to the backend.

use super::{core::Core, state::Backing};
use crate::backend::Backend;

impl<B: Backend> Drop for Core<B> {
    /// No buffer is left. This reads no descriptor, so damaged chunks go back too.
    fn drop(&mut self) {
        let state = self.state.lock();
        let backend = &self.source.backend;
        let mut fences = state.fenced.iter().flat_map(|block| &block.fences);
        let mut lanes = state.lanes.iter().flatten();
        let mut is_idle = || {
            !state.has_unordered_work
                && lanes.all(|entry| self.source.drain(&entry.lane.stream).is_ok())
                && fences.all(|(_, fence)| backend.wait(fence).is_ok())
        };
        // Leaking is the only safe answer if the device might still be at work.
        if state.failure.is_some() || (state.reserved.now() > 0 && !is_idle()) {
            return;
        }

        for (_, chunk) in state.heap.chunks() {
            let Backing { region, mappings, .. } = &chunk.data;
            // SAFETY: nothing can use the memory any more, and the device's work has ended. A range
            // is unmapped as it was mapped, and released only if all of that succeeded.
            _ = unsafe {
                match mappings {
                    None => self.source.release(region),
                    Some(mappings) => mappings
                        .all()
                        .try_for_each(|it| {
                            self.source.unmap(region, it.start - region.address, it.len())
                        })
                        .and_then(|()| backend.release_range(region)),
                }
            };
        }
    }
}
