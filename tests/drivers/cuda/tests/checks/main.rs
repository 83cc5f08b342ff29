//! Shows, through cudarc, each of the stand-in's checks firing and its correct twin passing.
//!
//! A test passes only if every violation and leak it caused was claimed, so the correct steps in
//! each test are checked too.

mod capture;
mod contexts;
mod default_streams;
mod deferral;
mod graphs;
mod harness;
mod kernels;
mod leaks;
mod memory;
mod peers;
mod progress;
mod races;
mod rig;
mod vmm;
// The stand-in, and so its exit status, exists only on Linux.
#[cfg(target_os = "linux")]
mod children;
