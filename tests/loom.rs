//! The real pool under loom, which tries the interleavings of its locks and its backend calls.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test --release --no-default-features --test loom
//! ```

#![cfg(loom)]

#[allow(dead_code, reason = "the models use the rest")]
#[path = "model/shadow/watched.rs"]
mod watched;

use device_buddy::{
    BadFree, Error, Growth, Pool, PoolBuilder, Uninit,
    backend::{Addressable, Backend, BackendError, Host, Sim},
};
use loom::{sync::atomic::AtomicUsize, thread::JoinHandle};
use std::sync::atomic::Ordering;
use watched::{Ledger, Watched};

/// `Sim`'s page.
const PAGE: usize = 2 << 20;

/// With an inline descriptor or without, this takes one `PAGE`.
const ONE_PAGE: usize = PAGE - 64;

type Bytes<B> = Uninit<u8, Watched<B>>;

trait Subject: Backend<Memory: Addressable, Handle = (), Usage = ()> + Default {}
impl Subject for Host {}
impl Subject for Sim {}

/// Runs `scenario` in both growth modes, and in every interleaving with up to `preemptions`.
fn explore(preemptions: usize, scenario: fn(Growth)) {
    for growth in [Growth::Range, Growth::Chunks] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(preemptions);
        model.check(move || spawn(move || scenario(growth)).join().unwrap());
    }
}

/// Loom's own stacks are too small for a slab's segment.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(16 << 10).spawn(work).unwrap()
}

fn spawn_on<B: Backend, T: Send + 'static>(
    pool: &Pool<B>,
    work: impl FnOnce(&Pool<B>) -> T + Send + 'static,
) -> JoinHandle<T> {
    let pool = pool.clone();
    spawn(move || work(&pool))
}

/// A pool that grows by a `PAGE`, and whose threads can be preempted around each backend call.
fn builder<B: Subject>(backend: B, growth: Growth) -> PoolBuilder<Watched<B>> {
    let mut watched = Watched::new(backend);
    let turn = AtomicUsize::new(0);
    watched.pause = Box::new(move || _ = turn.fetch_add(1, Ordering::Relaxed));
    Pool::builder(watched).growth(growth).chunk_size(PAGE)
}

/// A stalled device whose pool has room for two pages, and makes that much a huge block.
fn stalled(growth: Growth) -> Pool<Watched<Sim>> {
    let sim = Sim::new();
    sim.stall();
    builder(sim, growth).limit(2 * PAGE).huge_threshold(2 * PAGE).build().unwrap()
}

/// With no thread running, the pool agrees with the backend, and then gives everything back.
fn finish<B: Subject>(pool: Pool<Watched<B>>, live: Vec<Bytes<B>>) {
    assert_eq!(pool.check(), Ok(()));
    let mut spans: Vec<_> = live.iter().map(|it| (it.address(), it.address() + it.len())).collect();
    spans.sort_unstable();
    assert!(spans.is_sorted_by(|a, b| a.1 <= b.0), "{spans:x?} overlap");

    let (stats, ledger) = (pool.stats(), pool.backend().ledger.clone());
    assert_eq!(stats.live_blocks, live.len());
    assert_eq!(stats.reserved_bytes, ledger.books().reserved);
    assert_eq!(stats.backend_calls, ledger.books().memory_calls);
    assert!(ledger.books().peak <= pool.limit().unwrap_or(usize::MAX), "the limit was passed");

    drop(live);
    pool.trim().unwrap();
    let stats = pool.stats();
    assert_eq!((stats.reserved_bytes, stats.fenced_bytes, stats.chunks), (0, 0, 0));
    drop(pool);
    assert_all_returned(&ledger);
}

fn assert_all_returned(ledger: &Ledger) {
    let books = ledger.books();
    assert_eq!((books.drops, books.regions.len()), (1, 0));
}

#[test]
fn threads_that_find_the_pool_empty_grow_it_once() {
    fn scenario<B: Subject>(growth: Growth) {
        let pool = builder(B::default(), growth).build().unwrap();
        let other = spawn_on(&pool, |pool| pool.alloc_bytes(1000).unwrap());
        let live = vec![pool.alloc_bytes(1000).unwrap(), other.join().unwrap()];
        assert_eq!(pool.stats().peak_reserved_bytes, PAGE);
        finish(pool, live);
    }
    explore(5, scenario::<Sim>);
    explore(4, scenario::<Host>);
}

