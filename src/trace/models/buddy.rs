//! The textbook buddy allocator, which ignores streams.

use super::{Model, Size};
use std::collections::{BTreeMap, BTreeSet};

const LEAST_BLOCK: Size = 256;
const LEAST_CHUNK: Size = 2 << 20;

pub struct Buddy {
    limit: Size,
    reserved: Size,
    /// Sizes by address. A chunk is aligned to its size.
    chunks: BTreeMap<Size, Size>,
    live: BTreeMap<Size, Size>,
    /// Sizes and addresses.
    free: BTreeSet<(Size, Size)>,
    next_address: Size,
}

impl Buddy {
    pub fn new(limit: Size) -> Self {
        let (chunks, live, free) = Default::default();
        Self { limit, reserved: 0, chunks, live, free, next_address: 0 }
    }

    fn add_chunk(&mut self, size: Size) -> Option<(Size, Size)> {
        if self.reserved + size > self.limit {
            self.chunks.retain(|&start, &mut size| !self.free.remove(&(size, start)));
            self.reserved = self.chunks.values().sum();
        }
        (self.reserved + size <= self.limit).then(|| {
            let start = self.next_address.next_multiple_of(size);
            (self.next_address, self.reserved) = (start + size, self.reserved + size);
            self.chunks.insert(start, size);
            (size, start)
        })
    }
}

impl Model for Buddy {
    fn alloc(&mut self, size: Size, _stream: u16) -> Option<Size> {
        let wanted = size.max(LEAST_BLOCK).next_power_of_two();
        let found = self.free.range((wanted, 0)..).next().copied();
        let (mut size, start) = found.or_else(|| self.add_chunk(wanted.max(LEAST_CHUNK)))?;
        self.free.remove(&(size, start));
        while size > wanted {
            size /= 2;
            self.free.insert((size, start + size));
        }
        self.live.insert(start, size);
        Some(start)
    }

    fn free(&mut self, mut start: Size) {
        let mut size = self.live.remove(&start).expect("the block is live");
        let (_, &chunk) = self.chunks.range(..=start).next_back().expect("it is in a chunk");
        while size < chunk && self.free.remove(&(size, start ^ size)) {
            (start, size) = (start & !size, 2 * size);
        }
        self.free.insert((size, start));
    }

    fn reserved(&self) -> Size {
        self.reserved
    }
}
