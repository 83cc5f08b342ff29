//! The hook through which a pool's events are recorded.

#![cfg_attr(not(feature = "trace"), allow(dead_code))]

use super::{allocation::Allocation, core::Core, notes::Note, streams::Lane};
use crate::{
    backend::{Backend, Properties, StoreChoice},
    block::{Site, Tag},
};
use std::sync::Arc;

/// A buffer's events come in order with those of others at its addresses, and lie between the taking
/// and the returning of its memory. Empty buffers have none.
pub(crate) enum PoolEvent<'a> {
    /// The pool's first event. `has_range_growth` is false if it grows by chunks.
    Opened {
        backend: Properties,
        is_host_memory: bool,
        has_range_growth: bool,
    },
    /// `stream` is 0 for the pool's first, and never 1 or 2, which mean something to CUDA.
    Allocated {
        address: u64,
        size: usize,
        stream: u64,
        label: Option<&'a Arc<str>>,
        site: Site,
        kind: BufferKind,
    },
    Labelled {
        address: u64,
        label: &'a Arc<str>,
    },
    Freed {
        address: u64,
    },
    /// The graph pool and its graphs are dropped, so its free blocks can serve other requests.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    GraphPoolReleased {
        graph_pool: u64,
    },
    Refused {
        size: usize,
        device_free: Option<usize>,
        label: Option<&'a Arc<str>>,
        site: Site,
    },
    /// These two are for memory that has addresses, and may come under the growth lock.
    Took {
        address: u64,
        size: usize,
        is_range: bool,
    },
    Returned {
        address: u64,
        size: usize,
        is_range: bool,
    },
    /// The last `Pool` value has gone.
    Closed,
}

/// How a buffer takes its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferKind {
    Plain,
    /// A growable buffer of at most `capacity` bytes. Each resize is one more `Allocated` at the same
    /// address, with no `Freed` between them, and its size may be 0.
    Growable {
        capacity: usize,
    },
    /// From the graph pool with this number, which is never 0.
    InGraphPool(u64),
}

/// Reports the release of a graph pool when it is dropped.
#[cfg(feature = "cuda")]
#[derive(Debug)]
pub(crate) struct GraphPoolGuard<B: Backend>(pub super::Pool<B>);

#[cfg(feature = "cuda")]
impl<B: Backend> Drop for GraphPoolGuard<B> {
    fn drop(&mut self) {
        if let BufferKind::InGraphPool(graph_pool) = self.0.lane.buffer_kind() {
            self.0.core().observe(|| PoolEvent::GraphPoolReleased { graph_pool });
        }
    }
}

impl<B: Backend> Lane<B> {
    pub fn buffer_kind(&self) -> BufferKind {
        if self.is_private() {
            BufferKind::InGraphPool(self.index as u64 + 1)
        } else {
            BufferKind::Plain
        }
    }
}

/// It does not call the pool.
pub(crate) trait Observer: Send + Sync {
    fn observe(&self, event: PoolEvent<'_>);
}

/// Offsets repeat between chunks, so those get a tebibyte each.
pub(crate) fn unique_address<B: Backend>(tag: Tag, address: usize) -> u64 {
    let space = if B::Memory::HAS_ADDRESSES { 0 } else { tag.chunk() as u64 + 1 };
    (space << 40) + address as u64
}

impl<B: Backend> Core<B> {
    #[inline]
    pub fn observe<'a>(&self, event: impl FnOnce() -> PoolEvent<'a>) {
        if let Some(observer) = &self.source.observer {
            observer.observe(event());
        }
    }

    #[inline]
    pub fn is_observed(&self) -> bool {
        self.source.observer.is_some()
    }

    /// Tells the observer of a noted block as it is now.
    pub fn observe_allocation(&self, block: &Allocation<B>) {
        self.observe_allocation_as(block, block.home().buffer_kind());
    }

    pub fn observe_allocation_as(&self, block: &Allocation<B>, kind: BufferKind) {
        if !self.is_observed() {
            return;
        }
        let state = self.state.lock();
        let Some(Note { label, site, bytes: size, address, .. }) = state.notes.get(&block.block.id)
        else {
            return;
        };
        let (label, site, size, address) = (label.clone(), *site, *size, *address);
        drop(state);
        if size == 0 && !matches!(kind, BufferKind::Growable { .. }) {
            return;
        }
        let stream = self.stream_name(block.home());
        let address = unique_address::<B>(block.block.tag, address);
        self.observe(|| PoolEvent::Allocated {
            address,
            size,
            stream,
            label: label.as_ref(),
            site,
            kind,
        });
    }

    pub fn stream_name(&self, lane: &Lane<B>) -> u64 {
        match lane.stream_id {
            id if Ok(id) == self.source.backend.stream_id(&self.source.backend.home_stream()) => 0,
            // The viewer reads numbers as floats.
            id => (id ^ id >> 15 & 1 << 48) % (1 << 49) + 3,
        }
    }

    pub fn observe_free(&self, tag: Tag, address: usize) {
        self.observe(|| PoolEvent::Freed { address: unique_address::<B>(tag, address) });
    }
}
