//! Keeping a request out of given chunks.

use super::state::Backing;
use crate::backend::Backend;
use std::{
    ptr,
    sync::{Arc, Weak},
};

/// Names one chunk of one pool, and never a later one. It does not keep the memory.
#[derive(Clone)]
pub(crate) struct ChunkId(Weak<dyn Send + Sync>);

impl ChunkId {
    pub(super) fn names<B: Backend>(&self, chunk: &Backing<B>) -> bool {
        ptr::addr_eq(self.0.as_ptr(), Arc::as_ptr(&chunk.region))
    }
}

#[cfg(feature = "wgpu")]
impl<B: Backend> super::Allocation<B> {
    pub(crate) fn chunk_id(&self) -> Option<ChunkId> {
        self.has_block().then(|| {
            let state = self.home().pool.core().state.lock();
            let region = Arc::downgrade(&state.heap.chunk(self.block.tag.chunk()).data.region);
            ChunkId(region)
        })
    }
}

#[cfg(feature = "wgpu")]
impl super::Pool<crate::backend::Wgpu> {
    /// A plan has one region, and so could not keep anything apart.
    pub(crate) fn avoiding(&self, chunks: impl IntoIterator<Item = ChunkId>) -> Self {
        self.unplanned().with_terms(|terms| {
            terms.apart.extend(chunks);
            terms.apart.retain(|chunk| chunk.0.strong_count() > 0);
        })
    }
}
