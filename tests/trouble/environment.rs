//! Checks that `DEVICE_BUDDY_CHECK` turns on. Each setting gets a process of its own.

use crate::stray::*;
use device_buddy::{
    Pool,
    backend::{Host, Sim},
};
use std::{env, process::Command};

const IS_CHILD: &str = "DEVICE_BUDDY_TEST_CHILD";

/// The checks that a plain pool turns out to have.
fn observed() -> String {
    let pool = match Pool::builder(Host::new()).build() {
        Ok(pool) => pool,
        Err(error) => return error.to_string(),
    };
    let [buffer, freed] = [100; 2].map(|size| pool.alloc_bytes(size).unwrap());
    let (stats, holdings) = (pool.stats(), pool.leak_report().holdings);
    drop(freed);
    let has_zones = stats.requested_bytes > 200;
    if has_zones {
        pool.backend().poke(buffer.address() + 100);
    }
    let checks = [
        (has_zones, "zones"),
        (pool.stats().quarantined_bytes > 0, "poison"),
        (stats.chunks == 2, "isolate"),
        (holdings[0].site.is_some(), "sites"),
    ];
    // With no contents there is nothing to check, and so nothing to report.
    Pool::builder(Sim::new()).build().unwrap().alloc_bytes(1).unwrap().free().unwrap();
    Vec::from_iter(checks.into_iter().filter(|it| it.0).map(|it| it.1)).join(" ")
}

#[test]
fn the_variable_turns_checks_on() {
    if env::var_os(IS_CHILD).is_some() {
        return println!("<{}>", observed());
    }
    for (setting, expected) in [
        ("", "<>"),
        ("0", "<>"),
        ("sites", "<sites>"),
        ("zones", "<zones sites>"),
        ("poison", "<poison sites>"),
        ("1", "<zones poison sites>"),
        ("All, isolate", "<zones poison isolate sites>"),
        ("zone", "DEVICE_BUDDY_CHECK takes a list of"),
    ] {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "environment::the_variable_turns_checks_on", "--nocapture"]);
        let output = child.env(IS_CHILD, "1").env("DEVICE_BUDDY_CHECK", setting).output().unwrap();
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success() && stdout.contains(expected), "{setting}: {output:?}");
        let is_reported = stderr.contains("device-buddy: a write past the end of the buffer");
        assert_eq!(is_reported, expected.contains("zones"), "{setting}: {stderr}");
    }
}
