//! The adapter that tests run on, and what they do with none.

use device_buddy::backend::{BackendError, Wgpu};
use std::{io::Write, sync::OnceLock};

/// With this set, having no adapter is a failure.
const REQUIRE: &str = "DEVICE_BUDDY_REQUIRE_WGPU";

/// One device for all tests, on hardware if there is any. The first call names it, or says why not.
pub fn backend() -> Option<Wgpu> {
    static SHARED: OnceLock<Option<Wgpu>> = OnceLock::new();
    let open = || match Wgpu::open() {
        Ok(wgpu) => {
            say(&format!("wgpu tests run on {wgpu}"));
            Some(wgpu)
        }
        Err(error @ BackendError::NoDriver(_)) if std::env::var_os(REQUIRE).is_none() => {
            say(&format!("skipped the wgpu tests: {error} (Debian's mesa-vulkan-drivers has one)"));
            None
        }
        Err(error) => panic!("{error}"),
    };
    SHARED.get_or_init(open).clone()
}

/// Bypasses the test runner's capture, which would hide the line for a passing test.
pub fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "\n{line}");
}
