//! A descriptor as it is stored: 64 bytes, in two halves with a guard each.
//!
//! ```text
//! | front guard | node left right | start size requested tag | back guard | payload ...
//!               '---- links ----' '---------- body ----------'
//! ```
//!
//! A buddy's split or merge touches only the links, under the pool's lock. The block's owner changes
//! only the body, and needs no lock. The links come first, so an overrun from the left hits the half
//! that a buddy may verify.

use super::{BlockId, BlockKind, BlockState, Fault, Key, Site, Slot};
use std::cell::Cell;

/// The `node` of a block that is in no free bin.
pub const NOT_FREE: u32 = u32::MAX;

/// The half of a descriptor that its buddies read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Links<I> {
    /// The block's entry in the free bins, or [`NOT_FREE`].
    pub node: u32,
    pub left: I,
    pub right: I,
}

/// The half of a descriptor that belongs to the block's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Body {
    pub start: usize,
    pub size: usize,
    /// In a free block: the epoch of its lane when it was freed.
    pub requested: usize,
    pub tag: Tag,
}

impl Body {
    #[inline(always)]
    pub fn free(chunk: usize, start: usize, size: usize) -> Self {
        Self {
            start,
            size,
            requested: 0,
            tag: Tag::new(0, chunk, BlockKind::Free, BlockState::Idle),
        }
    }

    #[inline(always)]
    pub fn end(&self) -> usize {
        self.start + self.size
    }
}

/// Generation (32 bits), chunk (24), side (1), noted (1), kind (2) and state (4), so one comparison checks a
/// handle. A free block has its lane in place of a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Tag(pub(super) u64);

impl Tag {
    pub const INVALID: Self = Self(0);
    pub const MAX_CHUNKS: usize = 1 << 24;

    #[inline(always)]
    pub fn new(generation: u32, chunk: usize, kind: BlockKind, state: BlockState) -> Self {
        debug_assert!(chunk < Self::MAX_CHUNKS);
        Self(u64::from(generation) << 32 | (chunk as u64) << 8 | (kind as u64) << 4 | state as u64)
    }

    /// For a buffer that a plan has placed in `chunk`. It has no descriptor, and so no kind.
    #[inline(always)]
    pub fn planned(chunk: usize) -> Self {
        Self::new(0, chunk, BlockKind::Invalid, BlockState::Live)
    }

    #[inline(always)]
    pub fn is_planned(self) -> bool {
        self.0 & 0x3f == Self::planned(0).0
    }

    /// Remembers the low bit of the lane that a live block came from.
    #[inline(always)]
    pub fn with_side(self, lane: usize) -> Self {
        Self(self.0 | (lane as u64 & 1) << 7)
    }

    #[inline(always)]
    pub fn side(self) -> usize {
        (self.0 >> 7 & 1) as usize
    }

    #[inline(always)]
    pub fn with_lane(self, lane: usize) -> Self {
        Self(self.0 & 0xffff_ffff | (lane as u64) << 32)
    }

    #[inline(always)]
    pub fn lane(self) -> usize {
        self.generation() as usize
    }

    #[inline(always)]
    pub fn next_generation(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }

    #[inline(always)]
    pub fn with_state(self, state: BlockState) -> Self {
        Self(self.0 & !0xf | state as u64)
    }

    #[inline(always)]
    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn chunk(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    #[inline(always)]
    pub fn is(self, kind: BlockKind) -> bool {
        self.0 & 0x30 == (kind as u64) << 4
    }

    /// Marks a block about which the heap's owner keeps a note.
    pub fn noted(self) -> Self {
        Self(self.0 | 0x40)
    }

    #[inline(always)]
    pub fn unnoted(self) -> Self {
        Self(self.0 & !0x40)
    }

    pub fn is_noted(self) -> bool {
        self == self.noted()
    }

    /// An `Arena` block with no note.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.0 & 0x70 == (BlockKind::Arena as u64) << 4
    }

    pub fn kind(self) -> BlockKind {
        use BlockKind::{Arena, Free, Huge, Invalid};
        [Free, Arena, Huge].into_iter().find(|&kind| self.is(kind)).unwrap_or(Invalid)
    }

