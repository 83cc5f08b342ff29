//! Buffers that grow and shrink in place.

use crate::{moving::comb, rig::*};
use device_buddy::{
    Error, Reason, Shortage,
    backend::{Backend, Sim},
};

on_addressable_backends!(
    it_keeps_its_place_and_contents_and_holds_only_its_pages,
    it_takes_idle_memory_and_stops_at_the_limit,
    its_elements_count_against_its_budget,
    it_appends_all_or_nothing,
    idle_bytes_short_of_a_page_are_not_called_fragmented,
);
on_sim!(it_shrinks_only_after_the_work_on_it);

fn it_keeps_its_place_and_contents_and_holds_only_its_pages<B: Backend>(rig: &Rig<B>) {
    let (pool, mut rng) = (rig.pool(), fastrand::Rng::with_seed(3));
    let page = pool.backend().properties().ranges.unwrap().page;
    let mut cache = pool.alloc_growable::<u8>(GIB).unwrap();
    let address = cache.address();
    cache.resize(8).unwrap();
    cache.write_from(&[7; 8]).unwrap();
    for _ in 0..12 {
        let len = rng.usize(32..7 * MIB);
        // Leaves old bytes within the last page, which growing again has to clear.
        cache.resize(len).unwrap();
        cache.view_mut(len - 8..).unwrap().write_from(&[9; 8]).unwrap();
        cache.resize(len - 4).unwrap();
        cache.resize(len).unwrap();
        assert_holds(cache.view(len - 8..).unwrap(), &[9, 9, 9, 9, 0, 0, 0, 0]);
        assert_holds(cache.view(..8).unwrap(), &[7; 8]);
        let (stats, pages) = (audit(&pool), (len + rig.header()).next_multiple_of(page));
        assert_eq!((cache.address(), stats.requested_bytes), (address, len));
        assert_eq!(stats.reserved_bytes, pages);
    }
    assert_fails!(cache.resize(GIB + 1), Error::OutOfBounds { .. });
    assert_fails!(pool.alloc_growable::<u64>(usize::MAX / 8 + 2), Error::TooLarge { .. });
    drop(cache);
    pool.trim().unwrap();
    assert_eq!(audit(&pool).chunks, 0);
}

fn it_takes_idle_memory_and_stops_at_the_limit<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.limit(16 * MIB));
    let _teeth = comb(rig, &pool);
    let mut cache = pool.alloc_growable::<u8>(GIB).unwrap();
    cache.resize(rig.filling(8 * MIB)).unwrap();
    assert_eq!(refusal(cache.resize(9 * MIB)).cause, Shortage::Limit);
    assert_eq!((cache.len(), audit(&pool).live_bytes), (rig.filling(8 * MIB), 16 * MIB));
}

fn its_elements_count_against_its_budget<B: Backend>(rig: &Rig<B>) {
    let budget = rig.pool().budget("cache", 1000);
    let (mut cache, _other) = (budget.alloc_growable::<u8>(GIB).unwrap(), budget.alloc_bytes(100));
    cache.resize(600).unwrap();
    assert_eq!(refusal(cache.resize(901)).reason, Reason::Full);
    assert_eq!(refusal(cache.resize(1001)).reason, Reason::TooLarge);
    assert_eq!(budget.usage().requested_bytes, 700);
    cache.resize(50).unwrap();
    assert_eq!(budget.usage().requested_bytes, 150);
    drop(cache);
    assert_eq!((budget.usage().requested_bytes, budget.usage().buffers), (100, 1));
}

fn it_appends_all_or_nothing<B: Backend>(rig: &Rig<B>) {
    let budget = rig.pool().budget("cache", 20);
    let mut cache = budget.alloc_growable::<u32>(8).unwrap();
    for values in [&[1, 2][..], &[], &[3]] {
        cache.extend_from_slice(values).unwrap();
    }
    assert_eq!(refusal(cache.extend_from_slice(&[4; 3])).cause, Shortage::Budget);
    assert_fails!(cache.extend_from_slice(&[4; 6]), Error::OutOfBounds { end: 9, len: 8, .. });
    assert_holds(cache.as_view(), &[1, 2, 3]);
    assert_eq!(budget.usage().requested_bytes, 12);
}

fn idle_bytes_short_of_a_page_are_not_called_fragmented<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.limit(4 * MIB));
    let page = pool.backend().properties().ranges.unwrap().page;
    let _weights = pool.alloc_bytes(rig.filling(2 * MIB - KIB)).unwrap();
    let mut cache = pool.alloc_growable::<u8>(GIB).unwrap();
    cache.resize(rig.filling(2 * MIB)).unwrap();
    let another = pool.alloc_growable::<u8>(GIB).and_then(|mut another| another.resize(1));
    for refused in [refusal(cache.extend_from_slice(&[1])), refusal(another)] {
        assert_eq!((refused.reason, refused.requested), (Reason::Full, page), "{refused}");
        assert_eq!(refused.idle_bytes, KIB);
    }
}

#[test]
fn addresses_that_cannot_be_had_are_the_request() {
    let pool = device_buddy::Pool::builder(device_buddy::backend::Host::new()).build().unwrap();
    let refused = refusal(pool.alloc_growable::<u8>(1 << 60));
    assert_eq!((refused.reason, refused.requested), (Reason::TooLarge, 1 << 60));
}

#[test]
fn growth_that_the_pool_refuses_leaves_the_budgets_peak() {
    let pool = device_buddy::Pool::builder(Sim::new()).limit(4 * MIB).build().unwrap();
    let budget = pool.budget("cache", GIB);
    let mut cache = budget.alloc_growable::<u8>(GIB).unwrap();
    cache.resize(MIB).unwrap();
    assert!(cache.resize(8 * MIB).is_err());
    assert_eq!(budget.usage().peak_requested_bytes, MIB);
}

fn it_shrinks_only_after_the_work_on_it(rig: &Rig<Sim>) {
    let pool = rig.pool();
    let sim = &pool.backend().inner;
    let reader = pool.on_stream(sim.new_stream()).unwrap();
    let mut cache = pool.alloc_growable::<u8>(GIB).unwrap();
    cache.resize(4 * MIB).unwrap();
    reader.home_stream().stall();
    let _copy = reader.alloc_uninit(4 * MIB).unwrap().init_from(&cache).unwrap();
    cache.resize(0).unwrap();
    assert_eq!((sim.stats().host_waits, audit(&pool).reserved_bytes), (1, 4 * MIB));
}
