//! How a replay ends.

use super::{Gaps, Modelled, TraceError};
use crate::Error;
use std::{io, time::Duration};

/// What a replay measured.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How many there were. Each was also freed.
    pub allocations: u64,
    /// The most bytes that were requested and live at once: the lower bound for any allocator.
    pub peak_live_bytes: usize,
    /// The most that the pool held from its backend.
    pub peak_reserved_bytes: usize,
    /// Calls during the replay that took or returned memory or addresses.
    pub backend_calls: u64,
    /// The time in allocations and frees, with any verifying and logging but without reading.
    pub elapsed: Duration,
    /// The time that making the plan and taking its region took, if anything was [planned](super::Replay::planned).
    pub planning: Option<Duration>,
    /// What the log left open.
    pub gaps: Gaps,
    /// What other allocators would have reserved, if the replay was to [compare](super::Replay::compare).
    pub models: Vec<Modelled>,
}

impl Report {
    /// Peak live over peak reserved bytes; 1 if nothing was reserved.
    pub fn efficiency(&self) -> f64 {
        match self.peak_reserved_bytes {
            0 => 1.0,
            reserved => self.peak_live_bytes as f64 / reserved as f64,
        }
    }

    /// The mean time of an allocation or a free.
    pub fn ns_per_op(&self) -> f64 {
        match self.allocations {
            0 => 0.0,
            allocations => self.elapsed.as_nanos() as f64 / (2 * allocations) as f64,
        }
    }
}

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The log is bad.
    #[error(transparent)]
    Read(#[from] TraceError),
    /// The pool refused a call, or found corruption.
    #[error("line {line}: {error}")]
    #[non_exhaustive]
    Pool {
        /// The line that was being replayed.
        line: u64,
        /// The pool's answer.
        error: Error,
    },
    /// The pool handed out memory that was live.
    #[error("line {line}: the buffer at {address:#x} overlaps the live one at {other:#x}")]
    #[non_exhaustive]
    Overlap {
        /// The line of the allocation.
        line: u64,
        /// The new buffer.
        address: usize,
        /// The live one.
        other: usize,
    },
    /// A buffer's marks changed while it was live.
    #[error("line {line}: the buffer at {address:#x} was overwritten while it was live")]
    #[non_exhaustive]
    Overwritten {
        /// The line of the free.
        line: u64,
        /// The buffer.
        address: usize,
    },
    /// There was no thread to be had for one of the log's.
    #[error("line {line}: cannot start a thread: {error}")]
    #[non_exhaustive]
    Thread {
        /// The first line of that thread.
        line: u64,
        /// The system's answer.
        error: io::Error,
    },
    /// The log of this run could not be written.
    #[error("cannot write the log: {0}")]
    Write(io::Error),
}

impl From<io::Error> for ReplayError {
    fn from(error: io::Error) -> Self {
        Self::Write(error)
    }
}
