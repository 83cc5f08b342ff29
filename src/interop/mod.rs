//! Other crates' traits for our buffers.

pub mod cudarc;
