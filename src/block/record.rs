//! A descriptor as it is stored: 64 bytes, in two halves with a guard each.
//!
//! ```text
//! | front guard | node left right | start size requested tag | back guard | payload ...
//!               '---- links ----' '---------- body ----------'
//! ```
//!
//! A buddy's split or merge touches only the links, and a block's owner changes only the body. The
//! links come first, so an overrun from the left hits the half that a buddy may verify.

use super::{BlockKind, BlockState};
use std::{fmt::Debug, hash::Hash};

/// Where a store keeps a descriptor.
pub trait BlockId: Copy + Eq + Hash + Debug + Send + Sync + 'static {
    /// No descriptor: the link at either end of a chunk.
    const NONE: Self;

    /// The id as an input to a guard.
    fn bits(self) -> u64;
}

impl BlockId for u32 {
    const NONE: Self = Self::MAX;

    #[inline(always)]
    fn bits(self) -> u64 {
        self.into()
    }
}

impl BlockId for usize {
    const NONE: Self = 0;

    #[inline(always)]
    fn bits(self) -> u64 {
        self as u64
    }
}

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
#[repr(C)]
pub struct Body {
    pub start: usize,
    pub size: usize,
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

/// Generation (32 bits), chunk (24), kind (4) and state (4), so one comparison checks a handle.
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

    pub fn with_state(self, state: BlockState) -> Self {
        Self(self.0 & !0xf | state as u64)
    }

    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn chunk(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    #[inline(always)]
    pub fn is(self, kind: BlockKind) -> bool {
        self.0 & 0xf0 == (kind as u64) << 4
    }

    pub fn kind(self) -> BlockKind {
        use BlockKind::{Arena, Free, Huge, Invalid};
        [Free, Arena, Huge].into_iter().find(|&kind| self.is(kind)).unwrap_or(Invalid)
    }

    pub fn state(self) -> BlockState {
        use BlockState::{Fenced, Idle, Live, Quarantined, Raw};
        let matches = |state: &BlockState| self.0 & 0xf == *state as u64;
        [Idle, Live, Raw, Fenced].into_iter().find(matches).unwrap_or(Quarantined)
    }
}

/// Every bit pattern is a valid `Record`, which matters once something has overwritten one.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Record<I> {
    pub(super) front_guard: u32,
    pub(super) node: u32,
    pub(super) left: I,
    pub(super) right: I,
    pub(super) body: Body,
    pub(super) back_guard: u64,
}

impl<I: BlockId> Record<I> {
    pub(super) const VACANT: Self = Self {
        front_guard: 0,
        node: NOT_FREE,
        left: I::NONE,
        right: I::NONE,
        body: Body { start: 0, size: 0, requested: 0, tag: Tag::INVALID },
        back_guard: 0,
    };

    #[inline(always)]
    pub(super) fn links(&self) -> Links<I> {
        Links { node: self.node, left: self.left, right: self.right }
    }
}

const _: () = assert!(size_of::<Record<u32>>() == 64 && size_of::<Record<usize>>() == 64);
