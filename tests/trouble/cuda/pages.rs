//! What pages cost in driver calls, and uploads that the host does not wait for.

use super::{contents, rig::*};
use stand_in_cuda::StandIn;

fn calls(driver: &StandIn) -> [u64; 5] {
    ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease"]
        .map(|it| driver.calls_to(it))
}

fn calls_in(driver: &StandIn, work: impl FnOnce()) -> [u64; 5] {
    let before = calls(driver);
    work();
    std::array::from_fn(|at| calls(driver)[at] - before[at])
}

#[test]
fn pages_move_by_being_mapped_again_with_one_grant_for_the_run() {
    for is_limit in [true, false] {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let driver = gpu.stand_in().unwrap();
        let pool = builder_on(&context().default_stream()).thread_cache(0);
        let pool = pool.limit(if is_limit { 24 * MIB } else { 48 * MIB }).build().unwrap();
        driver.set_memory(0, 24 * MIB);
        let mut first = None;
        assert_eq!(calls_in(driver, || first = pool.alloc_bytes(16 * MIB).ok()), [8, 8, 1, 0, 0]);
        let _anchor = pool.alloc_bytes(4 * MIB).unwrap();
        drop(first);
        let [created, mapped, granted, _, released] =
            calls_in(driver, || drop(pool.alloc_bytes(20 * MIB).unwrap()));
        assert_eq!([mapped, granted, released], [10, 1, 0]);
        // A full device shows only by creations that fail.
        assert!(created == 2 || (!is_limit && created <= 5), "{created}");
        assert_eq!(driver.used_memory(0), pool.stats().reserved_bytes);
    }
}

#[test]
fn a_warm_request_of_growable_buffers_makes_no_driver_call() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, pool) = (gpu.stand_in().unwrap(), pool_on(&context().new_stream().unwrap()));
    let request = || {
        let mut caches =
            Vec::from_iter((0..8).map(|_| pool.alloc_growable::<u8>(60 * MIB).unwrap()));
        caches.iter_mut().zip(1..).for_each(|(cache, count)| cache.reserve(count * MIB).unwrap());
    };
    request();
    let before = driver.calls();
    request();
    assert_eq!(driver.calls(), before);
}

#[test]
fn small_uploads_wait_only_once_the_staging_memory_is_full() {
    let Some(gpu) = Gpu::acquire() else { return };
    let pool = pool_on(&context().new_stream().unwrap());
    let waits = || gpu.stand_in().map_or(0, StandIn::host_waits);
    let (mut rng, mut uploads, before) = (fastrand::Rng::with_seed(5), Vec::new(), waits());
    for value in 0..120 {
        let values = vec![value; if value < 60 { rng.usize(1..9000) } else { rng.usize(1..MIB) }];
        uploads.push((pool.alloc_from_slice::<u8>(&values).unwrap(), values));
        assert!(value >= 60 || waits() == before);
    }
    uploads.iter().for_each(|(buffer, values)| assert!(buffer.read_to_vec().unwrap() == *values));
}

#[test]
fn contents_survive_growth_moving_sleep_and_failures_in_any_order() {
    for seed in 0..40 {
        let mut script = vec![0; 400 + seed % 2 * 4];
        fastrand::Rng::with_seed(seed as u64).fill(&mut script);
        contents::run(&script);
    }
}
