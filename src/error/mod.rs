//! What can go wrong with a pool or a buffer.

mod bytes;
mod holding;
mod misuse;
mod out_of_memory;

pub use holding::{Holding, LeakReport};
pub use misuse::{Misuse, MisuseKind};
pub use out_of_memory::{OutOfMemory, Reason, Shortage};

use crate::{backend::BackendError, block::Corruption, plan::PlanError};
use bytes::Bytes;
use std::fmt;

/// Why a call on a pool or a buffer failed. Live buffers are as they were, and nothing has leaked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit, even after idle memory was returned.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// The size in bytes overflows, or exceeds a quarter of the range of `usize`.
    #[error("{len} elements of {element_size} bytes are more than any memory holds")]
    #[non_exhaustive]
    TooLarge {
        /// The elements asked for.
        len: usize,
        /// The size of one.
        element_size: usize,
    },
    /// The alignment is not a power of two, or exceeds a quarter of the range of `usize`.
    #[error("{0} is not a usable alignment: it must be a power of two")]
    BadAlignment(usize),
    /// The pool has 2<sup>30</sup> live buffers or 2<sup>24</sup> chunks.
    #[error("the pool cannot number any more buffers or chunks")]
    TooManyBlocks,
    /// The two sides of a copy differ in length.
    #[error("cannot copy {from} elements to {to}: the lengths must be equal")]
    #[non_exhaustive]
    LengthMismatch {
        /// The length of the source.
        from: usize,
        /// The length of the target.
        to: usize,
    },
    /// A range does not lie within its buffer.
    #[error("the range {start}..{end} is not within 0..{len}")]
    #[non_exhaustive]
    OutOfBounds {
        /// The first element asked for.
        start: usize,
        /// One past the last.
        end: usize,
        /// The length of the buffer.
        len: usize,
    },
    /// The bytes are not a whole number of the new type, or are not aligned for it.
    #[error("{size} bytes at {address:#x} are not a whole, aligned slice of {to}")]
    #[non_exhaustive]
    BadCast {
        /// Where the bytes start.
        address: usize,
        /// How many there are.
        size: usize,
        /// The name of the new type.
        to: &'static str,
    },
    /// A call was given an address that is not that of a raw block. Nothing was freed or changed.
    #[error("cannot free {address:#x}: {reason}")]
    #[non_exhaustive]
    BadFree {
        /// The address given.
        address: usize,
        /// What is there instead.
        reason: BadFree,
    },
    /// A descriptor is damaged. Its block is out of use for good, and the pool carries on.
    #[error(transparent)]
    Corrupt(#[from] Corruption),
    /// Checked mode has found a stray write.
    #[error(transparent)]
    Misuse(Box<Misuse>),
    /// A new limit is below what the pool or the budget cannot give up. The old one stays.
    #[error("cannot set a limit of {}: {} cannot be given up", Bytes(*limit), Bytes(*held))]
    #[non_exhaustive]
    LimitTooLow {
        /// The limit asked for, in bytes.
        limit: usize,
        /// What is still held.
        held: usize,
    },
    /// An earlier call found the device [lost](BackendError::Lost). The pool hands out nothing more;
    /// its buffers can still be dropped.
    #[error("the pool is poisoned: {0}")]
    Poisoned(BackendError),
    /// The pool [sleeps](crate::Pool::sleep), so its buffers have no memory.
    #[error("the pool is asleep: wake it first")]
    Asleep,
    /// The pool handle was made for a graph capture, and that has ended.
    #[error("this handle allocates only during its graph's capture")]
    CaptureEnded,
    /// A saved state does not apply to a graph pool.
    #[error("cannot restore the graph pool: {0}")]
    BadRestore(BadRestore),
    /// The buffers cannot be planned.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// The builder's settings or the backend's properties cannot work.
    #[error("cannot set up the pool: {0}")]
    Config(&'static str),
    /// The backend failed, other than by running out of memory.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// What was at an address that could not be freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum BadFree {
    /// It is in none of the pool's memory.
    #[error("it does not belong to this pool")]
    Foreign,
    /// It is inside a live block, but is not the address that was handed out.
    #[error("it points into the block at {block:#x}")]
    #[non_exhaustive]
    Interior {
        /// The address of that block.
        block: usize,
    },
    /// It is in memory that is free, or that the pool has lately returned.
    #[error("it is free already")]
    DoubleFree,
    /// It is the address of a buffer that frees it by itself.
    #[error("a buffer owns it")]
    Owned,
}

/// Why a graph pool's saved state could not be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum BadRestore {
    /// The state was saved from another graph pool.
    #[error("the state is that of another graph pool")]
    OtherPool,
    /// The memory of a saved block is still kept for a recorded use, or is damaged.
    #[error("the memory of the block at {address:#x} is not available")]
    #[non_exhaustive]
    Occupied {
        /// The address of the saved block.
        address: usize,
    },
}

/// A cast that was refused, with the buffer, unchanged. `?` turns it into an [`Error`].
pub struct CastError<T> {
    pub(crate) error: Error,
    pub(crate) buffer: T,
}

impl<T> CastError<T> {
    /// Why it was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Takes the buffer back.
    pub fn into_inner(self) -> T {
        self.buffer
    }
}

impl<T> From<CastError<T>> for Error {
    fn from(refused: CastError<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for CastError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CastError").field(&self.error).finish()
    }
}

impl<T> fmt::Display for CastError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for CastError<T> {}
