//! `Gpu` and the controls on `StandIn`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::CudaContext;
use stand_in_cuda::Gpu;

use crate::rig::*;

#[track_caller]
fn panic_message(body: impl FnOnce()) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).expect_err("a panic");
    *payload.downcast::<String>().unwrap()
}

#[test]
fn dropping_the_gpu_fails_a_test_that_ignored_a_violation() {
    let Some(rig) = Rig::new() else { return };
    free(256).unwrap_err();
    assert!(panic_message(|| drop(rig)).contains("\n  violation: cuMemFree: 0x100 is not"));
}

#[test]
fn dropping_the_gpu_fails_a_test_that_leaked() {
    let Some(rig) = Rig::new() else { return };
    for _ in 0..23 {
        allocate(7).unwrap();
    }
    let message = panic_message(|| drop(rig));
    assert!(message.contains("\n  leak: allocation of 7 bytes") && message.ends_with("and 3 more"));
}

#[test]
fn a_failed_test_keeps_its_own_message_and_the_next_starts_clean() {
    let Some(rig) = Rig::new() else { return };
    let pages = create(PAGE).unwrap();
    rig.driver().set_device_count(1);
    rig.driver().fail_all(4);
    let message = panic_message(move || {
        let _rig = rig;
        panic!("failed with {pages}")
    });
    assert!(message.starts_with("failed with"));

    let gpu = Gpu::acquire().unwrap();
    let driver = gpu.stand_in().unwrap();
    assert_eq!((driver.calls(), driver.used_memory(0)), (0, 0));
    assert_eq!(code(allocate(1)), 3);
    assert_eq!(CudaContext::device_count(), Ok(2));
}

#[test]
fn the_kth_call_fails_once_with_no_effect() {
    let Some(rig) = Rig::new() else { return };
    let before = rig.driver().calls();
    rig.driver().fail_call(2, 700);
    let buffer = allocate(1).unwrap();
    let error = free(buffer).unwrap_err();
    assert_eq!(error.error_name(), Ok(c"CUDA_ERROR_ILLEGAL_ADDRESS"));
    assert_eq!(rig.driver().used_memory(0), 1);
    free(buffer).unwrap();
    assert_eq!(rig.driver().calls(), before + 3);
    assert_eq!(["cuMemFree", "cuMemFree_v2"].map(|name| rig.driver().calls_to(name)), [2, 2]);
}

#[test]
fn faults_can_name_a_call_or_cover_all_until_cleared() {
    let Some(rig) = Rig::new() else { return };
    rig.driver().fail_next("cuMemAlloc_v2", 2);
    rig.a.synchronize().unwrap();
    assert_eq!(code(allocate(1)), 2);
    let buffer = allocate(1).unwrap();

    rig.driver().fail_all(4);
    assert_eq!([code(free(buffer)), code(rig.a.synchronize())], [4, 4]);
    rig.driver().fail_call(1, 999);
    rig.driver().fail_next("cuMemFree", 999);
    rig.driver().clear_faults();
    free(buffer).unwrap();
}

#[test]
fn the_controls_reject_typos() {
    let Some(rig) = Rig::new() else { return };
    let driver = rig.driver();
    assert!(panic_message(|| _ = driver.calls_to("cuMemAloc")).contains("no entry point"));
    assert!(panic_message(|| driver.fail_all(12345)).contains("not an error code"));
    assert!(panic_message(|| driver.set_memory(8, 1)).contains("no device 8"));
}

#[test]
fn with_no_devices_initialisation_fails() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    gpu.stand_in().unwrap().set_device_count(0);
    assert_eq!(code(CudaContext::new(0)), 100);
}
