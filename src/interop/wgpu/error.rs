//! What a command scope refuses.

use crate::{Error, backend::BackendError};

/// Why a call on a [`CommandScope`](super::CommandScope) failed. An `index` is a position in the call's
/// bindings.
///
/// Nothing of the call is recorded. The scope can go on, unless wgpu itself failed in a fill or a copy;
/// then `submit` fails too.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ScopeError {
    /// The buffer's pool is on another device.
    #[error("the buffer belongs to another device")]
    OtherDevice,
    /// The binding came from another scope, which is the one that retains its buffer.
    #[error("the binding belongs to another command scope")]
    OtherScope,
    /// The binding's buffer has been [released](super::CommandScope::release).
    #[error("the binding has been released")]
    Released,
    /// Only all of an output or a held buffer can be [kept](super::CommandScope::keep), and only once.
    #[error("the binding is not all of a buffer that the scope owns")]
    NotOwned,
    /// A [`Kept`](super::Kept) result was asked for, but its scope is still open, was dropped or has failed.
    #[error("the scope that keeps this result has not been submitted")]
    NotSubmitted,
    /// The target of a fill or a copy is read-only.
    #[error("the target is read-only")]
    ReadOnly,
    /// The pipeline declares `read_write` for a binding that is read-only.
    #[error(
        "binding {index} is read-only, but the pipeline declares it `read_write`: declare it \
         `read`, or bind it with `CommandScope::write`"
    )]
    #[non_exhaustive]
    DeclaredWritable {
        /// The binding's index.
        index: usize,
    },
    /// Two bindings share bytes, and one of them is written.
    #[error("two bindings overlap, and one is written")]
    Overlap,
    /// wgpu lets no dispatch have one `wgpu::Buffer` both read-only and writable, and an
    /// [imported](super::CommandScope::import) one is not staged.
    #[error(
        "binding {read} is read-only and binding {written} is writable, but they are of one imported buffer: \
         use `CommandScope::staged`"
    )]
    #[non_exhaustive]
    SharedChunk {
        /// The index of the read-only binding.
        read: usize,
        /// The index of the writable binding.
        written: usize,
    },
    /// wgpu binds no empty range.
    #[error("binding {index} is empty")]
    #[non_exhaustive]
    Empty {
        /// The binding's index.
        index: usize,
    },
    /// An imported binding starts at a multiple of the device's offset alignment, and has whole 4-byte words.
    #[error(
        "binding {index} has {size} bytes at offset {offset}, but needs a multiple of 4 at a \
         multiple of {alignment}"
    )]
    #[non_exhaustive]
    Unaligned {
        /// The binding's index.
        index: usize,
        /// Where the binding starts in its chunk.
        offset: usize,
        /// The binding's size in bytes.
        size: usize,
        /// The device's offset alignment.
        alignment: usize,
    },
    /// The binding is larger than the device allows. Bind it in [parts](super::Binding::part).
    #[error("binding {index} has {size} bytes, but the device binds at most {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The binding's index.
        index: usize,
        /// The binding's size in bytes.
        size: usize,
        /// The device's largest binding.
        limit: u64,
    },
    /// The pool or wgpu failed. wgpu's validation errors come as [`BackendError::Other`].
    #[error(transparent)]
    Pool(#[from] Error),
}

impl From<BackendError> for ScopeError {
    fn from(error: BackendError) -> Self {
        Self::Pool(error.into())
    }
}
