//! The sizes of chunks under the default settings.

use crate::rig::*;
use device_buddy::{Pool, Steps, backend::Wgpu};

on_adapter!(
    weights_fill_a_limit,
    growing_requests_leave_no_trail_of_chunks,
    a_small_buffer_does_not_keep_a_large_chunk_near_the_limit,
    an_aligned_request_near_the_limit_takes_one_chunk,
    a_reserve_serves_uploads_too,
    a_planned_step_may_be_larger_than_one_buffer,
);

fn weights_fill_a_limit(wgpu: &Wgpu) {
    let pool = Pool::builder(wgpu.clone()).limit(109 * MIB).build().unwrap();
    let layer =
        || (pool.alloc_bytes(9 * MIB).unwrap(), pool.alloc_from_slice(&[0u8; 12 * KIB]).unwrap());
    let _layers = [(); 12].map(|()| layer());
    assert_eq!(pool.stats().reserved_bytes, 108 * MIB + 256 * KIB);
}

fn growing_requests_leave_no_trail_of_chunks(wgpu: &Wgpu) {
    let pool = Pool::builder(wgpu.clone()).build().unwrap();
    (1..200).for_each(|step| drop(pool.alloc_bytes(2 * MIB + step * 64 * KIB).unwrap()));
    let stats = pool.stats();
    assert!(stats.peak_reserved_bytes <= 2 * stats.peak_live_bytes + 32 * MIB, "{stats:?}");
}

fn a_small_buffer_does_not_keep_a_large_chunk_near_the_limit(wgpu: &Wgpu) {
    let pool = Pool::builder(wgpu.clone()).limit(64 * MIB).build().unwrap();
    drop(pool.alloc_bytes(50 * MIB).unwrap());
    let _small = pool.alloc_bytes(2 * MIB).unwrap();
    pool.alloc_bytes(60 * MIB).unwrap();
}

fn an_aligned_request_near_the_limit_takes_one_chunk(wgpu: &Wgpu) {
    let pool = Pool::builder(wgpu.clone()).limit(64 * MIB).build().unwrap();
    let _both = (pool.alloc_bytes(48 * MIB).unwrap(), pool.alloc_aligned::<u8>(MIB, MIB).unwrap());
    assert_eq!(pool.stats().backend_calls, 2);
}

fn a_reserve_serves_uploads_too(wgpu: &Wgpu) {
    let pool = Pool::builder(wgpu.clone()).build().unwrap();
    pool.reserve(8 * MIB).unwrap();
    let _both = (pool.alloc_from_slice(&[0u8; 100]).unwrap(), pool.alloc_bytes(4 * MIB).unwrap());
    assert_eq!(pool.stats().backend_calls, 1);
}

fn a_planned_step_may_be_larger_than_one_buffer(_: &Wgpu) {
    let wgpu = device_with(wgpu::Limits { max_buffer_size: MIB as u64, ..Default::default() });
    let pool = Pool::builder(wgpu).build().unwrap();
    let mut steps = Steps::new(&pool).unwrap();
    for _ in 0..3 {
        let (step, mut rng, mut live) =
            (steps.begin().unwrap(), fastrand::Rng::with_seed(1), Vec::new());
        for seed in 0..40 {
            let bytes = noise(rng.usize(1..=600 * KIB), seed);
            live.push((step.alloc_from_slice(&bytes).unwrap(), bytes));
            if live.len() > 12 {
                let (buffer, bytes) = live.swap_remove(rng.usize(..12));
                assert!(buffer.read_to_vec().unwrap() == bytes);
            }
        }
    }
    let stats = steps.stats();
    assert_eq!((stats.served, stats.strayed), (80, 0));
    assert!((3 * MIB..stats.lower_bound_bytes * 5 / 4).contains(&stats.region_bytes), "{stats:?}");
    drop(steps);
    assert_eq!(pool.stats().live_bytes, 0);
}
