//! Other crates' traits for our pools and buffers.

#[cfg(feature = "allocator-api2")]
mod allocator;
#[cfg(feature = "cuda")]
pub mod cudarc;
#[cfg(feature = "wgpu")]
pub mod wgpu;
