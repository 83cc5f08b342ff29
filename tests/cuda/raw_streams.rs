//! Allocating and freeing by address, on streams that the pool cannot keep. The stand-in fails a test for any race, and
//! for any use of a destroyed stream.

use crate::rig::*;
use cudarc::driver::{CudaContext, result, sys};
use device_buddy::{BadFree, Error, Pool, PoolBuilder, backend::Cuda};
use std::{ptr, sync::Arc, thread, time::Duration};

const CUDA_ERROR_NOT_SUPPORTED: u32 = 801;

/// A stream as a framework has it. One from `new` is destroyed when this is dropped.
pub struct Raw {
    handle: usize,
    is_owned: bool,
    context: Arc<CudaContext>,
}

impl Raw {
    pub fn new(context: &Arc<CudaContext>) -> Self {
        context.bind_to_thread().unwrap();
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        Self { handle: stream.expose_provenance(), is_owned: true, context: Arc::clone(context) }
    }

    pub fn borrowed(context: &Arc<CudaContext>, handle: usize) -> Self {
        Self { handle, is_owned: false, context: Arc::clone(context) }
    }

    /// A stream that the pool may use at any time. Declare it before the pool, so that it is destroyed later.
    pub fn register(&self, pool: &Pool<Cuda>) {
        // SAFETY: these tests destroy a registered stream after the pool has returned its memory.
        unsafe { pool.register_stream(self.handle()) }
    }

    pub fn handle(&self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    fn bound(&self) -> sys::CUstream {
        self.context.bind_to_thread().unwrap();
        self.handle()
    }

    pub fn try_alloc(&self, pool: &Pool<Cuda>, size: usize) -> Result<usize, Error> {
        // SAFETY: `self` keeps the stream, and these tests order each block's work before its free.
        unsafe { pool.alloc_async(size, self.handle()) }
    }

    /// A new block, with a fill of `value` pending.
    #[track_caller]
    pub fn filled(&self, pool: &Pool<Cuda>, size: usize, value: u8) -> usize {
        let address = self.try_alloc(pool, size).unwrap();
        self.fill(address, size, value);
        address
    }

    pub fn try_free(&self, pool: &Pool<Cuda>, address: usize) -> Result<(), Error> {
        // SAFETY: `self` keeps the stream, and these tests own every raw block that they name.
        unsafe { pool.free_async(address, self.handle()) }
    }

    #[track_caller]
    pub fn free(&self, pool: &Pool<Cuda>, address: usize) {
        self.try_free(pool, address).unwrap();
    }

    pub fn record(&self, pool: &Pool<Cuda>, address: usize) -> Result<(), Error> {
        // SAFETY: `self` keeps the stream, and no other thread has the address.
        unsafe { pool.record_stream(address, self.handle()) }
    }

    pub fn fill(&self, address: usize, size: usize, value: u8) {
        // SAFETY: `self` keeps the stream and its context.
        unsafe { stand_in_cuda::stall(self.context.cu_ctx(), self.bound()) };
        // SAFETY: the caller has a live block of that size.
        unsafe { result::memset_d8_async(address as u64, value, size, self.bound()) }.unwrap();
    }

    pub fn copy(&self, to: usize, from: usize, size: usize) {
        // SAFETY: the caller has two live blocks of that size.
        unsafe { result::memcpy_dtod_async(to as u64, from as u64, size, self.bound()) }.unwrap();
    }

    pub fn first_byte(&self, address: usize) -> u8 {
        let mut byte = [0];
        // SAFETY: the block is live, and the copy ends before `byte` does.
        unsafe { result::memcpy_dtoh_async(&mut byte, address as u64, self.bound()) }.unwrap();
        // SAFETY: `self` keeps the stream.
        unsafe { result::stream::synchronize(self.bound()) }.unwrap();
        byte[0]
    }

    /// Makes later work here follow the work now on `other`. If that is capturing, this stream joins the capture.
    pub fn follow(&self, other: &Self) {
        let event = self.context.new_event(None).unwrap();
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(event.cu_event(), other.bound()) }.unwrap();
        // SAFETY: the event and the stream are alive.
        unsafe { sys::cuStreamWaitEvent(self.bound(), event.cu_event(), 0) }.result().unwrap();
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: this is the stream's last use.
            unsafe { result::stream::destroy(self.bound()) }.unwrap();
        }
    }
}

/// A pool whose whole memory is one block of `ALL` bytes.
pub fn tight(context: &Arc<CudaContext>) -> PoolBuilder<Cuda> {
    builder_on(&context.default_stream()).limit(ALL)
}

pub const ALL: usize = 2 * MIB;

pub fn is_out_of_memory<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::OutOfMemory(_)))
}

