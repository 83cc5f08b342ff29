//! The user's own wgpu callbacks, which run within the pool's calls and use the pool.

use crate::rig::*;
use device_buddy::{Buffer, Pool, backend::Wgpu};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

on_adapter!(a_callback_may_use_the_pool_within_any_of_its_calls);

/// Each reaches wgpu in another way. Some may find the pool full.
const CALLS: [fn(&Pool<Wgpu>); 6] = [
    |pool| drop(pool.alloc_bytes(5 * MIB)),
    |pool| (8..12).for_each(|size| drop(pool.alloc_bytes(size * MIB))),
    |pool| _ = pool.trim().unwrap(),
    |pool| pool.check_buffers().unwrap(),
    |pool| assert_eq!(pool.alloc_from_slice(&[1u8]).unwrap().read_to_vec().unwrap(), [1]),
    |pool| _ = pool.set_limit(30 * MIB),
];

/// Has a callback pending at each of the next polls. Each frees one of the `held` buffers, and makes `call`.
fn keep_pending(
    pool: &Pool<Wgpu>,
    call: fn(&Pool<Wgpu>),
    mut held: Vec<Buffer<u8, Wgpu>>,
    runs: Arc<AtomicUsize>,
) {
    let (Some(buffer), own) = (held.pop(), pool.clone()) else { return };
    pool.backend().device().queue().on_submitted_work_done(move || {
        drop(buffer);
        call(&own);
        runs.fetch_add(1, Relaxed);
        keep_pending(&own, call, held, runs);
    });
}

fn a_callback_may_use_the_pool_within_any_of_its_calls(_: &Wgpu) {
    let (done, result) = mpsc::channel();
    thread::spawn(move || {
        let (wgpu, runs) = (device_with(Default::default()), Arc::new(AtomicUsize::new(0)));
        for (is_checked, outer, inner) in
            (0..72).map(|at| (at >= 36, CALLS[at / 6 % 6], CALLS[at % 6]))
        {
            let builder = Pool::builder(wgpu.clone()).limit(32 * MIB);
            let pool = builder.red_zones(is_checked).poison(is_checked).build().unwrap();
            drop(pool.alloc_bytes(4 * MIB).unwrap());
            let held = Vec::from_iter((0..8).map(|_| pool.alloc_zeroed(100).unwrap()));
            let expected = runs.load(Relaxed) + held.len();
            keep_pending(&pool, inner, held, Arc::clone(&runs));
            outer(&pool);
            for _ in 0..8 {
                wgpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
            }
            assert_eq!((runs.load(Relaxed), pool.stats().live_bytes), (expected, 0));
        }
        done.send(()).unwrap();
    });
    result.recv_timeout(Duration::from_secs(120)).expect("no call deadlocks or fails");
}