#[test]
fn contents_survive_a_buddys_free_and_a_trim() {
    explore(3, |growth| {
        let pool = builder(Host::new(), growth).build().unwrap();
        let buddy = pool.alloc_bytes(64).unwrap();
        let freer = spawn(move || drop(buddy));
        let trimmer = spawn_on(&pool, |pool| pool.trim().unwrap());
        let kept = pool.alloc_from_slice(&[7u8; 200]).unwrap();
        freer.join().unwrap();
        trimmer.join().unwrap();
        assert_eq!(*kept, [7; 200]);
        assert_eq!(kept.free(), Ok(()));
        finish(pool, Vec::new());
    });
}

#[test]
fn exactly_one_of_two_requests_fits_under_the_limit() {
    fn scenario<B: Subject, const HUGE_THRESHOLD: usize>(growth: Growth) {
        let builder = builder(B::default(), growth).limit(PAGE);
        let pool = builder.huge_threshold(HUGE_THRESHOLD).build().unwrap();
        let other = spawn_on(&pool, |pool| pool.alloc_bytes(ONE_PAGE));
        match (pool.alloc_bytes(ONE_PAGE), other.join().unwrap()) {
            (Ok(won), Err(Error::OutOfMemory(_))) | (Err(Error::OutOfMemory(_)), Ok(won)) => {
                finish(pool, vec![won]);
            }
            outcomes => panic!("{outcomes:?}"),
        }
    }
    explore(4, scenario::<Sim, { usize::MAX }>);
    explore(4, scenario::<Sim, ONE_PAGE>);
    explore(4, scenario::<Host, { usize::MAX }>);
}

#[test]
fn memory_that_a_trim_is_returning_still_serves_a_request() {
    fn scenario<B: Subject>(growth: Growth) {
        let pool = builder(B::default(), growth).limit(PAGE).build().unwrap();
        pool.reserve(ONE_PAGE).unwrap();
        let trimmer = spawn_on(&pool, |pool| pool.trim().unwrap());
        let live = vec![pool.alloc_bytes(ONE_PAGE).unwrap()];
        assert!([0, PAGE].contains(&trimmer.join().unwrap()));
        finish(pool, live);
    }
    explore(5, scenario::<Sim>);
    explore(4, scenario::<Host>);
}

#[test]
fn requests_that_fit_together_succeed_beside_a_free_and_a_trim() {
    explore(3, |growth| {
        let pool = builder(Sim::new(), growth).limit(2 * PAGE).build().unwrap();
        let passing = spawn_on(&pool, |pool| drop(pool.alloc_zeroed::<u8>(PAGE).unwrap()));
        let trimmer = spawn_on(&pool, |pool| pool.trim().unwrap());
        let live = vec![pool.alloc_bytes(PAGE).unwrap()];
        passing.join().unwrap();
        trimmer.join().unwrap();
        finish(pool, live);
    });
}

