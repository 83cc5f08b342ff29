//! What these tests share.

use device_buddy::{Error, OutOfMemory, Pool, backend::Host};
use std::{env, process::Command, thread};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Runs the calling test's body in a child process, where it has the limits to itself.
pub fn in_own_process(body: impl FnOnce()) {
    const IS_CHILD: &str = "DEVICE_BUDDY_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return body();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    // A backtrace needs addresses and mappings, which a failing child may not have.
    let output = child.env(IS_CHILD, "1").env("RUST_BACKTRACE", "0").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

pub fn pool() -> Pool {
    Pool::builder(Host::new()).build().unwrap()
}

#[track_caller]
pub fn refusal<T>(outcome: Result<T, Error>) -> OutOfMemory {
    match outcome {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("{:?} is no refusal", other.map(drop)),
    }
}

/// A figure of `/proc/self/status`, in bytes.
pub fn status(name: &str) -> usize {
    let table = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = table.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.trim_matches(|it: char| !it.is_ascii_digit()).parse::<usize>().unwrap() * KIB
}
