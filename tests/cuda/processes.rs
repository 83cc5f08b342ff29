//! What only a process of its own can show: having no driver, and exiting.

use crate::rig::*;
use device_buddy::{
    Buffer, Pool,
    backend::{BackendError, Cuda},
};
use std::{cell::RefCell, env, process::Command, sync::OnceLock};

const IS_CHILD: &str = "DEVICE_BUDDY_TEST_CHILD";

/// This test program again, running only one test of this module.
fn child(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("processes::{test}")]).env(IS_CHILD, "1");
    command
}

fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}

#[test]
fn a_missing_driver_is_a_typed_error() {
    if env::var_os(IS_CHILD).is_none() {
        return assert_passes(&mut child("a_missing_driver_is_a_typed_error"));
    }
    // SAFETY: the driver's initialisers have no preconditions.
    let loads = |name| unsafe { libloading::Library::new(name) }.is_ok();
    if ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter().any(loads) {
        return eprintln!("skipped: a driver is installed");
    }
    let error = Cuda::open(0).unwrap_err();
    assert!(matches!(error, BackendError::NoDriver(_)));
    assert_eq!(error.to_string(), "no usable driver: the CUDA library was not found");
    // SAFETY: with no driver, the handles are never used.
    let raw = unsafe { Cuda::from_raw(0, std::ptr::null_mut(), std::ptr::null_mut()) };
    assert_eq!(raw.err(), Some(error));
}

#[test]
fn a_pool_may_be_left_in_a_static_at_exit() {
    static POOL: OnceLock<Pool<Cuda>> = OnceLock::new();
    thread_local!(static HELD: RefCell<Option<Buffer<u8, Cuda>>> = const { RefCell::new(None) });

    if env::var_os(IS_CHILD).is_some() {
        let pool = POOL.get_or_init(|| Pool::builder(Cuda::open(0).unwrap()).build().unwrap());
        let side = pool.backend().stream().context().new_stream().unwrap();
        let [mut freed, mut held] = [MIB; 2].map(|size| pool.alloc_zeroed::<u8>(size).unwrap());
        side.memset_zeros(&mut freed).unwrap();
        side.memset_zeros(&mut held).unwrap();
        return HELD.set(Some(held));
    }
    let Some(gpu) = Gpu::acquire() else { return };
    let mut command = child("a_pool_may_be_left_in_a_static_at_exit");
    gpu.configure(command.env("STAND_IN_ALLOW_LEAKS", "1"));
    (0..20).for_each(|_| assert_passes(&mut command));
}
