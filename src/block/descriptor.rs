//! What users see of a block.

/// What a block is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum BlockKind {
    /// The descriptor failed its guards, so nothing about this span is known.
    Invalid,
    /// Available to the next request.
    Free,
    /// Handed out from a chunk that it shares with other blocks.
    Arena,
    /// Handed out as a chunk of its own.
    Huge,
}

/// Who holds a block now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum BlockState {
    /// Never to be handed out again: it is damaged, or device work on it could not be ordered.
    Quarantined,
    /// Nobody.
    Idle,
    /// A buffer or an arena handle.
    Live,
    /// Whoever took its address with `into_raw`.
    Raw,
    /// The device: it is freed, but work on another stream may still use it, or it is to go back to
    /// the backend once its fence has passed.
    Fenced,
    /// A thread's cache: it is freed, and kept for that thread's next request.
    Cached,
    /// A graph: its buffer was dropped, but launches still use it.
    HeldByGraph,
    /// Checked mode: it is freed and filled with poison, and is kept to see if anything writes to it.
    Poisoned,
    /// Nobody: these addresses of a range have no memory behind them. Its kind is `Free`.
    Unmapped,
}

/// A copy of one block's descriptor.
///
/// A block spans `size` bytes from `start`. In CPU memory the descriptor itself takes the first 64
/// of them, so `address` is `start + 64`; elsewhere the two are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Descriptor {
    /// What the block is used for.
    pub kind: BlockKind,
    /// Who holds it.
    pub state: BlockState,
    /// The chunk that it lies in. A returned chunk's number is used again.
    pub chunk: usize,
    /// Where the block starts. Where memory has no addresses, this is an offset into the chunk.
    pub start: usize,
    /// Where its payload starts.
    pub address: usize,
    /// The bytes it spans, with rounding and any inline descriptor.
    pub size: usize,
    /// The bytes that were asked for; 0 if it is free.
    pub requested: usize,
    /// Tells this allocation from earlier ones at the same place; 0 if it is free.
    pub generation: u32,
    /// The `start` of its left buddy, unless it is first in its chunk.
    pub left: Option<usize>,
    /// The `start` of its right buddy, unless it is last in its chunk.
    pub right: Option<usize>,
}
