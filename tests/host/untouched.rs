//! Pages that pools have been granted, and that the system still counts as free.

use crate::rig::*;
use device_buddy::{
    Growth, Limit, Pool, Shortage,
    backend::{Backend, Host},
};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

fn free() -> usize {
    Host::new().free_and_total().unwrap().0
}

#[test]
fn leave_free_counts_the_untouched_pages_of_every_pool() {
    in_own_process(|| {
        // In shares of the machine, so that what other processes do meanwhile is small beside them.
        let (eighth, builder) = (free() / 8, || Pool::builder(Host::new()));
        let limited = builder().limit(Limit::LeaveFree(4 * eighth)).build().unwrap();
        for other in [builder(), builder().growth(Growth::Chunks), builder().isolate(true)] {
            for holder in [other.build().unwrap(), limited.clone()] {
                let held = holder.alloc_bytes(3 * eighth).unwrap();
                assert_eq!(refusal(limited.alloc_bytes(3 * eighth)).cause, Shortage::Limit);
                drop(held);
                holder.trim().unwrap();
                drop(limited.alloc_bytes(3 * eighth).unwrap());
                limited.trim().unwrap();
            }
        }
    });
}

#[test]
fn a_child_that_is_forked_during_a_count_can_use_a_new_pool() {
    let child_succeeds = |_: &u32| {
        // SAFETY: the child uses only `malloc`, which survives a fork, and a pool of its own.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: this takes no pointer. The signal ends a child that hangs.
            unsafe { libc::alarm(20) };
            let has_failed = pool().alloc_bytes(MIB).is_err();
            // SAFETY: this ends the child before it can return into the test harness.
            unsafe { libc::_exit(has_failed.into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is valid for the write.
        unsafe { libc::waitpid(child, &mut status, 0) };
        status == 0
    };
    in_own_process(|| {
        let (busy, is_over) = (pool(), AtomicBool::new(false));
        let count = || {
            let _untouched = busy.alloc_bytes(256 * MIB).unwrap();
            free();
        };
        count();
        let successes = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    count();
                    busy.trim().unwrap();
                }
            });
            let successes = (0..50).take_while(child_succeeds).count();
            is_over.store(true, Relaxed);
            successes
        });
        assert_eq!(successes, 50);
    });
}
