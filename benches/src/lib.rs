//! What the benchmarks share: workloads, the allocators under test, and interleaved timing.

pub mod calls;
pub mod gpu;
pub mod lifetimes;
pub mod subjects;
pub mod timing;
pub mod workload;

/// The result of a benchmark's `main`.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;
