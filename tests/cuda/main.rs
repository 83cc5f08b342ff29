//! The CUDA backend with cudarc, on a GPU if there is one and on the stand-in driver otherwise.
//!
//! The stand-in defers all work and fails a test for any race, early unmap or leak, so a test here
//! checks more than its assertions say.

#![cfg(feature = "cuda")]

mod arguments;
mod blocking_captures;
mod calls;
mod captured_homes;
mod contexts;
mod failures;
mod foreign_graphs;
mod forks;
mod graphs;
mod homes;
mod interop;
mod late_captures;
mod lending;
mod peers;
mod pinned;
mod processes;
mod raw_graphs;
mod raw_streams;
mod rig;
#[cfg(feature = "runtime")]
mod runtime;
mod steps;
mod streams;
mod workspaces;
