//! What a pool says about itself.

use crate::rig::*;
use device_buddy::{
    BlockKind::{Arena, Free},
    BlockState::{Idle, Live},
    Stats,
    backend::Backend,
};

on_every_backend!(
    a_new_pool_counts_nothing,
    the_figures_follow_each_allocation_and_free,
    peaks_last_until_they_are_reset,
    metadata_grows_with_the_free_blocks,
    the_walk_shows_every_block_and_its_buddies,
);

fn a_new_pool_counts_nothing<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let mut stats = audit(&pool);
    stats.metadata_bytes = 0;
    assert_eq!(stats, Stats::default());
    assert_eq!(pool.blocks(), []);
}

fn the_figures_follow_each_allocation_and_free<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let small = pool.alloc_uninit::<f32>(250).unwrap();
    let _large = pool.alloc_bytes(MIB).unwrap();
    let (small_size, large_size) = (1024 + rig.header(), MIB + rig.header());
    let tail = 2 * MIB - small_size - large_size;

    let stats = audit(&pool);
    assert_eq!((stats.live_blocks, stats.requested_bytes), (2, MIB + 1000));
    assert_eq!((stats.live_bytes, stats.idle_bytes), (small_size + large_size, tail));
    assert_eq!((stats.reserved_bytes, stats.chunks), (2 * MIB, 1));
    assert_eq!((stats.fenced_bytes, stats.lost_bytes, stats.corrupt_blocks), (0, 0, 0));

    drop(small);
    let stats = audit(&pool);
    assert_eq!((stats.live_blocks, stats.requested_bytes), (1, MIB));
    assert_eq!((stats.live_bytes, stats.idle_bytes), (large_size, small_size + tail));
    assert_eq!(stats.largest_free_block, rig.filling(tail));
}

fn peaks_last_until_they_are_reset<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let peaks = || {
        let stats = audit(&pool);
        [stats.peak_requested_bytes, stats.peak_live_bytes, stats.peak_reserved_bytes]
    };
    let size = rig.filling(2 * MIB) - 1;
    let _kept = pool.alloc_bytes(size).unwrap();
    drop(pool.alloc_bytes(size).unwrap());
    pool.trim().unwrap();
    assert_eq!(peaks(), [2 * size, 4 * MIB, 4 * MIB]);
    pool.reset_peaks();
    assert_eq!(peaks(), [size, 2 * MIB, 2 * MIB]);
    drop(pool.alloc_bytes(rig.filling(KIB)).unwrap());
    assert_eq!(peaks(), [size + rig.filling(KIB), 2 * MIB + KIB, 4 * MIB]);
}

fn metadata_grows_with_the_free_blocks<B: Backend>(rig: &Rig<B>) {
    let pool = rig.uncached_pool();
    let before = audit(&pool).metadata_bytes;
    let held: Vec<_> = (0..2000).map(|_| pool.alloc_bytes(1).unwrap()).collect();
    let _every_other: Vec<_> = held.into_iter().step_by(2).collect();
    let per_block = (audit(&pool).metadata_bytes - before) / 2000;
    assert!((4..=128).contains(&per_block), "{per_block} bytes a block");
}

fn the_walk_shows_every_block_and_its_buddies<B: Backend>(rig: &Rig<B>) {
    let pool = rig.uncached_pool();
    let [first, second, third] = [1000, 2000, 3000].map(|size| pool.alloc_bytes(size).unwrap());
    drop(second);
    let blocks = pool.blocks();
    let seen: Vec<_> = blocks.iter().map(|it| (it.kind, it.state, it.requested)).collect();
    assert_eq!(seen, [(Arena, Live, 1000), (Free, Idle, 0), (Arena, Live, 3000), (Free, Idle, 0)]);
    assert_eq!([blocks[0].address, blocks[2].address], [first.address(), third.address()]);
    assert_eq!(blocks[0].start + rig.header(), blocks[0].address);
    assert_eq!((blocks[0].left, blocks[3].right), (None, None));
    assert_eq!(blocks.iter().map(|block| block.size).sum::<usize>(), 2 * MIB);
    for pair in blocks.windows(2) {
        assert_eq!((pair[0].right, pair[1].left), (Some(pair[1].start), Some(pair[0].start)));
        assert_eq!((pair[0].start + pair[0].size, pair[0].chunk), (pair[1].start, pair[1].chunk));
    }

    drop(first);
    let _successor = pool.alloc_bytes(1000).unwrap();
    let successor = pool.blocks()[0];
    assert_eq!((successor.kind, successor.start), (Arena, blocks[0].start));
    assert_ne!(successor.generation, blocks[0].generation);
}
