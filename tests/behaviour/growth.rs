//! How a pool takes memory from its backend and gives it back.

use crate::{
    handles::{Handles, MAX_CHUNK},
    probe::Probe,
    rig::*,
};
use device_buddy::{
    BlockKind, Growth, Pool, Shortage,
    backend::{Backend, Sim},
};

on_every_backend!(
    the_default_step_follows_the_growth_mode,
    the_first_and_later_chunks_have_their_own_sizes,
    one_large_request_does_not_set_the_size_of_later_chunks,
    blocks_merge_in_any_order_but_never_across_chunks,
    the_closest_fitting_hole_is_taken,
    reserve_makes_room_for_one_block,
    trim_returns_only_what_is_idle,
    a_huge_block_is_a_chunk_of_its_own,
    a_free_block_serves_a_huge_request,
    a_repeated_workload_makes_no_backend_call,
    a_full_range_is_followed_by_another,
);
on_sim!(many_equal_blocks_reserve_little_more_than_they_need, the_default_huge_threshold);

fn the_default_step_follows_the_growth_mode<B: Backend>(rig: &Rig<B>) {
    let pool = rig.builder().build().unwrap();
    assert_eq!(tracker(&pool).calls, 0);
    drop(pool.alloc_bytes(MIB + 1).unwrap());
    let step = match rig.growth {
        Growth::Range => 2 * MIB,
        _ if rig.is_opaque() => (MIB + 1).next_multiple_of(pool.alignment()),
        _ => 64 * MIB,
    };
    assert_eq!((pool.growth(), audit(&pool).reserved_bytes), (rig.growth, step));
    // Small blocks have memory of their own, so that cached ones do not split the large free blocks.
    drop(pool.alloc_bytes(1).unwrap());
    let small_step = if rig.is_opaque() { 256 * KIB } else { 2 * MIB };
    assert_eq!(audit(&pool).reserved_bytes, step + small_step);
}

fn the_first_and_later_chunks_have_their_own_sizes<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.first_chunk_size(8 * MIB).chunk_size(4 * MIB));
    let mut held = Vec::new();
    for reserved in [8, 8, 8, 8, 12, 12, 16] {
        held.push(pool.alloc_bytes(rig.filling(2 * MIB)).unwrap());
        assert_eq!(audit(&pool).reserved_bytes, reserved * MIB);
    }
    assert_eq!(audit(&pool).chunks, if rig.growth == Growth::Range { 1 } else { 3 });
}

fn one_large_request_does_not_set_the_size_of_later_chunks<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.chunk_size(MIB));
    let _held = [10, 256 * MIB, MIB].map(|size| pool.alloc_bytes(size).unwrap());
    assert!(audit(&pool).reserved_bytes <= 262 * MIB, "{pool:?}");
}

fn many_equal_blocks_reserve_little_more_than_they_need(rig: &Rig<Sim>) {
    let pool = rig.pool_with(|pool| pool.chunk_size(MIB));
    let _held: Vec<_> = (0..17 * 16).map(|_| pool.alloc_bytes(64 * MIB).unwrap()).collect();
    assert_eq!(audit(&pool).reserved_bytes, 17 * GIB);
}

fn blocks_merge_in_any_order_but_never_across_chunks<B: Backend>(rig: &Rig<B>) {
    for order in 0..24 {
        let pool = rig.uncached_pool();
        let mut held = Vec::from([MIB; 4].map(|it| pool.alloc_bytes(rig.filling(it)).unwrap()));
        // The digits of `order` in the factorial base pick one of the 24 permutations.
        for at in [order / 6, order / 2 % 3, order % 2, 0] {
            drop(held.remove(at));
        }
        let sizes: Vec<_> = pool.blocks().iter().map(|block| block.size / MIB).collect();
        let starts = pool.blocks().into_iter().map(|block| block.start);
        assert!(starts.eq(tracker(&pool).regions.iter().map(|&(start, _)| start)));

        drop(pool.alloc_bytes(rig.filling(4 * MIB)).unwrap());
        let expected = if rig.growth == Growth::Range { (vec![4], 4) } else { (vec![2, 2], 8) };
        assert_eq!((sizes, pool.trim().unwrap() / MIB), expected);
        assert_eq!(audit(&pool).chunks, 0);
    }
}

fn the_closest_fitting_hole_is_taken<B: Backend>(rig: &Rig<B>) {
    let pool = rig.uncached_pool();
    let [large, _a, small, _b, medium, _c] =
        [64, 1, 4, 1, 16, 1].map(|size| pool.alloc_bytes(size * KIB).unwrap());
    let holes = [&medium, &small, &large].map(|hole| hole.address());
    drop((large, small, medium));
    let taken = [15, 4, 17].map(|size| pool.alloc_bytes(size * KIB).unwrap());
    assert_eq!(taken.each_ref().map(|buffer| buffer.address()), holes);
}

fn reserve_makes_room_for_one_block<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let _live = pool.alloc_bytes(MIB).unwrap();
    pool.reserve(10 * MIB).unwrap();
    let warm = audit(&pool);
    assert_eq!(warm.live_blocks, 1);
    assert!((10 * MIB..12 * MIB).contains(&warm.largest_free_block), "{warm:?}");
    pool.reserve(10 * MIB).unwrap();
    let _all = pool.alloc_bytes(10 * MIB).unwrap();
    assert_eq!(audit(&pool).backend_calls, warm.backend_calls);
}

