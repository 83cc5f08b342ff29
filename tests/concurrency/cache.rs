//! What a thread's cache keeps, and how others get it back.

use crate::{probe::Probe, rig::*, workers::*};
use device_buddy::{BlockState, Error, Pool, backend::Backend};

on_host_and_sim!(
    a_freed_block_waits_for_its_threads_next_request,
    a_cached_block_serves_only_requests_that_it_holds,
    only_small_blocks_are_cached,
    a_shared_pool_refills_the_sizes_that_keep_missing,
    a_cache_stays_within_its_bound,
    a_sleeping_threads_cache_is_drained_for_a_request,
    a_sleeping_threads_cache_is_drained_by_a_trim,
    a_sleeping_thread_does_not_keep_a_dropped_pool,
    a_thread_has_a_cache_in_each_pool,
);

fn a_freed_block_waits_for_its_threads_next_request<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let address = use_and_drop(&pool, 1000);
    let cached = pool.blocks()[0];
    assert_eq!((cached.address, cached.state), (address, BlockState::Cached));
    assert_ne!(Worker::new(&pool).run(|pool| use_and_drop(pool, 1000)), address);

    let again = pool.alloc_bytes(990).unwrap();
    let live = pool.blocks()[0];
    assert_eq!((again.address(), live.state, live.requested), (address, BlockState::Live, 990));
    assert_ne!(live.generation, cached.generation);
}

fn a_cached_block_serves_only_requests_that_it_holds<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let _offset = pool.alloc_bytes(1).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (size, align) = (rng.usize(30 * KIB..40 * KIB), 1 << rng.u32(..14));
        let buffer = pool.alloc_aligned::<u8>(size, align).unwrap();
        assert_eq!(buffer.address() % align, 0);
        let block = pool.blocks().into_iter().find(|it| it.address == buffer.address()).unwrap();
        assert!((size..size + size / 7).contains(&rig.filling(block.size)), "{block:?}");
    }
}

fn a_shared_pool_refills_the_sizes_that_keep_missing<B: Backend>(rig: &Rig<B>) {
    let most_cached = |pool: &Pool<Probe<B>>, between: &dyn Fn()| {
        let (mut held, mut most) = (Vec::new(), 0);
        for count in 1..=300 {
            between();
            held.push(pool.alloc_bytes(4000).unwrap());
            let stats = pool.stats();
            assert_eq!(stats.live_blocks, count);
            assert!(stats.peak_live_bytes <= stats.live_bytes + 256);
            most = most.max(pool.thread_cached_bytes());
            assert!(most <= (count - 1) * 5 * KIB, "{most} after {count}");
        }
        pool.check().unwrap();
        most
    };
    let pool = rig.builder().build().unwrap();
    let idle = Worker::new(&pool);
    idle.run(|pool| use_and_drop(pool, 1));
    pool.reset_peaks();
    assert_eq!(most_cached(&pool, &|| ()), 0);

    for (bound, expected) in [(MIB, 16 * 4000..17 * 5 * KIB), (10 * KIB, 8000..10 * KIB)] {
        let pool = rig.builder().thread_cache(bound).build().unwrap();
        let other = Worker::new(&pool);
        let most =
            most_cached(&pool, &|| other.run(|pool| pool.alloc_bytes(1).unwrap().free().unwrap()));
        assert!(expected.contains(&most), "{most} of {bound}");
    }
}

fn only_small_blocks_are_cached<B: Backend>(rig: &Rig<B>) {
    let raised = rig.pool_with(|pool| pool.cached_size_limit(MIB - 100));
    for (pool, limit) in [(rig.pool(), 64 * KIB), (raised, MIB - 100), (rig.uncached_pool(), 0)] {
        use_and_drop(&pool, limit + 1);
        assert_eq!(pool.thread_cached_bytes(), 0);
        use_and_drop(&pool, limit);
        assert!(pool.thread_cached_bytes() >= limit);
    }
    assert_fails!(rig.builder().cached_size_limit(16 * MIB + 1).build(), Error::Config(_));
}

