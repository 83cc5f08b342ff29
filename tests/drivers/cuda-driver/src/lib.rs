//! A strict stand-in for the CUDA driver, built as a shared library.
//!
//! `ffi` turns C calls into calls on `model`, which holds every rule. Tests reach the library
//! through the `stand-in-cuda` harness.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod ffi;
#[forbid(unsafe_code)]
mod model;
mod os;
mod status;
