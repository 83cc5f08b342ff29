//! What a log holds, and what can be wrong with it.

use super::lines::MAX_LINE_BYTES;
use std::io;

/// One row of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Its line in the file, from 1.
    pub line: u64,
    /// What happened.
    pub action: Action,
    /// The address that the logged program got. It only pairs a free with its allocation.
    pub pointer: u64,
    /// The bytes asked for.
    pub size: usize,
    /// The thread that made the call; 0 if the log does not say.
    pub thread: u64,
    /// The handle of its stream: 0 or 1 for the default stream, and 2 for the thread's own.
    pub stream: u64,
}

/// What happened in an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Memory was handed out.
    Allocate,
    /// Memory was given back.
    Free,
    /// A request was refused.
    AllocateFailure,
}

/// A log that cannot be read, and where.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {fault}")]
#[non_exhaustive]
pub struct LogError {
    /// The line, from 1.
    pub line: u64,
    /// What is wrong there.
    pub fault: LogFault,
}

/// What is wrong with a line of a log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogFault {
    /// Reading or decompressing failed.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The line is longer than 64 KiB.
    #[error("the line is longer than {MAX_LINE_BYTES} bytes, so this is not an RMM log")]
    LineTooLong,
    /// The file is UTF-16 text.
    #[error("the file is UTF-16; save it as UTF-8")]
    Utf16,
    /// None of the first 100 lines is a header.
    #[error("found no header with the columns Action, Pointer and Size, so this is not an RMM log")]
    NoHeader,
    /// The header names a column twice.
    #[error("the header has two columns named {0}")]
    RepeatedColumn(&'static str),
    /// The row has more or fewer values than the header has columns.
    #[error("the row has {found} values, but the header has {expected} columns")]
    #[non_exhaustive]
    FieldCount {
        /// In the row.
        found: usize,
        /// In the header.
        expected: usize,
    },
    /// A value is not what its column holds.
    #[error("{column} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    BadValue {
        /// The name of the column.
        column: &'static str,
        /// The start of the value.
        value: String,
        /// What the column holds.
        expected: &'static str,
    },
    /// A pointer is allocated while it is still live.
    #[error("{pointer:#x} is allocated again, but was not freed since line {since}")]
    #[non_exhaustive]
    StillLive {
        /// The pointer.
        pointer: u64,
        /// The line that allocated it before.
        since: u64,
    },
}

impl Action {
    /// As RMM writes it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Allocate => "allocate",
            Self::Free => "free",
            Self::AllocateFailure => "allocate failure",
        }
    }
}
