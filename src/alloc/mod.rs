//! The untyped core of a pool: blocks, streams and the backend's memory.
//!
//! It knows no element type, no cargo feature and no particular backend. Each part keeps its state private, and imports
//! run one way, from the last group below to the first. `docs/architecture.md` follows an allocation through them.

// Plain data.
mod budget;
mod config;
mod device;
mod exchange;
mod mapping_sizes;
mod mappings;
mod observer;
mod refusal;
mod request;
mod reservations;
#[allow(dead_code, reason = "its only client, the runtime, is optional")]
pub mod room;
mod spare_pages;
mod stats;
mod stream;

// The parts under the pool's lock.
mod accounts;
mod blocks;
pub mod chunk_sizes;
mod chunks;
mod deferred;
mod holders;
mod placement;
mod sleeping;
mod stream_heaps;
mod taken;
mod tally;
mod thread_cache;
mod thread_record;
mod waiters;

// The lock, and the parts beside it.
mod core;
mod heaps;
mod pages;
mod threads;

// The slow path.
mod admission;
mod callback;
mod goal;
mod goals;
mod growth;
mod idle_pages;
mod need;
mod reclaim;
mod recycle;
pub(crate) mod reports;
mod steal;
mod vacant;
mod wait;

// What clients hold and call.
pub(crate) mod addresses;
pub(crate) mod admin;
mod allocator;
mod by_descriptor;
mod client_queue;
pub(crate) mod growable;
mod handle;
pub(crate) mod places;
pub(crate) mod sleep;
pub(crate) mod trimmable;

#[cfg(all(test, not(loom)))]
mod tests;

pub(crate) use self::core::{Core, Handler, Handlers, PressureCallback, without_unwinding};
pub(crate) use allocator::{Allocator, Redirect};
pub(crate) use budget::BudgetNode;
pub use budget::BudgetUsage;
pub use chunks::ChunkId;
pub(crate) use client_queue::ClientQueue;
pub(crate) use config::{Cap, Config, IdOf, ThreadSettings, has_slab};
pub(crate) use handle::{Allocation, Borrowed, HookState, Hooked, Hooks, PoolRef, survives_fork};
pub use observer::{BufferKind, Observer, PoolEvent};
pub(crate) use reclaim::Options;
pub(crate) use request::{Account, Request, Site};
pub use stats::Stats;
pub(crate) use stream::Stream;
pub(crate) use thread_cache::MAX_CACHED_SIZE;
#[allow(
    unused_imports,
    reason = "the only client that keeps tickets, the runtime, is optional"
)]
pub(crate) use waiters::Ticket;
pub(crate) use waiters::Waiter;
