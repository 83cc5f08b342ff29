//! Growth, moving, sleep and wake on the stand-in CUDA driver, with failing calls and the contents checked.

#![no_main]

#[path = "../../tests/trouble/cuda/contents.rs"]
mod contents;

libfuzzer_sys::fuzz_target!(|script: &[u8]| contents::run(script));
