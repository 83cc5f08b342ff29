//! Memory that is freed while the device still has work. `Sim` panics if it is returned too soon.

use crate::{probe::Probe, rig::*};
use device_buddy::{BadFree, BlockKind, BlockState, Error, Pool, backend::Sim};

on_sim!(
    an_idle_device_gets_a_huge_block_back_at_once,
    a_huge_block_waits_behind_its_fence_and_the_host_does_not,
    a_fenced_block_is_reused_rather_than_running_out,
    a_fenced_block_is_waited_for_rather_than_running_out,
    ordinary_blocks_are_reused_without_waiting,
    trimming_waits_once_for_all_that_it_returns,
    dropping_the_pool_waits_for_its_work,
    a_fenced_block_is_free_already,
);

fn stalled(rig: &Rig<Sim>) -> (Pool<Probe<Sim>>, Sim) {
    let pool = rig.pool_with(|pool| pool.huge_threshold(8 * MIB).limit(20 * MIB));
    let sim = pool.backend().inner.clone();
    sim.stall();
    (pool, sim)
}

fn use_and_drop(pool: &Pool<Probe<Sim>>, size: usize) -> usize {
    pool.alloc_zeroed::<u8>(size).unwrap().address()
}

fn an_idle_device_gets_a_huge_block_back_at_once(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    sim.resume();
    use_and_drop(&pool, 8 * MIB);
    assert_eq!((audit(&pool).reserved_bytes, sim.stats().regions), (0, 0));
}

fn a_huge_block_waits_behind_its_fence_and_the_host_does_not(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    use_and_drop(&pool, 8 * MIB);
    let block = pool.blocks()[0];
    assert_eq!((block.kind, block.state), (BlockKind::Huge, BlockState::Fenced));
    use_and_drop(&pool, 1);
    let stats = audit(&pool);
    assert_eq!((stats.live_bytes, stats.fenced_bytes, stats.idle_bytes), (0, 8 * MIB, 2 * MIB));

    // The next request that the thread's cache does not serve returns it.
    sim.resume();
    use_and_drop(&pool, MIB);
    let stats = audit(&pool);
    assert_eq!((stats.fenced_bytes, stats.reserved_bytes), (0, 2 * MIB));
    assert_eq!(sim.stats().host_waits, 0);
}

fn a_fenced_block_is_reused_rather_than_running_out(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    assert_eq!(use_and_drop(&pool, 12 * MIB), use_and_drop(&pool, 12 * MIB));
    assert_eq!((sim.stats().host_waits, audit(&pool).peak_reserved_bytes), (0, 12 * MIB));
}

fn a_fenced_block_is_waited_for_rather_than_running_out(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    use_and_drop(&pool, 12 * MIB);
    use_and_drop(&pool, 14 * MIB);
    assert_eq!((sim.stats().host_waits, audit(&pool).peak_reserved_bytes), (1, 14 * MIB));
}

fn ordinary_blocks_are_reused_without_waiting(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    assert_eq!(use_and_drop(&pool, MIB), use_and_drop(&pool, MIB));
    assert_eq!(sim.stats().host_waits, 0);
}

fn trimming_waits_once_for_all_that_it_returns(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    drop([2, 2, 8].map(|size| pool.alloc_zeroed::<u8>(size * MIB).unwrap()));
    assert_eq!([pool.trim(), pool.trim()], [Ok(12 * MIB), Ok(0)]);
    assert_eq!((sim.stats().host_waits, audit(&pool).fenced_bytes), (1, 0));
}

fn dropping_the_pool_waits_for_its_work(rig: &Rig<Sim>) {
    let (pool, sim) = stalled(rig);
    use_and_drop(&pool, MIB);
    use_and_drop(&pool, 8 * MIB);
    drop(pool);
    let stats = sim.stats();
    assert_eq!((stats.host_waits, stats.reserved_bytes, stats.regions), (1, 0, 0));
}

fn a_fenced_block_is_free_already(rig: &Rig<Sim>) {
    let (pool, _sim) = stalled(rig);
    let address = pool.alloc_zeroed::<u8>(8 * MIB).unwrap().into_raw();
    // SAFETY: the block is ours and unused, and no other block gets its address in between.
    let [first, second] = [(); 2].map(|()| unsafe { pool.free_raw(address) });
    assert_eq!((first, audit(&pool).fenced_bytes), (Ok(()), 8 * MIB));
    assert_fails!(second, Error::BadFree { reason: BadFree::DoubleFree, .. });
}
