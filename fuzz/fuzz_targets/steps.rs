//! Steps that stray from their plan never overlap a live buffer.

#![no_main]

#[path = "../../tests/steps/strays.rs"]
mod strays;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    strays::run(bytes);
});
