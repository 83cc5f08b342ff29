//! Descriptors kept on the host, for memory that the host must not touch.

use super::{Record, Store, Tag};
use std::sync::Arc;

const SEGMENT: usize = 256;

/// Slots in fixed segments, so that a descriptor never moves and growth copies none.
#[derive(Debug, Default)]
pub struct SlabStore {
    /// Not boxes, which would claim sole access to records that owners point at.
    segments: Vec<Arc<[Record<u32>; SEGMENT]>>,
    vacant: Vec<u32>,
}

impl SlabStore {
    /// Whether slot `id` exists and claims to carry `tag`. Safe to ask of any handle.
    #[inline(always)]
    pub fn has(&self, id: u32, tag: Tag) -> bool {
        let segment = self.segments.get(id as usize / SEGMENT);
        segment.is_some_and(|slots| slots[id as usize % SEGMENT].tag.get() == tag.0)
    }

    #[cold]
    fn add_segment(&mut self) -> u32 {
        let first = u32::try_from(self.segments.len() * SEGMENT).expect("blocks are limited");
        self.segments.push(Arc::new(std::array::from_fn(|_| Record::vacant())));
        self.vacant.extend((first + 1..first + SEGMENT as u32).rev());
        first
    }
}

impl Store for SlabStore {
    type Id = u32;
    const HEADER: usize = 0;

    #[inline(always)]
    fn create(&mut self, _start: usize) -> u32 {
        self.vacant.pop().unwrap_or_else(|| self.add_segment())
    }

    #[inline(always)]
    fn destroy(&mut self, id: u32) {
        self.vacant.push(id);
    }

    fn create_apart(&mut self) -> u32 {
        self.create(0)
    }

    fn destroy_apart(&mut self, id: u32) {
        self.destroy(id);
    }

    #[inline(always)]
    fn get(&self, id: u32) -> &Record<u32> {
        &self.segments[id as usize / SEGMENT][id as usize % SEGMENT]
    }

    fn presumed_start(&self, id: u32) -> usize {
        self.get(id).start.get()
    }

    fn heap_bytes(&self) -> usize {
        self.segments.len() * size_of::<[Record<u32>; SEGMENT]>()
            + self.segments.capacity() * size_of::<usize>()
            + self.vacant.capacity() * size_of::<u32>()
    }
}