#[test]
fn a_destroyed_streams_pending_work_comes_before_stealing_trimming_and_the_drop() {
    for (growth, ending) in GROWTHS.into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 2), (it, 3)])
    {
        let Some(_gpu) = Gpu::acquire() else { return };
        let context = context();
        let pool = tight(&context).growth(growth).build().unwrap();
        let (first, second) = (Raw::new(&context), Raw::new(&context));
        first.free(&pool, first.filled(&pool, ALL, 1));
        drop(first);
        match ending {
            0 => {
                let address = second.filled(&pool, ALL, 2);
                assert_eq!(second.first_byte(address), 2);
                second.free(&pool, address);
            }
            1 => drop(pool.alloc_zeroed::<u8>(ALL).unwrap()),
            2 => assert_eq!(pool.trim().unwrap(), ALL),
            _ => {}
        }
    }
}

#[test]
fn a_new_stream_with_a_reused_handle_follows_the_old_one() {
    for has_ids in [true, false] {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let context = context();
        let pool = tight(&context).build().unwrap();
        for _ in 0..if has_ids { 0 } else { 6 } {
            gpu.stand_in().unwrap().fail_next("cuStreamGetId", CUDA_ERROR_NOT_SUPPORTED);
        }
        let mut handles = Vec::new();
        for value in 0..3 {
            let stream = Raw::new(&context);
            handles.push(stream.handle());
            stream.free(&pool, stream.filled(&pool, ALL, value));
        }
        assert!(handles.iter().all(|&handle| handle == handles[0]));
    }
}

#[test]
fn a_block_can_be_freed_on_any_stream_and_thread() {
    for (home, other) in (0..4).flat_map(|home| (0..4).map(move |other| (home, other))) {
        let Some(_gpu) = Gpu::acquire() else { return };
        let context = context();
        let pool = tight(&context).build().unwrap();
        let open = |it| if it == 3 { Raw::new(&context) } else { Raw::borrowed(&context, it) };
        let home = open(home);
        let address = home.filled(&pool, ALL, 1);
        assert_eq!(home.first_byte(address), 1);
        thread::scope(|scope| {
            scope.spawn(|| {
                let other = open(other);
                other.fill(address, ALL, 2);
                other.free(&pool, address);
            });
        });
        assert_eq!(home.filled(&pool, ALL, 3), address);
        assert_eq!(home.first_byte(address), 3);
        home.free(&pool, address);
    }
}

#[test]
fn a_recorded_use_lasts_until_the_free_and_ends_at_the_streams_next_call() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let pool = tight(&context).build().unwrap();
    let [home, first, second] = [(); 3].map(|()| Raw::new(&context));
    let address = home.try_alloc(&pool, ALL).unwrap();
    for (user, offset) in [(&first, 0), (&second, MIB)] {
        user.record(&pool, address).unwrap();
        user.fill(address + offset, MIB, 1);
    }
    home.free(&pool, address);
    assert!(matches!(home.try_free(&pool, address), Err(Error::BadFree { .. })));
    for user in [&first, &second] {
        assert!(is_out_of_memory(home.try_alloc(&pool, ALL)));
        user.record(&pool, 0).unwrap();
    }
    assert_eq!(home.filled(&pool, ALL, 2), address);

    // A free on the recorded stream itself leaves nothing waiting.
    first.follow(&home);
    first.record(&pool, address).unwrap();
    first.free(&pool, address);
    home.free(&pool, home.filled(&pool, ALL, 3));
}

#[test]
fn a_use_on_a_destroyed_stream_ends_only_with_a_wait_for_the_context() {
    for has_ids in [true, false] {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let context = context();
        let pool = tight(&context).build().unwrap();
        for _ in 0..if has_ids { 0 } else { 100 } {
            gpu.stand_in().unwrap().fail_next("cuStreamGetId", CUDA_ERROR_NOT_SUPPORTED);
        }
        let (home, user) = (Raw::new(&context), Raw::new(&context));
        let (address, handle) = (home.try_alloc(&pool, ALL).unwrap(), user.handle());
        user.record(&pool, address).unwrap();
        user.fill(address, ALL, 1);
        drop(user);
        home.free(&pool, address);
        let successor = Raw::new(&context);
        assert_eq!(successor.handle(), handle);
        assert!(successor.try_free(&pool, 1).is_err());
        assert!(is_out_of_memory(successor.try_alloc(&pool, ALL)));
        pool.synchronize_context().unwrap();
        successor.free(&pool, successor.filled(&pool, ALL, 2));
    }
}

