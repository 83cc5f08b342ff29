//! PyTorch's caching allocator, with and without expandable segments. `docs/replay.md` has the rules.

use super::{Model, Size};
use std::collections::{BTreeMap, BTreeSet};

const MIB: Size = 1 << 20;
const ROUNDING: Size = 512;

/// A stream, and whether this is its pool for small blocks. No two share anything.
type Cache = (u16, bool);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    Free,
    Unmapped,
}

#[derive(Clone, Copy)]
struct Block {
    size: Size,
    state: State,
    cache: Cache,
    /// Where its segment starts.
    segment: Size,
}

pub struct Torch {
    limit: Size,
    is_expandable: bool,
    reserved: Size,
    /// By address. Segments are laid out in the order that they were made, with gaps between them.
    blocks: BTreeMap<Size, Block>,
    /// By size and address.
    free: BTreeSet<(Cache, Size, Size)>,
    unmapped: BTreeSet<(Cache, Size)>,
    next_address: Size,
}

fn page((_, is_small): Cache) -> Size {
    if is_small { 2 * MIB } else { 20 * MIB }
}

impl Torch {
    pub fn new(limit: Size, is_expandable: bool) -> Self {
        let (blocks, free, unmapped) = Default::default();
        Self { limit, is_expandable, reserved: 0, blocks, free, unmapped, next_address: 0 }
    }

    fn take(&mut self, start: Size) -> Block {
        let block = self.blocks.remove(&start).expect("a block starts there");
        match block.state {
            State::Live => {}
            State::Free => _ = self.free.remove(&(block.cache, block.size, start)),
            State::Unmapped => _ = self.unmapped.remove(&(block.cache, start)),
        }
        block
    }

    /// Adds a block, merged with the neighbours that are as free or as unmapped. Returns its start.
    fn put(&mut self, mut start: Size, mut block: Block) -> Size {
        if block.size == 0 {
            return start;
        }
        if block.state != State::Live {
            if self.blocks.get(&(start + block.size)).is_some_and(|it| it.state == block.state) {
                block.size += self.take(start + block.size).size;
            }
            if let Some(left) = self.left_of(start, block.state) {
                (start, block.size) = (left, block.size + self.take(left).size);
            }
        }
        match block.state {
            State::Live => {}
            State::Free => _ = self.free.insert((block.cache, block.size, start)),
            State::Unmapped => _ = self.unmapped.insert((block.cache, start)),
        }
        self.blocks.insert(start, block);
        start
    }

    fn left_of(&self, start: Size, state: State) -> Option<Size> {
        let (&left, block) = self.blocks.range(..start).next_back()?;
        (left + block.size == start && block.state == state).then_some(left)
    }

    /// Gives the first `size` bytes of the block at `start` another state, and returns where they merged to.
    fn change(&mut self, start: Size, size: Size, state: State) -> Size {
        let block = self.take(start);
        self.put(start + size, Block { size: block.size - size, ..block });
        self.put(start, Block { size, state, ..block })
    }

    fn add_segment(&mut self, size: Size, state: State, cache: Cache) -> Size {
        let segment = self.next_address;
        self.next_address += size + ROUNDING;
        self.put(segment, Block { size, state, cache, segment })
    }

    fn best_fit(&self, size: Size, cache: Cache) -> Option<Size> {
        let extent =
            |&(_, size, start): &(Cache, Size, Size)| match self.blocks.get(&(start + size)) {
                Some(next) if next.state == State::Unmapped => size + next.size,
                _ => size,
            };
        let mut fits = self.free.range((cache, size, 0)..(cache, Size::MAX, 0));
        let mut best = fits.next()?;
        while self.is_expandable
            && let Some(next) = fits.next().filter(|it| extent(it) < extent(best))
        {
            best = next;
        }
        Some(best.2)
    }

    /// Returns the start of a new free block that holds `size`.
    fn grow(&mut self, size: Size, cache: Cache) -> Option<Size> {
        if self.is_expandable {
            return self.expand(size, cache);
        }
        let segment = match size {
            _ if cache.1 => 2 * MIB,
            _ if size < 10 * MIB => 20 * MIB,
            _ => size.next_multiple_of(2 * MIB),
        };
        (self.reserved + segment <= self.limit).then(|| {
            self.reserved += segment;
            self.add_segment(segment, State::Free, cache)
        })
    }

    fn expand(&mut self, size: Size, cache: Cache) -> Option<Size> {
        let spans = |start: &Size| {
            let mut end = *start;
            while end - start < size
                && let Some(it) = self.blocks.get(&end).filter(|it| it.state != State::Live)
            {
                end += it.size;
            }
            end - start >= size
        };
        let holes = self.unmapped.range((cache, 0)..(cache, Size::MAX));
        let found =
            holes.map(|&(_, hole)| self.left_of(hole, State::Free).unwrap_or(hole)).find(spans);
        let range = (self.limit / 8 * 9).max(size).next_multiple_of(page(cache));
        let start = found.unwrap_or_else(|| self.add_segment(range, State::Unmapped, cache));
        loop {
            let first = self.blocks[&start];
            let mapped = if first.state == State::Free { first.size } else { 0 };
            if mapped >= size {
                return Some(start);
            }
            let more = (size - mapped)
                .next_multiple_of(page(cache))
                .min(self.blocks[&(start + mapped)].size);
            if self.reserved + more > self.limit {
                return None;
            }
            self.reserved += more;
            self.change(start + mapped, more, State::Free);
        }
    }

    /// Gives back the segments, or the pages, that are wholly free.
    fn release(&mut self) {
        for (cache, size, start) in Vec::from_iter(self.free.iter().copied()) {
            let (end, segment) = (start + size, self.blocks[&start].segment);
            if self.is_expandable {
                let low = segment + (start - segment).next_multiple_of(page(cache));
                let high = end - (end - segment) % page(cache);
                if low < high {
                    let block = self.take(start);
                    self.put(start, Block { size: low - start, ..block });
                    self.put(high, Block { size: end - high, ..block });
                    self.put(low, Block { size: high - low, state: State::Unmapped, ..block });
                    self.reserved -= high - low;
                }
            } else if start == segment && !self.blocks.contains_key(&end) {
                self.reserved -= self.take(start).size;
            }
        }
    }
}

impl Model for Torch {
    fn alloc(&mut self, size: Size, stream: u16) -> Option<Size> {
        let size = size.next_multiple_of(ROUNDING);
        let cache = (stream, size <= MIB);
        let start =
            self.best_fit(size, cache).or_else(|| self.grow(size, cache)).or_else(|| {
                self.release();
                self.grow(size, cache)
            })?;
        let rest = self.blocks[&start].size - size;
        let splits = if cache.1 || self.is_expandable { rest >= ROUNDING } else { rest > MIB };
        Some(self.change(start, if splits { size } else { size + rest }, State::Live))
    }

    fn free(&mut self, start: Size) {
        let block = self.take(start);
        self.put(start, Block { state: State::Free, ..block });
    }

    fn reserved(&self) -> Size {
        self.reserved
    }
}
