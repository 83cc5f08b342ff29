//! A thread's cache, beside other threads that use the pool, read it or drain it.

use crate::rig::{ONE_PAGE, PAGE, Subject, builder, explore, finish, spawn_on};
use device_buddy::{
    Growth,
    backend::{Host, Sim},
};

#[test]
fn a_cached_block_is_reused_while_its_buddy_merges_and_splits() {
    explore(4, |growth| {
        let pool = builder(Host::new(), growth).build().unwrap();
        let [buddy, mine] = [200, 200].map(|size| pool.alloc_bytes(size).unwrap());
        let address = mine.address();
        let other = spawn_on(&pool, |pool| {
            assert_eq!(buddy.free(), Ok(()));
            pool.alloc_bytes(64).unwrap()
        });
        drop(mine);
        let again = pool.alloc_bytes(200).unwrap();
        assert_eq!(again.address(), address);
        let live = vec![again, other.join().unwrap()];
        finish(pool, live);
    });
}

#[test]
fn a_drain_meets_the_owners_allocations_and_frees() {
    fn scenario<B: Subject>(growth: Growth) {
        let pool = builder(B::default(), growth).build().unwrap();
        let [first, second] = [200, 200].map(|size| pool.alloc_bytes(size).unwrap());
        drop(first);
        let drainer = spawn_on(&pool, |pool| {
            pool.trim().unwrap();
            pool.alloc_bytes(200).unwrap()
        });
        let kept = pool.alloc_bytes(200).unwrap();
        drop(second);
        let live = vec![kept, pool.alloc_bytes(200).unwrap(), drainer.join().unwrap()];
        finish(pool, live);
    }
    explore(3, scenario::<Sim>);
    explore(3, scenario::<Host>);
}

#[test]
fn a_request_for_the_whole_limit_takes_what_another_thread_has_cached() {
    fn scenario<const FLUSHES: bool>(growth: Growth) {
        let pool = builder(Sim::new(), growth).limit(PAGE).build().unwrap();
        drop(pool.alloc_bytes(256).unwrap());
        assert_eq!(pool.thread_cached_bytes(), 256);
        let other = spawn_on(&pool, |pool| pool.alloc_bytes(ONE_PAGE).unwrap());
        let seen = if FLUSHES { pool.flush_thread_cache() } else { pool.thread_cached_bytes() };
        assert!([0, 256].contains(&seen));
        let live = vec![other.join().unwrap()];
        finish(pool, live);
    }
    explore(4, scenario::<false>);
    explore(4, scenario::<true>);
}

#[test]
fn statistics_and_checks_see_a_cache_between_its_operations() {
    explore(4, |growth| {
        let pool = builder(Sim::new(), growth).build().unwrap();
        let buffer = pool.alloc_bytes(256).unwrap();
        let reader = spawn_on(&pool, |pool| {
            assert_eq!(pool.check(), Ok(()));
            let stats = pool.stats();
            assert_eq!(stats.live_bytes, 256 * stats.live_blocks);
            assert!(stats.live_bytes + stats.cached_bytes <= 2 * 256, "{stats:?}");
        });
        drop(buffer);
        let live = vec![pool.alloc_bytes(256).unwrap()];
        reader.join().unwrap();
        finish(pool, live);
    });
}

#[test]
fn buffers_that_change_threads_are_cached_and_counted_where_they_are_freed() {
    explore(4, |growth| {
        let pool = builder(Sim::new(), growth).build().unwrap();
        let [sent, kept] = [256, 512].map(|size| pool.alloc_bytes(size).unwrap());
        let other = spawn_on(&pool, |pool| {
            let address = sent.address();
            drop(sent);
            assert_eq!(pool.thread_cached_bytes(), 256);
            let again = pool.alloc_bytes(256).unwrap();
            assert_eq!(again.address(), address);
            again
        });
        drop(kept);
        assert_eq!(pool.thread_cached_bytes(), 512);
        drop(other.join().unwrap());
        assert_eq!(pool.thread_cached_bytes(), 768);
        finish(pool, Vec::new());
    });
}