fn a_cache_stays_within_its_bound<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.thread_cache(100 * KIB));
    let mut rng = fastrand::Rng::with_seed(2);
    let held: Vec<_> = (0..300).map(|_| pool.alloc_bytes(rng.usize(1..8 * KIB)).unwrap()).collect();
    for buffer in held {
        drop(buffer);
        assert!(pool.thread_cached_bytes() <= 100 * KIB);
    }
    // A full cache makes room for a size that it has not seen.
    let size = rig.filling(48 * KIB);
    let address = [(); 3].map(|()| use_and_drop(&pool, size))[2];
    let block = pool.blocks().into_iter().find(|block| block.address == address);
    assert_eq!(block.map(|block| block.state), Some(BlockState::Cached));
    audit(&pool);
}

fn a_sleeping_threads_cache_is_drained_for_a_request<B: Backend>(rig: &Rig<B>) {
    let pool = fixed(rig, 48 * MIB);
    let held: Vec<_> =
        (0..3 * 4096).map(|_| pool.alloc_bytes(rig.filling(4 * KIB)).unwrap()).collect();
    let sleeper = Worker::new(&pool);
    sleeper.run(|_| drop(held));
    assert!((1..=32 * MIB).contains(&audit(&pool).cached_bytes));
    let _all = pool.alloc_bytes(rig.filling(48 * MIB)).unwrap();
    assert_eq!(sleeper.run(|pool| pool.thread_cached_bytes()), 0);
}

fn a_sleeping_threads_cache_is_drained_by_a_trim<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let sleeper = Worker::new(&pool);
    for _ in 0..2 {
        sleeper.run(|pool| use_and_drop(pool, KIB));
        assert_eq!(audit(&pool).cached_bytes, KIB + rig.header());
        assert_eq!(pool.trim(), Ok(2 * MIB));
    }
}

fn a_sleeping_thread_does_not_keep_a_dropped_pool<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let books = pool.backend().tracker.clone();
    let last = pool.alloc_bytes(KIB).unwrap();
    let mut sleeper = Worker::new(&pool);
    sleeper.run(|pool| use_and_drop(pool, KIB));
    sleeper.drop_handle();
    drop(pool);
    assert_eq!(books.lock().reserved, 2 * MIB);
    drop(last);
    assert_eq!(books.lock().reserved, 0);
}

fn a_thread_has_a_cache_in_each_pool<B: Backend>(rig: &Rig<B>) {
    // More pools than a thread has shortcuts to, and some of them replaced in each round.
    let mut pools: Vec<_> = (0..20).map(|_| rig.pool()).collect();
    for round in 0..3 {
        for (units, pool) in (1..).zip(&pools) {
            use_and_drop(pool, rig.filling(units * KIB));
        }
        for (units, pool) in (1..).zip(&pools) {
            assert_eq!([pool.thread_cached_bytes(), audit(pool).cached_bytes], [units * KIB; 2]);
        }
        pools.iter_mut().skip(round).step_by(3).for_each(|pool| *pool = rig.pool());
    }
}

#[test]
fn a_pool_whose_large_buffers_have_all_been_freed_places_the_next_as_a_new_one_would() {
    for (count, align) in (1..=6).flat_map(|count| [(count, 1), (count, 64 << 20)]) {
        let pool = device_buddy::Pool::builder(device_buddy::backend::Sim::new()).build().unwrap();
        let first = pool.alloc_bytes(1 << 20).unwrap().address();
        let sizes = (1..=count).rev().map(|mebibytes| mebibytes << 20);
        drop(pool.alloc_bytes(100 << 20).unwrap());
        drop(Vec::from_iter(sizes.map(|size| pool.alloc_aligned::<u8>(size, align).unwrap())));
        assert_eq!(pool.alloc_bytes(1 << 20).unwrap().address(), first, "after {count} at {align}");
    }
}
