//! Stalled streams against a model of happens-before. The first byte picks the growth mode.

#![no_main]

#[allow(dead_code, unused_imports, reason = "each target uses a part")]
#[path = "../../tests/model/shadow/mod.rs"]
mod shadow;

use device_buddy::Growth;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((mode, script)) = bytes.split_first() else { return };
    shadow::streams::run(if mode % 2 == 0 { Growth::Range } else { Growth::Chunks }, script);
});
