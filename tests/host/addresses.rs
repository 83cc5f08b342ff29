//! Pools under `ulimit -v`.

use crate::rig::*;
use device_buddy::{Growth, Pool, Reason, Shortage, backend::Host};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Runs `body` in a process that can take 1 GiB more of addresses.
fn with_one_gib(body: impl FnOnce()) {
    in_own_process(|| {
        let most = Some((status("VmSize") + GIB) as u64);
        setrlimit(Resource::As, Rlimit { current: most, maximum: most }).unwrap();
        body();
    });
}

fn vec_fits(bytes: usize) -> bool {
    std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok()
}

#[test]
fn pools_that_hold_little_leave_the_addresses_to_others() {
    with_one_gib(|| {
        let pools = [(); 16].map(|()| pool());
        let _held = pools.each_ref().map(|it| [MIB, KIB].map(|size| it.alloc_bytes(size).unwrap()));
        assert!(vec_fits(800 * MIB));
        pools[0].alloc_bytes(800 * MIB).unwrap();
    });
}

#[test]
fn a_small_buffer_does_not_keep_the_addresses_of_a_freed_large_one() {
    with_one_gib(|| {
        let pool = pool();
        drop(pool.alloc_bytes(800 * MIB).unwrap());
        let _small = pool.alloc_bytes(MIB).unwrap();
        assert!(vec_fits(900 * MIB));
        pool.alloc_bytes(900 * MIB).unwrap();
    });
}

#[test]
fn buffers_of_any_size_can_fill_the_addresses() {
    with_one_gib(|| {
        let pool = pool();
        for size in [MIB, 3 * MIB, 7 * MIB, 9 * MIB, 11 * MIB, 17 * MIB, 40 * MIB] {
            let held = Vec::from_iter(std::iter::from_fn(|| pool.alloc_bytes(size).ok()));
            assert!(held.len() * size > 900 * MIB, "{} buffers of {size} bytes", held.len());
            drop(held);
            pool.trim().unwrap();
        }
    });
}

#[test]
fn a_repeating_workload_still_gets_warm() {
    with_one_gib(|| {
        let pool = pool();
        let step = || {
            drop([KIB, 5 * MIB, MIB, 12 * MIB, 3 * MIB].map(|it| pool.alloc_bytes(it).unwrap()));
            pool.stats().backend_calls
        };
        let calls = [(); 5].map(|()| step());
        assert_eq!(calls[2], calls[4]);
    });
}

#[test]
fn idle_ranges_give_way_to_a_request_that_needs_their_addresses() {
    with_one_gib(|| {
        let pool = pool();
        let warm_up = || drop([(); 200].map(|()| pool.alloc_bytes(4 * MIB).unwrap()));
        warm_up();
        pool.alloc_bytes(800 * MIB).unwrap();
        warm_up();
        pool.alloc_growable::<u8>(800 * MIB).unwrap();
    });
}

#[test]
fn a_refusal_says_that_addresses_ran_out() {
    with_one_gib(|| {
        let builder = || Pool::builder(Host::new());
        for builder in [builder(), builder().growth(Growth::Chunks), builder().isolate(true)] {
            let pool = builder.build().unwrap();
            let _held = pool.alloc_bytes(600 * MIB).unwrap();
            for (size, reason) in [(600 * MIB, Reason::Full), (64 * GIB, Reason::TooLarge)] {
                for report in
                    [refusal(pool.alloc_bytes(size)), refusal(pool.alloc_growable::<u8>(size))]
                {
                    let text = report.to_string();
                    assert!(text.contains("addresses") && text.contains("ulimit -v"), "{text}");
                    assert_eq!((report.cause, report.reason), (Shortage::Backend, reason));
                    assert_eq!(report.requested, size);
                }
            }
        }
    });
}
