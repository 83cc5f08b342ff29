//! What can only be seen from outside a process: faults, and failing with no harness.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use cudarc::driver::CudaContext;
use stand_in_cuda::Gpu;

use crate::rig::*;

const ROLE: &str = "STAND_IN_TEST_ROLE";

/// Runs `child` in a process of its own, where it plays `role`.
fn run(gpu: &Gpu, role: &str, allow_leaks: bool) -> (ExitStatus, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "children::child", "--ignored"]).env(ROLE, role);
    command.env("STAND_IN_ALLOW_LEAKS", if allow_leaks { "1" } else { "0" });
    gpu.configure(&mut command);
    let output = command.output().unwrap();
    (output.status, String::from_utf8(output.stderr).unwrap())
}

fn touch(address: u64) {
    let no_core_file = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit is a valid value. The read is meant to fault and end this child process.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &no_core_file);
        (address as *const u8).read_volatile();
    }
}

#[test]
#[ignore = "runs as a child process of the tests below"]
fn child() {
    let Ok(role) = env::var(ROLE) else { return };
    let context = CudaContext::new(0).unwrap();
    assert!(context.name().unwrap().contains("stand-in"));
    let (buffer, host, mapped) = (allocate(1).unwrap(), pin(1).unwrap(), reserve(PAGE, 0).unwrap());
    back(mapped, PAGE);
    match role.as_str() {
        "touch allocation" => touch(buffer),
        "touch mapping" => touch(mapped),
        "touch pinned" => touch(host as u64),
        "free early" => fill(&context.default_stream(), buffer, 0, 1).unwrap(),
        "leak" => _ = allocate(77).unwrap(),
        _ => panic!("unknown role {role}"),
    }
    free(buffer).unwrap();
    unpin(host).unwrap();
    tear_down(mapped, PAGE);
}

#[test]
fn device_addresses_fault_on_the_host_and_pinned_ones_do_not() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    for role in ["touch allocation", "touch mapping"] {
        assert_eq!(run(&gpu, role, false).0.signal(), Some(libc::SIGSEGV), "{role}");
    }
    let (status, stderr) = run(&gpu, "touch pinned", false);
    assert_eq!((status.code(), stderr.as_str()), (Some(0), ""));
}

#[test]
fn a_violation_fails_a_process_with_no_harness() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (status, stderr) = run(&gpu, "free early", true);
    assert_eq!(status.code(), Some(70));
    assert!(stderr.contains("violation: cuMemFree: "), "{stderr}");
}

#[test]
fn a_leak_fails_a_process_with_no_harness_unless_allowed() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (status, stderr) = run(&gpu, "leak", false);
    assert_eq!(status.code(), Some(70));
    assert!(stderr.contains("leak: allocation of 77 bytes"), "{stderr}");
    assert_eq!(run(&gpu, "leak", true).0.code(), Some(0));
}