#[test]
fn a_backend_failure_reaches_one_thread_only() {
    explore(4, |growth| {
        let pool = builder(Sim::new(), growth).limit(PAGE).build().unwrap();
        let failure = BackendError::Call { call: "injected", code: 999 };
        // The call that takes memory; a range takes its addresses first.
        let call = if growth == Growth::Range { 2 } else { 1 };
        pool.backend().inner.fail_call(call, failure.clone());
        let other = spawn_on(&pool, |pool| pool.alloc_bytes(PAGE));
        match (pool.alloc_bytes(PAGE), other.join().unwrap()) {
            (Ok(won), Err(error)) | (Err(error), Ok(won)) => {
                assert_eq!(error, Error::Backend(failure));
                finish(pool, vec![won]);
            }
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

#[test]
fn a_fenced_block_makes_room_for_two_growing_threads() {
    explore(4, |growth| {
        let pool = stalled(growth);
        drop(pool.alloc_zeroed::<u8>(2 * PAGE).unwrap());
        assert_eq!(pool.stats().fenced_bytes, 2 * PAGE);
        let other = spawn_on(&pool, |pool| pool.alloc_bytes(PAGE).unwrap());
        let live = vec![pool.alloc_bytes(PAGE).unwrap(), other.join().unwrap()];
        finish(pool, live);
    });
}

#[test]
fn a_fence_that_passes_meets_growth_and_a_trim() {
    explore(3, |growth| {
        let pool = stalled(growth);
        drop(pool.alloc_zeroed::<u8>(2 * PAGE).unwrap());
        let device = spawn_on(&pool, |pool| {
            (pool.backend().pause)();
            pool.backend().inner.resume();
        });
        let trimmer = spawn_on(&pool, |pool| pool.trim().unwrap());
        let live = vec![pool.alloc_bytes(2 * PAGE).unwrap()];
        device.join().unwrap();
        trimmer.join().unwrap();
        finish(pool, live);
    });
}

/// `Sim` panics if the block goes back while work on it is pending.
#[test]
fn a_huge_block_is_freed_beside_growth_and_a_trim() {
    fn scenario<const IS_STALLED: bool>(growth: Growth) {
        let pool = stalled(growth);
        let huge = pool.alloc_zeroed::<u8>(2 * PAGE).unwrap();
        if !IS_STALLED {
            pool.backend().inner.resume();
        }
        let freer = spawn(move || drop(huge));
        let trimmer = spawn_on(&pool, |pool| pool.trim().unwrap());
        let early = pool.alloc_bytes(PAGE);
        assert!(matches!(early, Ok(_) | Err(Error::OutOfMemory(_))), "{early:?}");
        freer.join().unwrap();
        let live = vec![early.or_else(|_| pool.alloc_bytes(PAGE)).unwrap()];
        trimmer.join().unwrap();
        finish(pool, live);
    }
    explore(3, scenario::<true>);
    explore(3, scenario::<false>);
}

#[test]
fn the_last_of_the_buffers_and_the_clones_frees_the_pool_once() {
    fn scenario<B: Subject>(growth: Growth) {
        let pool = builder(B::default(), growth).huge_threshold(2 * PAGE).build().unwrap();
        let ledger = pool.backend().ledger.clone();
        let [ordinary, huge, empty] = [64, 2 * PAGE, 0].map(|size| pool.alloc_bytes(size).unwrap());
        let clone = pool.clone();
        let first = spawn(move || drop((clone, ordinary)));
        let second = spawn(move || assert_eq!(huge.free(), Ok(())));
        drop((empty, pool));
        first.join().unwrap();
        second.join().unwrap();
        assert_all_returned(&ledger);
    }
    explore(4, scenario::<Sim>);
    explore(3, scenario::<Host>);
}

#[test]
fn of_two_frees_of_one_address_the_second_is_a_double_free() {
    fn scenario<B: Subject, const SIZE: usize>(growth: Growth) {
        let pool = builder(B::default(), growth).huge_threshold(PAGE).build().unwrap();
        let address = pool.alloc_bytes(SIZE).unwrap().into_raw();
        let free_and_trim = move |pool: &Pool<_>| {
            // SAFETY: nothing uses the block, and no other raw block takes its address.
            let outcome = unsafe { pool.free_raw(address) };
            pool.trim().unwrap();
            outcome
        };
        let other = spawn_on(&pool, free_and_trim);
        match (free_and_trim(&pool), other.join().unwrap()) {
            (Ok(()), Err(Error::BadFree { reason, .. }))
            | (Err(Error::BadFree { reason, .. }), Ok(())) => {
                assert_eq!(reason, BadFree::DoubleFree);
            }
            outcomes => panic!("{outcomes:?}"),
        }
        finish(pool, Vec::new());
    }
    explore(4, scenario::<Sim, 64>);
    explore(4, scenario::<Sim, PAGE>);
    explore(3, scenario::<Host, 64>);
    explore(3, scenario::<Host, PAGE>);
}

#[test]
fn raw_buddies_freed_on_two_threads_merge() {
    explore(5, |growth| {
        let pool = builder(Host::new(), growth).build().unwrap();
        let [left, right] = [64; 2].map(|size| pool.alloc_bytes(size).unwrap());
        let free_as_raw = |pool: &Pool<_>, buffer: Bytes<Host>| {
            // SAFETY: the address is that of a buffer which is given up here.
            assert_eq!(unsafe { pool.free_raw(buffer.into_raw()) }, Ok(()));
        };
        let other = spawn_on(&pool, move |pool| free_as_raw(pool, left));
        free_as_raw(&pool, right);
        other.join().unwrap();
        assert_eq!(pool.stats().largest_free_block, ONE_PAGE);
        finish(pool, Vec::new());
    });
}
