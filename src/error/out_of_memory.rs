//! The report on a request that did not fit.

use super::{bytes::Bytes, holding::Holding};
use crate::backend::Resource;
use std::{fmt, sync::Arc};

/// The state of a pool when it refused a request. It prints in a few lines; sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What was asked for. Where the pool refused a growable buffer, the pages that it lacked.
    pub requested: usize,
    /// What refused it.
    pub cause: Shortage,
    /// Why there was no room, and so [what to try](Reason::advice).
    pub reason: Reason,
    /// What the backend lacked, if that was not memory.
    pub exhausted: Option<Resource>,
    /// Whether the pool grows by chunks although its backend has ranges.
    pub could_use_ranges: bool,
    /// The limit of the budget that refused it, or else the pool's if it has one.
    pub limit: Option<usize>,
    /// The name of that budget.
    pub budget: Option<Arc<str>>,
    /// As in [`Stats`](crate::Stats), for the whole pool.
    pub live_bytes: usize,
    /// The part of `live_bytes` that is the pages of growable buffers.
    pub growable_bytes: usize,
    /// The part of `growable_bytes` that lies past those buffers' capacities.
    pub page_rounding_bytes: usize,
    /// What the whole pool holds from the backend.
    pub reserved_bytes: usize,
    /// Reserved but not in use. It includes `cached_bytes`, and the free blocks of graphs and admissions.
    pub idle_bytes: usize,
    /// Freed, but held for work on streams.
    pub fenced_bytes: usize,
    /// Freed, but held by graphs.
    pub graph_bytes: usize,
    /// Set aside for [admissions](crate::Pool::admit), and not in use.
    pub admitted_bytes: usize,
    /// Freed, but held by thread caches.
    pub cached_bytes: usize,
    /// As in [`Stats`](crate::Stats).
    pub largest_free_block: usize,
    /// What the device itself has free, if the backend knows.
    pub device_free_bytes: Option<usize>,
    /// Up to five of the largest holders, in the budget that refused or else in the pool.
    pub holders: Vec<Holding>,
}

/// What refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Shortage {
    /// The pool's limit.
    Limit,
    /// The backend has no more.
    Backend,
    /// The limit of a budget.
    Budget,
}

/// Why there was no room for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// It would not fit even if nothing else were live.
    TooLarge,
    /// Live buffers leave too little.
    Full,
    /// There is enough, but in parts of chunks or mappings that live buffers keep from being returned.
    Fragmented,
    /// A free block would hold it, but in a chunk that it has to keep apart from.
    KeptApart,
    /// There is enough, but none can be returned while a graph is being captured.
    Capturing,
    /// There would be enough without what graphs hold.
    Graphs,
    /// There would be enough without what admissions have set aside.
    Admissions,
    /// There would be enough without other allocators and processes on the device.
    OtherUsers,
    /// There would be enough if growable buffers did not take whole pages.
    PageRounding,
}

impl Reason {
    /// What to try in any pool, in a few words. The error adds what applies to its own pool.
    pub fn advice(self) -> &'static str {
        match self {
            Self::TooLarge => "it can never fit: ask for less",
            Self::Full => "live buffers leave too little: free some",
            Self::Fragmented => {
                "the idle memory is in parts too small: allocate long-lived buffers first"
            }
            Self::KeptApart => "the room is in chunks that it must avoid: lower the chunk size",
            Self::Capturing => {
                "idle memory cannot be moved during a capture: trim or reserve before it"
            }
            Self::Graphs => "graphs hold the memory: drop some, or capture them in one graph pool",
            Self::Admissions => "admitted tasks hold the memory: wait for them, or admit less",
            Self::PageRounding => {
                "growable buffers are rounded up to whole pages: keep fewer and longer ones"
            }
            Self::OtherUsers => {
                "other allocators or processes hold the device's memory: trim or limit them"
            }
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: {} ", Bytes(self.requested))?;
        match (self.exhausted, self.cause, self.limit) {
            (Some(resource), ..) => write!(f, "needs more {resource} than the process has left")?,
            (_, Shortage::Backend, _) | (.., None) => {
                f.write_str("is more than the backend can give")?
            }
            (.., Some(limit)) => write!(f, "would pass the limit of {}", Bytes(limit))?,
        }
        if let Some(budget) = &self.budget {
            write!(f, " of budget {budget:?}")?;
        }
        let advice = match self.exhausted {
            Some(Resource::Addresses) => {
                "ask for less, drop buffers or pools, or raise `ulimit -v` if it is set"
            }
            Some(Resource::Mappings) => {
                "keep fewer pools, growable buffers and mapped files, or raise `vm.max_map_count`"
            }
            None => self.reason.advice(),
        };
        write!(f, "\n  {advice}")?;
        if self.reason == Reason::Fragmented && self.could_use_ranges {
            f.write_str(", or use range growth")?;
        }
        if self.cause != Shortage::Backend && self.reason != Reason::OtherUsers {
            f.write_str(", or raise the limit")?;
        }
        write!(f, "\n  pool: {} live, {} idle", Bytes(self.live_bytes), Bytes(self.idle_bytes))?;
        let held = [
            (self.fenced_bytes, "streams"),
            (self.graph_bytes, "graphs"),
            (self.admitted_bytes, "admissions"),
            (self.cached_bytes, "caches"),
        ];
        for (bytes, holder) in held.into_iter().filter(|&(bytes, _)| bytes > 0) {
            write!(f, ", {} held by {holder}", Bytes(bytes))?;
        }
        write!(f, ", largest free block {}", Bytes(self.largest_free_block))?;
        if let Some(limit) = self.limit.filter(|_| self.cause == Shortage::Backend) {
            write!(f, ", limit {}", Bytes(limit))?;
        }
        if let Some(free) = self.device_free_bytes {
            write!(f, "; device: {} free", Bytes(free))?;
        }
        if self.growable_bytes > 0 {
            let (pages, rounding) = (Bytes(self.growable_bytes), Bytes(self.page_rounding_bytes));
            write!(f, "\n  growable buffers: {pages} in pages, of which {rounding} is rounding")?;
        }
        self.holders.iter().try_for_each(|holding| write!(f, "\n  {holding}"))
    }
}

impl std::error::Error for OutOfMemory {}