    pub fn state(self) -> BlockState {
        use BlockState::{
            Cached, Fenced, HeldByGraph, Idle, Live, Poisoned, Quarantined, Raw, Unmapped,
        };
        let matches = |state: &BlockState| self.0 & 0xf == *state as u64;
        [Idle, Live, Raw, Fenced, Cached, HeldByGraph, Poisoned, Unmapped]
            .into_iter()
            .find(matches)
            .unwrap_or(Quarantined)
    }
}

/// Every bit pattern is a valid `Record`, which matters once something has overwritten one.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Record<I: BlockId> {
    pub(super) front_guard: I::Word,
    pub(super) node: I::Word,
    pub(super) left: I::Link,
    pub(super) right: I::Link,
    pub(super) start: Cell<usize>,
    pub(super) size: Cell<usize>,
    pub(super) requested: Cell<usize>,
    pub(super) tag: Cell<u64>,
    pub(super) back_guard: Cell<u64>,
    /// Only for reports, and so under no guard. It is the owner's, like the body.
    site: I::Site,
}

// SAFETY: the crate gives each half one writer at a time, whose writes a lock or a buffer's move
// orders. The links are the heap's. The body is its owner's, and the heap's once the block is free;
// the heap reads those of others only while every thread cache is locked, or after damage.
#[allow(unsafe_code)]
unsafe impl<I: BlockId> Sync for Record<I> {}

impl<I: BlockId> Record<I> {
    pub(super) fn vacant() -> Self {
        let (front_guard, node, left, right, start, size, requested, tag, back_guard, site) =
            Default::default();
        Self { front_guard, node, left, right, start, size, requested, tag, back_guard, site }
    }

    #[inline(always)]
    pub(super) fn unverified_links(&self) -> Links<I> {
        Links { node: self.node.get(), left: self.left.get(), right: self.right.get() }
    }

    #[inline(always)]
    pub fn unverified_body(&self) -> Body {
        Body {
            start: self.start.get(),
            size: self.size.get(),
            requested: self.requested.get(),
            tag: Tag(self.tag.get()),
        }
    }

    #[inline(always)]
    pub fn unverified_requested(&self) -> usize {
        self.requested.get()
    }

    pub fn site(&self) -> Option<Site> {
        self.site.get()
    }

    #[inline(always)]
    pub fn set_site(&self, site: Site) {
        self.site.set(Some(site));
    }

    /// Whether this is what a merge has left of a descriptor.
    #[cfg(feature = "allocator-api2")]
    pub fn was_invalidated(&self, key: &Key, id: I) -> bool {
        !self.front_guard.get() == key.front(id, &self.unverified_links())
    }

    /// Without the pool's lock this can also fail because a buddy is rewriting the links.
    #[inline(always)]
    pub fn links(&self, key: &Key, id: I) -> Result<Links<I>, Fault> {
        let links = self.unverified_links();
        let holds = self.front_guard.get() == key.front(id, &links);
        holds.then_some(links).ok_or(Fault::FrontGuard)
    }

    #[inline(always)]
    pub fn body(&self, key: &Key, id: I) -> Result<Body, Fault> {
        let body = self.unverified_body();
        let holds = self.back_guard.get() == key.back(id, &body);
        holds.then_some(body).ok_or(Fault::BackGuard)
    }

    #[inline(always)]
    pub(super) fn set_links(&self, key: &Key, id: I, links: Links<I>) {
        let guard = key.front(id, &links);
        self.node.set(links.node);
        self.left.set(links.left);
        self.right.set(links.right);
        self.front_guard.set(guard);
    }

    #[inline(always)]
    pub fn set_body(&self, key: &Key, id: I, body: Body) {
        let guard = key.back(id, &body);
        self.start.set(body.start);
        self.size.set(body.size);
        self.requested.set(body.requested);
        self.tag.set(body.tag.0);
        self.back_guard.set(guard);
    }
}

#[cfg(test)]
impl Record<u32> {
    /// Flips a bit in one of the nine fields, counted in their order.
    pub fn flip(&self, field: usize, bit: u32) {
        let links = [&self.front_guard, &self.node, &self.left, &self.right];
        let sizes = [&self.start, &self.size, &self.requested];
        match field {
            0..4 => links[field].update(|it| it ^ 1 << bit),
            4..7 => sizes[field - 4].update(|it| it ^ 1 << bit),
            _ => [&self.tag, &self.back_guard][field - 7].update(|it| it ^ 1 << bit),
        }
    }
}

const _: () = assert!(size_of::<Record<u32>>() == 64 && size_of::<Record<usize>>() == 64);
