//! `device-buddy replay --backend wgpu`.

use device_buddy::backend::Wgpu;
use std::{
    io::Write,
    process::{Command, Output, Stdio},
};

on_adapter!(a_replay_is_verified_with_and_without_a_plan);

const LOG: &str = "Action,Pointer,Size
allocate,0x1,3145729\nallocate,0x2,7\nallocate,0x3,70000001\nfree,0x1,3145729
allocate,0x4,2097154\nfree,0x2,7\nfree,0x3,70000001\nfree,0x4,2097154\n";

fn replay(options: &[&str], environment: &[(&str, &str)]) -> Output {
    // A bundle has the command at another path.
    let program = std::env::var_os("DEVICE_BUDDY_COMMAND");
    let mut command = Command::new(program.unwrap_or(env!("CARGO_BIN_EXE_device-buddy").into()));
    command.args(["replay", "-", "--backend", "wgpu", "--json"]).args(options);
    command.envs(environment.iter().copied());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // With no adapter it exits without reading.
    _ = child.stdin.take().unwrap().write_all(LOG.as_bytes());
    child.wait_with_output().unwrap()
}

fn a_replay_is_verified_with_and_without_a_plan(wgpu: &Wgpu) {
    for (options, chunks) in [(&["--verify"][..], 3), (&["--verify", "--planned"], 1)] {
        let output = replay(options, &[]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains(&format!("adapter: {wgpu}")), "{said}");
        let row: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(row["peak_live_bytes"], 3145729 + 7 + 70000001);
        assert_eq!(row["backend_calls"], chunks, "{row}");
    }
    assert_eq!(replay(&["--limit", "64MiB"], &[]).status.code(), Some(1));
    assert_eq!(replay(&["--growth", "range"], &[]).status.code(), Some(2));
}

#[test]
fn no_adapter_is_bad_usage() {
    let output = replay(&[], &[("WGPU_BACKEND", "noop")]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("wgpu finds no adapter"));
}