fn trim_returns_only_what_is_idle<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let [first, second, third] = [2 * MIB; 3].map(|it| pool.alloc_bytes(rig.filling(it)).unwrap());
    assert_eq!(pool.trim(), Ok(0));
    drop((first, third));
    assert_eq!(pool.trim(), Ok(4 * MIB));
    assert_eq!(audit(&pool).reserved_bytes, 2 * MIB);
    drop(second);
    assert_eq!([pool.trim(), pool.trim()], [Ok(2 * MIB), Ok(0)]);
    assert_eq!(audit(&pool).chunks, 0);
    assert_holds(&pool.alloc_from_slice(&[1u8]).unwrap(), &[1]);
}

fn a_huge_block_is_a_chunk_of_its_own<B: Backend>(rig: &Rig<B>) {
    let threshold = rig.filling(4 * MIB);
    let pool = rig.pool_with(|pool| pool.huge_threshold(threshold));
    let _ordinary = pool.alloc_bytes(threshold - 1).unwrap();
    let huge = pool.alloc_bytes(threshold).unwrap();
    let kinds: Vec<_> = pool.blocks().iter().map(|block| block.kind).collect();
    assert_eq!(kinds, [BlockKind::Arena, BlockKind::Huge]);
    let stats = audit(&pool);
    assert_eq!((stats.live_blocks, stats.chunks, stats.requested_bytes), (2, 2, 2 * threshold - 1));
    assert_eq!((stats.live_bytes, stats.peak_reserved_bytes), (8 * MIB, 8 * MIB));

    drop(huge);
    let stats = audit(&pool);
    assert_eq!((stats.live_bytes, stats.idle_bytes), (4 * MIB, 0));
    // A real device may not have reached the fence yet.
    assert_eq!(stats.reserved_bytes - stats.fenced_bytes, 4 * MIB);
}

fn a_free_block_serves_a_huge_request<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.huge_threshold(MIB));
    pool.reserve(8 * MIB).unwrap();
    let calls = audit(&pool).backend_calls;
    drop(pool.alloc_bytes(8 * MIB).unwrap());
    assert_eq!(audit(&pool).backend_calls, calls);
}

fn the_default_huge_threshold(rig: &Rig<Sim>) {
    let pool = rig.builder().build().unwrap();
    drop([GIB - 256, GIB].map(|size| pool.alloc_bytes(size).unwrap()));
    let kept = if rig.growth == Growth::Range { 2 * GIB } else { GIB };
    assert_eq!(audit(&pool).reserved_bytes, kept);
}

fn assert_warm_after<B: Backend>(warm_up: usize, pool: &Pool<Probe<B>>) {
    let step = || {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut held = Vec::new();
        for _ in 0..300 {
            let bits = rng.u32(8..22);
            held.push(pool.alloc_bytes(rng.usize(1..1 << bits)).unwrap());
            if rng.bool() {
                held.swap_remove(rng.usize(..held.len()));
            }
        }
    };
    (0..warm_up).for_each(|_| step());
    let calls = tracker(pool).calls;
    (0..20).for_each(|_| step());
    assert_eq!(tracker(pool).calls, calls);
}

fn a_repeated_workload_makes_no_backend_call<B: Backend>(rig: &Rig<B>) {
    assert_warm_after(1, &rig.uncached_pool());
    // In opaque memory the chunks of small blocks start small, and the second step may add one for the cache.
    assert_warm_after(1 + usize::from(rig.is_opaque()), &rig.builder().build().unwrap());
    // Here cached blocks lie among the large ones, so the second step is placed unlike the first.
    assert_warm_after(2, &rig.pool());
}

fn a_full_range_is_followed_by_another<B: Backend>(rig: &Rig<B>) {
    let backend = rig.backend();
    let mut properties = backend.properties();
    properties.ranges.iter_mut().for_each(|ranges| ranges.span = 4 * MIB);
    backend.tracker.lock().properties = Some(properties);
    let pool = Pool::builder(backend).growth(rig.growth).chunk_size(4 * MIB).build().unwrap();
    let held = [2, 2, 2, 10].map(|size| pool.alloc_bytes(rig.filling(size * MIB)).unwrap());
    let sizes: Vec<_> = tracker(&pool).regions.iter().map(|(_, size)| size / MIB).collect();
    assert_eq!(sizes, [4, 4, 10]);
    drop(held);
    assert_eq!(pool.trim(), Ok(18 * MIB));
}

#[test]
fn chunks_stay_within_what_one_handle_can_hold() {
    let pool = Pool::builder(Handles).chunk_size(GIB).build().unwrap();
    let [first, second] = [MAX_CHUNK, 1].map(|size| pool.alloc_bytes(size).unwrap());
    assert_eq!((first.address(), second.address()), (0, 0));
    assert!(!std::ptr::eq(first.handle().unwrap(), second.handle().unwrap()));
    assert_eq!(second.handle().unwrap().lock().unwrap().len(), MAX_CHUNK);
    assert_eq!(refusal(pool.alloc_bytes(MAX_CHUNK + 1)).cause, Shortage::Backend);
}