#[test]
fn a_use_on_a_stream_that_outlives_the_pool_ends_with_no_further_call() {
    for (kind, ending) in (0..4).flat_map(|kind| (0..3).map(move |ending| (kind, ending))) {
        let Some(_gpu) = Gpu::acquire() else { return };
        let context = context();
        let (registered, own) = (Raw::new(&context), context.new_stream().unwrap());
        let (pool, home) = (tight_pool_on(&own), Raw::new(&context));
        registered.register(&pool);
        let handles = [registered.handle, own.cu_stream().expose_provenance(), 1, 2];
        let (user, address) =
            (Raw::borrowed(&context, handles[kind]), home.try_alloc(&pool, ALL).unwrap());
        user.record(&pool, address).unwrap();
        user.fill(address, ALL, 1);
        thread::scope(|scope| _ = scope.spawn(|| home.free(&pool, address)));
        match ending {
            0 => home.free(&pool, home.filled(&pool, ALL, 2)),
            1 => assert_eq!(pool.trim().unwrap(), ALL),
            // The stand-in fails the test unless the drop returns the memory, after the fill.
            _ => {}
        }
    }
}

#[test]
fn the_base_and_size_of_any_address_are_found() {
    for is_checked in [false, true] {
        let Some(_gpu) = Gpu::acquire() else { return };
        let context = context();
        let pool = builder_on(&context.default_stream()).red_zones(is_checked).build().unwrap();
        let (stream, user) = (Raw::new(&context), Raw::borrowed(&context, 1));
        let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        let buffer = pool.alloc_bytes(1000).unwrap();
        for _ in 0..300 {
            let size = random.usize(1..256 << random.clone().usize(..14));
            let address = stream.try_alloc(&pool, size).unwrap();
            live.push(address..address + size);
            if random.bool() {
                user.record(&pool, address).unwrap();
            }
            let freed = random.bool().then(|| live.swap_remove(random.usize(..live.len())));
            freed.as_ref().inspect(|block| stream.free(&pool, block.start));
            let edges = live.iter().rev().take(8).chain(&freed);
            let edges = edges.flat_map(|it| [it.start - 1, it.start, it.end - 1, it.end]);
            for address in edges.chain([0, buffer.address(), usize::MAX]) {
                let expected = live.iter().find(|block| block.contains(&address)).cloned();
                assert_eq!(pool.raw_block(address), Ok(expected));
            }
        }
        live.iter().for_each(|block| stream.free(&pool, block.start));
    }
}

#[test]
fn checks_follow_the_work_before_a_free() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let builder = builder_on(&context.default_stream()).red_zones(true).poison(true);
    let (pool, stream) = (builder.on_misuse(|_| ()).build().unwrap(), Raw::new(&context));
    let address = stream.filled(&pool, 1000, 1);
    stream.fill(address, 1001, 2);
    assert!(matches!(stream.try_free(&pool, address), Err(Error::Misuse(_))));
}

#[test]
fn bad_addresses_are_refused() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, stream) = (pool_on(&context.default_stream()), Raw::new(&context));
    let (live, freed) = (stream.filled(&pool, 1000, 1), stream.filled(&pool, 1000, 1));
    let buffer = pool.alloc_zeroed::<u8>(1000).unwrap();
    stream.free(&pool, freed);
    let reason = |address| match [stream.try_free(&pool, address), stream.record(&pool, address)] {
        [Err(Error::BadFree { reason, .. }), Err(Error::BadFree { .. })] => reason,
        outcomes => panic!("{outcomes:?}"),
    };
    assert_eq!(reason(freed), BadFree::DoubleFree);
    assert_eq!(reason(256), BadFree::Foreign);
    assert_eq!(reason(buffer.address()), BadFree::Owned);
    assert!(matches!(reason(live + 8), BadFree::Interior { block, .. } if block == live));
    assert_eq!(pool.raw_block(live + 8), Ok(Some(live..live + 1000)));
    assert_eq!((stream.try_alloc(&pool, 0), stream.try_free(&pool, 0)), (Ok(0), Ok(())));
    assert!(matches!(stream.try_alloc(&pool, usize::MAX), Err(Error::TooLarge { .. })));
    stream.free(&pool, live);
}

#[test]
fn requests_have_the_handles_label_budget_and_waiting() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, stream) = (pool_on(&context.default_stream()), Raw::new(&context));
    let tenant = pool.budget("tenant", 4096).labelled("weights");
    let address = stream.filled(&tenant, 4096, 1);
    assert!(pool.leak_report().to_string().contains("weights"));
    assert!(is_out_of_memory(stream.try_alloc(&tenant, 1)));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| stream.try_alloc(&tenant.waiting(Duration::from_secs(20)), 1));
        thread::sleep(Duration::from_millis(20));
        stream.free(&pool, address);
        stream.free(&pool, waiter.join().unwrap().unwrap());
    });
}

