//! Makes a process with no harness fail by itself: on stderr, and through its exit status.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

const FAILURE_STATUS: i32 = 70;

static HAS_HARNESS: AtomicBool = AtomicBool::new(false);

pub fn hand_over_to_harness() {
    HAS_HARNESS.store(true, Ordering::Relaxed);
}

pub fn after_call(new_violations: &[String]) {
    static REGISTER: Once = Once::new();
    if !HAS_HARNESS.load(Ordering::Relaxed) {
        REGISTER.call_once(|| {
            // SAFETY: the library is linked `nodelete`, so the handler stays mapped.
            unsafe { libc::atexit(check_at_exit) };
        });
        print("violation", new_violations);
    }
}

extern "C" fn check_at_exit() {
    if HAS_HARNESS.load(Ordering::Relaxed) {
        return;
    }
    let leaks_allowed = std::env::var_os("STAND_IN_ALLOW_LEAKS").is_some_and(|value| value == "1");
    let leaks = if leaks_allowed { Vec::new() } else { super::take_leaks() };
    print("leak", &leaks);
    if !leaks.is_empty() || !super::driver().violations.is_empty() {
        // SAFETY: a null stream flushes them all, and `_exit` may be called from an exit handler.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(FAILURE_STATUS);
        }
    }
}

fn print(kind: &str, findings: &[String]) {
    for finding in findings {
        // `eprintln!` would panic if stderr were closed; the exit status still tells.
        let _ = writeln!(std::io::stderr(), "stand-in CUDA driver: {kind}: {finding}");
    }
}
