//! The name of some bytes within one command scope.

use crate::{Error, buffer::Extent};
use std::{fmt, ops::RangeBounds};

/// Bytes that a [`CommandScope`](super::CommandScope) retains, read-only or writable. It means nothing
/// to any other scope.
#[derive(Clone, Copy)]
pub struct Binding {
    pub(super) scope: u64,
    /// The index of its buffer among the scope's values.
    pub(super) value: usize,
    /// Its bytes, counted from the start of that buffer.
    pub(super) bytes: Extent<u8>,
    pub(super) is_writable: bool,
}

impl Binding {
    /// The size in bytes.
    pub fn size(self) -> usize {
        self.bytes.len
    }

    /// A range of its bytes.
    pub fn part(self, bytes: impl RangeBounds<usize>) -> Result<Self, Error> {
        Ok(Self { bytes: self.bytes.part(bytes)?, ..self })
    }

    /// The same bytes, for a shader that only reads them: one dispatch's output as the next one's input.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_writable: false, ..self }
    }
}

impl fmt::Debug for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.is_writable { "writable" } else { "read-only" };
        write!(f, "Binding({} {access} bytes of buffer {})", self.bytes.len, self.value)
    }
}
