//! Buffers that grow and shrink in place.

use crate::{moving::comb, rig::*};
use device_buddy::{
    Error, Growable, Pool, Reason, Shortage,
    backend::{Addressable, Backend, Host, Sim},
};

on_addressable_backends!(
    it_keeps_its_place_and_contents_and_holds_only_its_pages,
    it_takes_idle_memory_and_stops_at_the_limit,
    its_elements_count_against_its_budget,
    it_appends_all_or_nothing,
    its_capacity_is_kept_until_it_is_given_up,
    the_next_one_takes_its_pages_but_not_its_contents,
    spare_pages_go_to_whoever_needs_them,
    it_and_blocks_take_each_others_pages_until_both_are_needed,
    it_becomes_any_other_kind_of_buffer,
    an_admission_pays_for_its_pages,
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
    let pool = Pool::builder(Host::new()).build().unwrap();
    let refused = refusal(pool.alloc_growable::<u8>(1 << 60));
    assert_eq!((refused.reason, refused.requested), (Reason::TooLarge, 1 << 60));
}

#[test]
fn growth_that_the_pool_refuses_leaves_the_budgets_peak() {
    let pool = Pool::builder(Sim::new()).limit(4 * MIB).build().unwrap();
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

fn its_capacity_is_kept_until_it_is_given_up<B: Backend>(rig: &Rig<B>) {
    let budget = rig.pool().budget("cache", GIB);
    let mut cache = budget.alloc_growable::<u16>(GIB).unwrap();
    cache.reserve(4 * MIB).unwrap();
    let before = audit(&budget);
    assert_eq!(
        (cache.len(), cache.capacity(), budget.usage().requested_bytes),
        (0, 4 * MIB, 8 * MIB)
    );
    (1..=3).for_each(|value| cache.push(value).unwrap());
    cache.truncate(2);
    cache.truncate(100);
    cache.resize(4).unwrap();
    assert_holds(
        cache.view(..).unwrap().cast::<u8>().unwrap(),
        bytemuck::cast_slice(&[1u16, 2, 0, 0]),
    );
    assert_eq!(audit(&budget), before);

    cache.shrink_to_fit().unwrap();
    let (after, page) = (audit(&budget), budget.backend().properties().ranges.unwrap().page);
    assert_eq!(
        (after.growable_bytes, after.page_rounding_bytes, after.requested_bytes),
        (page, page - 8, 8)
    );
    assert_eq!(
        (after.reserved_bytes, after.backend_calls),
        (before.reserved_bytes, before.backend_calls)
    );
    assert_fails!(cache.reserve(GIB), Error::OutOfBounds { .. });
    assert_fails!(cache.reserve(usize::MAX), Error::TooLarge { .. });
}

fn the_next_one_takes_its_pages_but_not_its_contents<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    pool.alloc_growable::<u8>(900 * MIB).unwrap().extend_from_slice(&vec![9; 3 * MIB]).unwrap();
    let calls = audit(&pool).backend_calls;
    let mut next = pool.alloc_growable::<u8>(800 * MIB).unwrap();
    for len in [8, 2 * MIB + 8, 3 * MIB] {
        next.resize(len).unwrap();
        assert_holds(next.view(len - 8..).unwrap(), &[0; 8]);
    }
    assert_eq!(audit(&pool).backend_calls, calls);
}

fn spare_pages_go_to_whoever_needs_them<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.limit(16 * MIB));
    pool.alloc_growable::<u8>(GIB).unwrap().reserve(rig.filling(16 * MIB)).unwrap();
    let mut short = pool.alloc_growable::<u8>(GIB).unwrap();
    short.extend_from_slice(&[1, 2]).unwrap();
    let mut other = pool.alloc_growable::<u8>(GIB).unwrap();
    other.reserve(rig.filling(6 * MIB)).unwrap();
    let _block = pool.alloc_bytes(rig.filling(8 * MIB)).unwrap();
    assert_holds(short.as_view(), &[1, 2]);
}

fn it_and_blocks_take_each_others_pages_until_both_are_needed<B: Backend>(rig: &Rig<B>) {
    let size = rig.filling(16 * MIB);
    let block = |pool: &Pool<_>| drop(pool.alloc_bytes(size).unwrap());
    let cache = |pool: &Pool<_>| pool.alloc_growable::<u8>(GIB).unwrap().reserve(size).unwrap();
    for [first, second] in [[&block as &dyn Fn(&Pool<_>), &cache], [&cache, &block]] {
        let pool = rig.pool_with(|pool| pool.chunk_size(2 * MIB));
        [first, second].iter().for_each(|step| step(&pool));
        assert!(audit(&pool).peak_reserved_bytes <= 18 * MIB, "{:?}", audit(&pool));
        [first, second].iter().for_each(|step| step(&pool));
        let calls = audit(&pool).backend_calls;
        [first, second].iter().for_each(|step| step(&pool));
        assert_eq!(audit(&pool).backend_calls, calls);
    }
}