#[test]
fn a_warm_pair_makes_few_driver_calls() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (registered, home) = (Raw::new(&context), context.new_stream().unwrap());
    let (pool, other) = (pool_on(&home), Raw::new(&context));
    registered.register(&pool);
    let [null, legacy, per_thread, home] =
        [0, 1, 2, home.cu_stream().expose_provenance()].map(|it| Raw::borrowed(&context, it));
    for (stream, calls) in
        [(&null, 0), (&legacy, 0), (&per_thread, 4), (&home, 2), (&registered, 2), (&other, 6)]
    {
        let pair = || stream.free(&pool, stream.try_alloc(&pool, 1000).unwrap());
        pair();
        let before = driver.calls();
        pair();
        assert_eq!(driver.calls() - before, calls);
    }
}

#[test]
fn a_stream_for_each_request_piles_up_neither_streams_nor_memory() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let pool = pool_on(&context.default_stream());
    for _ in 0..800 {
        let stream = Raw::new(&context);
        let address = stream.filled(&pool, 4096, 1);
        stream.first_byte(address);
        stream.free(&pool, address);
    }
    let streams = driver.calls_to("cuStreamCreate") - driver.calls_to("cuStreamDestroy");
    assert!(streams < 560 && pool.reserved_bytes() <= 16 * MIB, "{streams}, {:?}", pool.stats());
}

#[test]
fn a_failed_driver_call_loses_no_block_and_no_order() {
    for call in 1..40 {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let (driver, context) = (gpu.stand_in().unwrap(), context());
        let pool = tight(&context).build().unwrap();
        let (first, second) = (Raw::new(&context), Raw::new(&context));
        let address = first.filled(&pool, ALL, 1);
        driver.fail_call(call, CUDA_ERROR_UNKNOWN);
        first.try_free(&pool, address).or_else(|_| first.try_free(&pool, address)).unwrap();
        let next = second.try_alloc(&pool, ALL).or_else(|_| second.try_alloc(&pool, ALL)).unwrap();
        driver.clear_faults();
        second.fill(next, ALL, 2);
        second.free(&pool, next);
    }
}

#[test]
fn random_calls_on_short_lived_streams_never_race() {
    for seed in 1..=12u64 {
        let Some(_gpu) = Gpu::acquire() else { return };
        let (context, is_checked) = (context(), seed % 3 == 0);
        let builder = builder_on(&context.default_stream()).growth(GROWTHS[seed as usize % 2]);
        let builder = builder.limit(4 * MIB).red_zones(is_checked).poison(is_checked);
        let pool = builder.on_misuse(|misuse| panic!("{misuse}")).build().unwrap();
        let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let mut streams = [(); 3].map(|()| Some(Raw::new(&context)));
        // Each block has the number of the stream that its last fill is on.
        let mut live: Vec<(usize, usize)> = Vec::new();
        for _ in 0..200 {
            let (at, choice) = (below(3), below(8));
            let on = |at: usize| streams[at].as_ref().unwrap();
            if choice < 4 {
                let size = 512 << below(12);
                if let Ok(address) = on(at).try_alloc(&pool, size) {
                    on(at).fill(address, 256, 1);
                    live.push((address, at));
                }
            } else if choice < 7 && !live.is_empty() {
                let (address, last) = live.swap_remove(below(live.len()));
                on(at).follow(on(last));
                on(at).fill(address, 256, 2);
                if choice == 6 {
                    on(at).record(&pool, address).unwrap();
                }
                on(if choice == 6 { last } else { at }).free(&pool, address);
            } else {
                live.extract_if(.., |it| it.1 == at).for_each(|it| on(at).free(&pool, it.0));
                streams[at] = None;
                streams[at] = Some(Raw::new(&context));
            }
        }
        live.iter().for_each(|&(address, at)| streams[at].as_ref().unwrap().free(&pool, address));
        pool.synchronize_context().unwrap();
        pool.check().unwrap();
        assert_eq!(pool.stats().live_blocks, 0);
    }
}

#[test]
fn threads_that_share_streams_and_little_memory_never_race() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let shared = [(); 2].map(|()| Raw::new(&context));
    let pool = tight(&context).build().unwrap();
    shared[0].register(&pool);
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..150 {
            let (own, size) = (Raw::new(&context), MIB >> random.usize(..4));
            let (home, user) = (&shared[random.usize(..2)], &shared[random.usize(..2)]);
            let home = if random.bool() { home } else { &own };
            let Ok(address) = home.try_alloc(&pool, size) else { continue };
            user.follow(home);
            user.record(&pool, address).unwrap();
            user.fill(address, size, 1);
            home.free(&pool, address);
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
    pool.synchronize_context().unwrap();
    pool.trim().unwrap();
    assert_eq!(pool.reserved_bytes(), 0);
}
