//! Device managers and the executor, on `Host` and `Sim`. `tests/cuda` has them on CUDA.

#![cfg(feature = "runtime")]

mod admission;
mod callbacks;
mod cancelling;
mod evictions;
mod executor;
mod failures;
mod manager;
mod overload;
mod random_graphs;
mod rig;
mod spans;
mod states;
mod switching;
