//! The `wgpu::Buffer`s that one scope uses, and places in them.

use crate::{ChunkId, backend::wgpu::Position};
use hashbrown::HashMap;

/// Some bytes of one of a scope's chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub chunk: usize,
    pub start: usize,
    pub size: usize,
}

impl Place {
    pub fn end(self) -> usize {
        self.start + self.size
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.chunk == other.chunk && self.start.max(other.start) < self.end().min(other.end())
    }
}

pub(super) enum Origin {
    Pool(ChunkId),
    /// The user's own. It may lack the usages that staging needs.
    Import,
    /// Made for staging, since the pool had no room.
    Overflow,
}

/// Each is listed once, and named by its index.
#[derive(Default)]
pub(super) struct Chunks {
    list: Vec<(wgpu::Buffer, Origin)>,
    indexes: HashMap<wgpu::Buffer, usize, ahash::RandomState>,
}

impl Chunks {
    pub fn index_of(&mut self, buffer: &wgpu::Buffer, origin: impl FnOnce() -> Origin) -> usize {
        *self.indexes.entry(buffer.clone()).or_insert_with(|| {
            self.list.push((buffer.clone(), origin()));
            self.list.len() - 1
        })
    }

    pub fn id(&self, chunk: usize) -> Option<ChunkId> {
        match &self.list[chunk].1 {
            Origin::Pool(id) => Some(id.clone()),
            Origin::Import | Origin::Overflow => None,
        }
    }

    pub fn is_imported(&self, chunk: usize) -> bool {
        matches!(self.list[chunk].1, Origin::Import)
    }

    pub fn position(&self, place: Place) -> Position<'_> {
        Position { buffer: &self.list[place.chunk].0, offset: place.start as u64 }
    }

    /// `place` is not empty: wgpu would take that for the rest of the chunk.
    pub fn range(&self, place: Place) -> wgpu::BufferBinding<'_> {
        let Position { buffer, offset } = self.position(place);
        wgpu::BufferBinding { buffer, offset, size: wgpu::BufferSize::new(place.size as u64) }
    }
}
