//! Operations and backend failures against the shadow models. The first byte picks the subject.

#![no_main]

#[allow(dead_code, unused_imports, reason = "each target uses a part")]
#[path = "../../tests/model/shadow/mod.rs"]
mod shadow;

use device_buddy::{
    Growth,
    backend::{Host, Sim},
};
use shadow::{arena, pool, repeat};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((subject, script)) = bytes.split_first() else { return };
    match subject % 7 {
        0 => arena::run(script),
        1 => pool::run::<Sim>(Growth::Range, script),
        2 => pool::run::<Sim>(Growth::Chunks, script),
        3 => pool::run::<Host>(Growth::Range, script),
        4 => pool::run::<Host>(Growth::Chunks, script),
        5 => repeat::run::<Sim>(script),
        _ => repeat::run::<Host>(script),
    }
});
