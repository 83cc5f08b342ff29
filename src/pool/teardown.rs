//! The end of a pool: all its memory goes back to the backend.

use super::{core::Core, state::Backing};
use crate::{
    backend::{Backend, BackendError},
    sync::drop_on_thread,
};

/// No buffer and no handle is left. A capture may keep the memory from going back, and a thread
/// then finishes the job once the capture has ended.
pub(super) fn tear_down<B: Backend>(core: Box<Core<B>>) {
    // SAFETY: the core is ours alone, and is dropped as soon as this gives true.
    let is_done = |core: &Core<B>| unsafe { core.try_to_return_all() };
    if !is_done(&core) {
        drop_on_thread(core, move |core| is_done(core));
    }
}

impl<B: Backend> Core<B> {
    /// False if it has to be tried again later. It reads no descriptor, so damaged chunks go back too.
    ///
    /// # Safety
    ///
    /// The pool has no buffers, and is only dropped once this has given true.
    unsafe fn try_to_return_all(&self) -> bool {
        let (state, backend) = (self.state.lock(), &self.source.backend);
        // Leaking is the only safe answer if the device might still be at work.
        if state.failure.is_some() || (state.has_unordered_work && state.reserved.now() > 0) {
            return true;
        }
        if state.reserved.now() > 0 {
            let mut lanes = state.lanes.iter().flatten();
            if lanes.clone().any(|entry| backend.may_release(&entry.lane.stream) == Ok(false)) {
                return false;
            }
            let mut fences = state.fenced.iter().flat_map(|block| &block.fences);
            let drained = lanes.try_for_each(|entry| self.source.drain(&entry.lane.stream));
            if let Err(error) =
                drained.and_then(|()| fences.try_for_each(|(_, it)| backend.wait(it)))
            {
                return error != BackendError::Capturing;
            }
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
        true
    }
}