fn it_becomes_any_other_kind_of_buffer<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    let filled = || {
        let mut cache = pool.alloc_growable::<u8>(101).unwrap();
        cache
            .reserve(50)
            .and_then(|()| cache.extend_from(&pool.alloc_from_slice(&[1u8; 6])?))
            .unwrap();
        cache
    };
    let mut pairs = filled().cast::<u32>().unwrap_err().into_inner().cast::<u16>().unwrap();
    pairs.push(0).unwrap();
    assert_eq!((pairs.len(), pairs.capacity(), pairs.max_len()), (4, 25, 50));
    assert_holds(filled().into_shared().as_view(), &[1; 6]);
    let address = filled().into_raw();
    // SAFETY: the address is that of a raw block, which is not used again.
    unsafe { pool.free_raw(address) }.unwrap();
    pairs.free().unwrap();
    assert_eq!((audit(&pool).live_bytes, audit(&pool).growable_bytes), (0, 0));
}

fn an_admission_pays_for_its_pages<B: Backend>(rig: &Rig<B>) {
    for limit in [26 * MIB, GIB] {
        let pool = rig.pool_with(|pool| pool.limit(limit).growth(device_buddy::Growth::Range));
        let task = pool.admit(20 * MIB).unwrap();
        let mut cache = task.alloc_growable::<u8>(GIB).unwrap();
        (0..4).for_each(|_| cache.resize(cache.len() + 5 * MIB).unwrap());
        assert_eq!(refusal(cache.push(0)).cause, Shortage::Budget);
        pool.trim().unwrap();
        assert!(audit(&pool).reserved_bytes <= 30 * MIB, "{:?}", audit(&pool));
    }
}

#[test]
fn a_refusal_says_where_whole_pages_are_the_cause() {
    let pool = Pool::builder(Sim::new()).limit(8 * MIB).build().unwrap();
    let start = || pool.alloc_growable::<u8>(GIB).and_then(|mut it| it.push(1).map(|()| it));
    let _caches = [(); 4].map(|()| start().unwrap());
    let refused = refusal(start());
    assert_eq!((refused.reason, refused.growable_bytes), (Reason::PageRounding, 8 * MIB));
    assert!(refused.to_string().contains("8.00 MiB in pages"), "{refused}");
}

#[test]
fn a_vacant_range_changes_streams_only_once_its_work_has_ended() {
    let sim = Sim::new();
    let pool = Pool::builder(sim.clone()).build().unwrap();
    let side = pool.on_stream(sim.new_stream()).unwrap();
    let used = |pool: &Pool<Sim>| {
        let mut cache = pool.alloc_growable::<u8>(GIB).unwrap();
        cache.resize(MIB).map(|()| cache).unwrap()
    };
    sim.stall();
    let first = used(&pool).address();
    let other = used(&side);
    assert_ne!(other.address(), first);
    sim.resume();
    assert_eq!(used(&side).address(), first);
}

#[test]
fn its_red_zones_follow_its_end() {
    let pool =
        Pool::builder(Host::new()).red_zones(true).poison(true).on_misuse(|_| ()).build().unwrap();
    let poke = |cache: &Growable<u8>, offset: isize| {
        // SAFETY: the byte is in a red zone of the buffer's block.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<u8>(cache.address()).offset(offset).write(0)
        }
    };
    let mut cache = pool.alloc_growable::<u8>(MIB).unwrap();
    for len in [5000, 10, 4096, 4097] {
        cache.resize(len).and_then(|()| pool.check_buffers()).unwrap();
        assert!(cache.iter().all(|&byte| byte == 0));
    }
    poke(&cache, 4097);
    assert!(matches!(cache.push(1), Err(Error::Misuse(misuse)) if misuse.offset == 4097));
    let address = cache.address();
    assert!(matches!(cache.free(), Err(Error::Misuse(_))));
    pool.trim().unwrap();

    let mut cache = pool.alloc_growable::<u8>(MIB).unwrap();
    assert_ne!(cache.address(), address);
    cache.resize(100).unwrap();
    cache.truncate(7);
    pool.check_buffers().unwrap();
    poke(&cache, 7);
    assert!(
        matches!(cache.free(), Err(Error::Misuse(misuse)) if (misuse.offset, misuse.size) == (7, 7))
    );
}

#[test]
fn an_empty_one_has_no_byte_to_poison() {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);

    let pool = Pool::builder(Host::new()).poison(true).build().unwrap();
    assert_eq!(pool.alloc_growable::<Page>(16).unwrap().free(), Ok(()));
}

#[test]
fn a_few_long_requests_do_not_leave_every_range_long() {
    let (pool, mut rng) = (Pool::builder(Sim::new()).build().unwrap(), fastrand::Rng::with_seed(2));
    let mut caches = Vec::from_iter((0..100).map(|_| None));
    for _ in 0..20_000 {
        let cache = &mut caches[rng.usize(..100)];
        *cache = None;
        let len = if rng.usize(..100) == 0 { 64 * MIB } else { KIB };
        cache.insert(pool.alloc_growable::<u8>(64 * MIB).unwrap()).reserve(len).unwrap();
    }
    let stats = pool.stats();
    assert!(stats.peak_reserved_bytes <= 4 * stats.peak_live_bytes, "{stats:?}");
}

#[test]
fn trims_race_with_the_drops_of_buffers_that_bypass_the_pool() {
    let sim = Sim::new();
    let pool = Pool::builder(sim.clone()).bypass_threshold(MIB).build().unwrap();
    std::thread::scope(|scope| {
        let user = scope.spawn(|| {
            (0..3000).for_each(|_| pool.alloc_growable::<u8>(GIB).unwrap().reserve(1).unwrap())
        });
        while !user.is_finished() {
            pool.trim().unwrap();
        }
    });
    pool.trim().unwrap();
    assert_eq!(sim.stats().regions, 0);
}
