//! Descriptors kept in CPU memory, just before their payloads.

use super::{Record, Store};
use std::ptr;

/// An id is the block's own address.
#[derive(Debug)]
pub struct InlineStore(());

impl InlineStore {
    /// # Safety
    ///
    /// Every id given to the store must be the start of a block: a multiple of 64, with 64 bytes of
    /// readable and writable memory whose provenance is exposed and that nothing else uses.
    ///
    /// The arena keeps to that if its chunks are such memory and it is given only live handles. It
    /// makes ids inside its chunks, and follows a link only after the link's guard has held.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Store for InlineStore {
    type Id = usize;
    const HEADER: usize = size_of::<Record<usize>>();

    #[inline(always)]
    fn create(&mut self, start: usize) -> usize {
        start
    }

    #[inline(always)]
    fn destroy(&mut self, _id: usize) {}

    #[inline(always)]
    fn get(&self, id: usize) -> &Record<usize> {
        // SAFETY: `id` is a block's start (see `new`), and any bits are a valid record. A new one is
        // written whole before it is read.
        unsafe { &*ptr::with_exposed_provenance(id) }
    }

    fn presumed_start(&self, id: usize) -> usize {
        id
    }

    fn heap_bytes(&self) -> usize {
        0
    }
}
