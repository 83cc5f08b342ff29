//! The pool's lock, and the operations that span several of the parts under it.
//!
//! No backend call and no user code runs under this lock. A thread that grows the pool takes the growth lock
//! before it, and one that looks into other threads' caches takes their locks after it.

use super::{
    accounts::Accounts,
    blocks::Blocks,
    chunks::ChunkId,
    config::{Config, HandleOf, IdOf, has_slab},
    deferred::Deferred,
    holders::{HolderId, Holders},
    refusal::Refusal,
    request::Request,
    stats::{Load, TrustedPeak},
    stream::SizePool,
    taken::{Issued, Taken},
    thread_cache::Cache,
    thread_record::{Local, ThreadRecord, ThreadRecords},
    waiters::Waiters,
};
use crate::{
    arena::Placed,
    backend::Backend,
    block::{BlockState, Body, Corruption},
    error::Error,
    sync::{CachePadded, Mutex, MutexGuard, SpinGuard, fork::Guards},
};
use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

pub struct Heaps<B: Backend> {
    state: CachePadded<Mutex<State<B>>>,
    /// Never 0, and never that of another pool.
    id: u64,
    config: Config,
    /// Whether anybody waits for the pool or for a budget, for requests that the caches serve.
    has_waiters: AtomicBool,
}

struct State<B: Backend> {
    blocks: Blocks<B>,
    threads: ThreadRecords<B>,
    holders: Holders,
    deferred: Deferred<B>,
    waiters: Waiters,
    /// Where small requests look first.
    small_pool: SizePool,
    has_reserve: bool,
    trusted_peak: TrustedPeak,
    /// The device is lost, or the pool sleeps.
    is_halted: bool,
    /// No `Pool` value is left.
    is_closed: bool,
    /// Some work off a home stream could not be ordered, so no fence vouches for all memory.
    has_unordered_work: bool,
}

impl<B: Backend> State<B> {
    /// Flushes the counts of the other threads, and then those of `local`.
    #[cold]
    #[inline(never)]
    fn confirm_peak(&mut self, local: Option<Local<'_, B>>) {
        let Self { threads, blocks, .. } = self;
        threads.for_each_other(local, |cache| cache.flush(blocks));
        local.inspect(|&local| threads.with_own(local, |cache| cache.flush(blocks)));
        self.trust_live_bytes();
    }

    /// Raises the trusted peak to live bytes that every thread has just confirmed. The recorded peak would not do: it may
    /// be a tolerance too high already, and would creep up by another each time.
    fn trust_live_bytes(&mut self) {
        self.trusted_peak.raise_to(self.blocks.load());
    }

    /// Frees a live `Arena` block for a thread that has no record to count it in.
    ///
    /// # Safety
    ///
    /// The caller owns the block, and does not use it again.
    #[cold]
    #[inline(never)]
    unsafe fn free_with_no_record(&mut self, heap: usize, block: HandleOf<B>, holder: HolderId) {
        let Self { holders, threads, blocks, waiters, .. } = self;
        // SAFETY: the caller gives up the block.
        if let Some(Body { size, requested, .. }) = unsafe { blocks.merge(heap, block) } {
            let mut load = Load::default();
            load.sub(size, requested);
            blocks.add_load(load);
            Accounts::new(holders, threads, waiters, None).remove(holder, requested);
        }
        blocks.pass_to_outer_reservation(heap);
        waiters.wake_pool();
    }
}

/// The locked pool, as one thread sees it. Damage that was found under the lock is contained before it opens.
pub struct Locked<'a, B: Backend> {
    state: MutexGuard<'a, State<B>>,
    heaps: &'a Heaps<B>,
    local: Option<Local<'a, B>>,
}

/// The pool while every cache is locked too and has flushed its counts.
pub struct Snapshot<'a, B: Backend> {
    pub blocks: &'a mut Blocks<B>,
    pub holders: &'a mut Holders,
    pub deferred_bytes: usize,
    pub cached_bytes: usize,
    caches: Vec<SpinGuard<'a, Cache<B>>>,
}

impl<B: Backend> Snapshot<'_, B> {
    /// Adds every thread's changes to the holders' totals.
    pub fn flush_holders(&mut self) {
        self.caches
            .iter_mut()
            .for_each(|cache| cache.with(|cache| cache.accounting.tally.flush(self.holders)));
    }

    pub fn metadata_bytes(&mut self) -> usize {
        let caches: usize =
            self.caches.iter_mut().map(|cache| cache.with(|it| it.metadata_bytes())).sum();
        self.blocks.metadata_bytes() + self.holders.heap_bytes() + caches
    }
}

impl<B: Backend> Heaps<B> {
    pub fn new(config: Config) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let state = State {
            blocks: Blocks::new(&config),
            // SAFETY: the counter never gives an id twice.
            threads: unsafe { ThreadRecords::new(id) },
            holders: Holders::default(),
            deferred: Deferred::new(),
            waiters: Waiters::default(),
            has_reserve: false,
            small_pool: if config.separates_small { SizePool::Small } else { SizePool::Large },
            trusted_peak: TrustedPeak::default(),
            is_halted: false,
            is_closed: false,
            has_unordered_work: false,
        };
        Self {
            state: CachePadded(Mutex::new(state)),
            id,
            config,
            has_waiters: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub fn config(&self) -> &Config {
        &self.config
    }

    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        self.has_waiters.load(Relaxed)
    }

    /// Locks the pool for work that counts no block as live or freed.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, B> {
        Locked { state: self.state.lock(), heaps: self, local: None }
    }

    /// Locks the pool for `Locked::allocate` or `Locked::free`, which count in the calling thread's accounting.
    #[inline(always)]
    pub fn lock_unflushed<'a>(&'a self, local: Option<Local<'a, B>>) -> Locked<'a, B> {
        let state = self.state.lock();
        Locked { local: local.filter(|_| !state.is_closed), state, heaps: self }
    }

    /// Locks the pool, and flushes the calling thread's counts so that peaks see what follows in order.
    pub fn lock_for<'a>(&'a self, local: Option<Local<'a, B>>) -> Locked<'a, B> {
        let mut locked = self.lock_unflushed(local);
        locked.with_cache(|cache, blocks| cache.flush(blocks));
        locked
    }

    /// Takes the pool's lock and every cache's, for the time of a fork.
    pub fn lock_for_fork(&self) -> impl Guards {
        /// The caches open first, while the locked list still keeps them alive.
        struct Held<'a, B: Backend>(Vec<SpinGuard<'a, Cache<B>>>, Locked<'a, B>);

        impl<B: Backend> Guards for Held<'_, B> {
            fn reset_in_child(&mut self) {
                self.0.clear();
                self.1.change_waiters(Waiters::clear);
            }
        }

        let mut locked = self.lock();
        let threads = &raw mut locked.state.threads;
        // SAFETY: the list is inside the mutex, which stays locked, and is not used until the guards are gone.
        Held(unsafe { &mut *threads }.lock_all(), locked)
    }
}

impl<B: Backend> Drop for Locked<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn contain<B: Backend>(state: &mut State<B>) {
            let _caches = state.threads.lock_all();
            state.blocks.contain_damage();
        }

        if self.state.blocks.arena().damage().has_uncontained() {
            contain(&mut self.state);
        }
    }
}

impl<B: Backend> Locked<'_, B> {
    #[inline(always)]
    pub fn blocks(&mut self) -> &mut Blocks<B> {
        &mut self.state.blocks
    }

    pub fn deferred(&mut self) -> &mut Deferred<B> {
        &mut self.state.deferred
    }

    pub fn waiters(&self) -> &Waiters {
        &self.state.waiters
    }

    #[inline(always)]
    pub fn accounts(&mut self) -> Accounts<'_, B> {
        let State { holders, threads, waiters, .. } = &mut *self.state;
        Accounts::new(holders, threads, waiters, self.local)
    }

    /// Runs `work` on the calling thread's cache, if it has one.
    #[inline(always)]
    pub fn with_cache<R>(
        &mut self,
        work: impl FnOnce(&mut Cache<B>, &mut Blocks<B>) -> R,
    ) -> Option<R> {
        let (State { threads, blocks, .. }, local) = (&mut *self.state, self.local?);
        Some(threads.with_own(
            local,
            #[inline(always)]
            |cache| work(cache, blocks),
        ))
    }

    /// Flushes every thread's counts, and runs `work` on its cache.
    pub fn for_each_cache(&mut self, mut work: impl FnMut(&mut Cache<B>, &mut Blocks<B>)) {
        let State { threads, blocks, .. } = &mut *self.state;
        threads.for_each(|cache| {
            cache.flush(blocks);
            work(cache, blocks);
        });
    }

    /// Locks every cache. With `merges`, their large blocks are freed, so that the arena shows them as they
    /// are to users.
    pub fn snapshot(&mut self, merges: bool) -> Snapshot<'_, B> {
        let State { threads, blocks, holders, deferred, .. } = &mut *self.state;
        let (mut caches, mut cached_bytes) = (threads.lock_all(), 0);
        for cache in &mut caches {
            cache.with(|cache| {
                cache.flush(blocks);
                if merges {
                    cache.large.merge(blocks);
                }
                cached_bytes += cache.small.bytes();
            });
        }
        if blocks.arena().damage().has_uncontained() {
            blocks.contain_damage();
        }
        Snapshot { blocks, holders, deferred_bytes: deferred.bytes(), cached_bytes, caches }
    }

    /// The size pool that a request of `size` bytes looks in first.
    pub fn pool_for(&self, size: usize) -> SizePool {
        if size <= self.heaps.config.small_limit { self.state.small_pool } else { SizePool::Large }
    }

    /// Whether the user has reserved memory.
    pub fn has_reserve(&self) -> bool {
        self.state.has_reserve
    }

    /// Lets all requests share their memory from now on.
    pub fn note_reserve(&mut self) {
        self.state.has_reserve = true;
        self.state.small_pool = SizePool::Large;
        self.state.blocks.require_gaps(false);
    }

    /// Before `size` more bytes set a new peak, hears what other threads have freed. Says whether it had to.
    fn prepare_peak(&mut self, size: usize) -> bool {
        let is_in_doubt = self.state.trusted_peak.is_passed_by(self.state.blocks.load(), [size; 2]);
        if is_in_doubt {
            self.state.confirm_peak(self.local);
        }
        is_in_doubt
    }

    pub fn reset_peaks(&mut self) {
        self.snapshot(false).blocks.reset_peaks();
        self.state.trusted_peak = TrustedPeak::default();
    }

    /// Frees the large blocks that another thread's cache has, and lets the calling thread keep them from now on.
    #[inline(always)]
    fn take_over_large(&mut self) {
        let State { threads, blocks, .. } = &mut *self.state;
        threads.pass_large_to(self.local, |cache| {
            cache.flush(blocks);
            cache.large.merge(blocks);
        });
    }

    /// Frees the large blocks that any cache has, as a request must before it searches the large pool.
    pub fn merge_large(&mut self, request: Request<'_>) {
        let is_plain = self.heaps.config.is_plain(request.align);
        self.take_over_large();
        self.with_cache(|cache, blocks| cache.merge_for_request(blocks, is_plain));
        self.local.inspect(|local| local.own().note_merge(false));
    }

    /// A block from the thread's cache or the stream's own free lists, if nothing else has to be done first.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        heap: usize,
        is_small: bool,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        let (config, local) = (&self.heaps.config, self.local?);
        let (size, is_plain) =
            (config.block_size::<B>(request.size), config.is_plain(request.align));
        self.accounts().has_room(request).then_some(())?;
        let pool = if is_small { self.state.small_pool } else { SizePool::Large };
        if pool == SizePool::Large {
            self.take_over_large();
        }
        let State { threads, deferred, is_halted, blocks, trusted_peak, .. } = &mut *self.state;
        let (tolerance, is_shared) =
            (threads.tolerance_under_lock(), is_small && threads.note_miss(local));
        let (block, holder, is_peak_trusted) = threads.with_own(
            local,
            #[inline(always)]
            |cache| {
                let mut block = None;
                if is_plain && local.own().may_have(size, is_small) {
                    block = cache.take::<true>(heap, size, is_small, request);
                }
                if block.is_none() {
                    let roomy = if is_small {
                        cache.small.size_after_miss(blocks, heap, size)
                    } else {
                        size
                    };
                    if pool == SizePool::Large {
                        cache.merge_for_request(blocks, is_plain);
                        local.own().note_merge(false);
                    }
                    (!deferred.has_returning() && !*is_halted && !blocks.is_full()).then_some(())?;
                    // A block is rounded up to its class only where small blocks have memory of their own.
                    let taken = if pool == SizePool::Small { roomy } else { size };
                    block = Some(cache.cut(blocks, (heap, pool), request, taken)?);
                    if is_shared && pool == SizePool::Small && is_plain {
                        cache.small.refill(&mut cache.accounting, blocks, heap, request, size);
                    }
                }
                // A request with no account needs no more than the thread's tally.
                let holder = match has_slab::<B>() && request.account.is_none() {
                    true => cache.accounting.tally.add(request, true),
                    false => None,
                };
                Some((
                    block?,
                    holder,
                    cache.accounting.keep_within(tolerance, blocks, *trusted_peak),
                ))
            },
        )?;
        if !is_peak_trusted {
            self.state.confirm_peak(self.local);
        }
        Some(block.with_holder(holder.unwrap_or_else(|| self.accounts().add(request))))
    }

    /// Runs `place`, which may hand out a block for `request`, if its budgets have room for that.
    pub fn allocate_by(
        &mut self,
        request: Request<'_>,
        place: impl FnOnce(&mut Blocks<B>) -> Option<Placed<IdOf<B>>>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        if self.state.blocks.is_full() {
            return Err(Error::TooManyBlocks.into());
        }
        if !self.accounts().has_room(request) {
            self.accounts().check_room(
                request.budget(),
                request.user_bytes(),
                request.user_bytes(),
            )?;
        }
        let is_confirmed = self.prepare_peak(request.size);
        let Some(Placed { handle: block, address, fresh_from, .. }) = place(self.blocks()) else {
            return Ok(None);
        };
        if is_confirmed {
            self.state.trust_live_bytes();
        }
        Ok(Some(Taken { block, address, fresh_from, holder: self.accounts().add(request) }))
    }

    /// A block for `home` from the first of `lists` that has one, in no chunk of `apart`.
    pub fn allocate_from(
        &mut self,
        lists: impl IntoIterator<Item = usize>,
        home: usize,
        request: Request<'_>,
        apart: &[ChunkId],
    ) -> Result<Option<Taken<B>>, Refusal> {
        self.allocate_by(request, |blocks| {
            lists.into_iter().find_map(|list| blocks.take_from(list, home, request, apart))
        })
    }

    /// Frees a live `Arena` block into the thread's cache if it `may_cache`, or else into its stream heap. Says
    /// whether the cache has it, and with it the block's reference.
    ///
    /// # Safety
    ///
    /// The caller owns the block, and does not use it again.
    #[inline(always)]
    pub unsafe fn free(
        &mut self,
        heap: usize,
        block: HandleOf<B>,
        holder: HolderId,
        may_cache: bool,
    ) -> bool {
        // SAFETY: the caller owns the live block. The cache verifies what this only peeks at.
        let requested = unsafe { block.record.as_ref() }.unverified_requested();
        let (is_small, Some(local)) = (requested <= self.heaps.config.small_limit, self.local)
        else {
            // SAFETY: the caller gives up the block.
            unsafe { self.state.free_with_no_record(heap, block, holder) };
            return false;
        };
        let (State { threads, blocks, waiters, .. }, own) = (&mut *self.state, local.own());
        let is_shared = may_cache;
        let may_cache = may_cache
            && (is_small || own.takes_large())
            && requested < own.settings().bypass_from();
        let flushes = threads.are_several();
        let (is_cached, uncounted) = threads.with_own(
            local,
            #[inline(always)]
            move |cache| {
                // SAFETY: the caller gives up the live block.
                let is_cached =
                    may_cache && unsafe { own.put::<true>(cache, heap, is_small, block, holder) };
                if !is_cached {
                    if may_cache && !is_small {
                        cache.large.merge(blocks);
                        own.note_merge(true);
                    }
                    waiters.wake_pool();
                    // SAFETY: the caller gives up the block, and the cache has not taken it.
                    let Some(Body { size, .. }) = (unsafe { blocks.merge(heap, block) }) else {
                        return (false, false);
                    };
                    cache.accounting.load.sub(size, requested);
                    if may_cache && is_small {
                        cache.small.make_room(blocks, size);
                    }
                }
                if flushes {
                    cache.accounting.flush_load(blocks);
                }
                (is_cached, !cache.accounting.remove_from_tally::<B>(holder, requested))
            },
        );
        if uncounted {
            self.accounts().remove(holder, requested);
        }
        if !is_shared {
            self.state.blocks.pass_to_outer_reservation(heap);
        }
        is_cached
    }

    /// Gives a live block a state in which it is no longer its holder's, and returns its body unless it is damaged.
    pub fn disown(
        &mut self,
        block: &mut HandleOf<B>,
        holder: HolderId,
        state: BlockState,
    ) -> Result<Body, Corruption> {
        self.state.blocks.unindex(*block);
        if self.state.blocks.is_growable(*block) {
            // The list names the block's stream, which the block may not keep for much longer.
            self.state.blocks.chunks().unlist_spare(block.tag.chunk());
        }
        let body = self.state.blocks.set_state(block, state)?;
        self.accounts().remove(holder, body.requested);
        self.state.waiters.wake_pool();
        Ok(body)
    }

    /// Makes a growable block reach to `end` and have `requested` bytes, unless its budget refuses. Returns the address up to
    /// which its new pages have been used before.
    #[inline]
    pub fn resize_growable(
        &mut self,
        block: HandleOf<B>,
        holder: HolderId,
        end: usize,
        requested: usize,
    ) -> Result<usize, Refusal> {
        if self.accounts().budget_of(holder).is_some() {
            self.check_room_to_grow(block, holder, requested)?;
        }
        let range = self.state.blocks.arena().chunk(block.tag.chunk());
        let old_end = range.start + range.len;
        let is_confirmed = self.prepare_peak(end.saturating_sub(old_end));
        let (old, used_end) = self.state.blocks.resize_growable(block, end, requested)?;
        if is_confirmed {
            self.state.trust_live_bytes();
        }
        self.accounts().resize(holder, old.requested, requested);
        Ok(used_end)
    }

    /// Fails unless the budget of a live block has room for it to have `requested` bytes.
    pub fn check_room_to_grow(
        &mut self,
        block: HandleOf<B>,
        holder: HolderId,
        requested: usize,
    ) -> Result<(), Refusal> {
        let old = self.state.blocks.verify(block.id, |body| body.tag == block.tag)?.requested;
        let budget = self.accounts().budget_of(holder).filter(|_| requested > old);
        let whole = requested - self.accounts().overhead_of(holder);
        self.accounts().check_room(budget.as_ref(), requested.saturating_sub(old), whole)
    }

    pub fn note_unordered_work(&mut self) {
        self.state.has_unordered_work = true;
    }

    pub fn has_unordered_work(&self) -> bool {
        self.state.has_unordered_work
    }

    pub fn is_closed(&self) -> bool {
        self.state.is_closed
    }

    /// A waiter has to hear of every free, so caches take no blocks while one waits for the pool.
    fn cache_bound(&self) -> usize {
        let is_barred = self.state.is_halted || self.state.waiters.any_wait_for_pool();
        if is_barred { 0 } else { self.heaps.config.thread_cache }
    }

    /// Runs `change` on the queue of waiters, and keeps the caches in step with it.
    pub fn change_waiters<R>(&mut self, change: impl FnOnce(&mut Waiters) -> R) -> R {
        let (before, changed) = (self.cache_bound(), change(&mut self.state.waiters));
        let bound = self.cache_bound();
        if bound != before {
            self.for_each_cache(|cache, _| cache.set_bound(bound));
        }
        self.heaps.has_waiters.store(self.state.waiters.any_wait_for_bytes(), Relaxed);
        changed
    }

    /// Makes a record for the calling thread, unless the pool is closed.
    pub fn add_thread(&mut self) -> Option<Arc<ThreadRecord<B>>> {
        let config = &self.heaps.config;
        let largest = config.block_size::<B>(config.small_limit).min(config.thread_cache);
        let cache = Cache::new(self.state.blocks.arena().key(), self.cache_bound(), largest);
        (!self.state.is_closed).then(|| self.state.threads.add(cache, config.per_thread))
    }

    /// Empties the calling thread's cache for good, and gives up its handles on streams.
    pub fn remove_thread(&mut self) {
        let Some(local) = self.local.take() else { return };
        let State { threads, blocks, holders, .. } = &mut *self.state;
        threads.with_own(local, |cache| cache.close(blocks, holders));
        threads.remove(local);
        for heap in local.own().take_streams() {
            // SAFETY: the thread had a handle on each of these, and has forgotten them.
            unsafe { blocks.streams().remove_handle(heap) };
        }
    }

    /// Notes that the last `Pool` value has gone. Nothing can be allocated any more, so the caches are emptied for
    /// good, and an idle thread cannot keep the memory.
    pub fn close(&mut self) {
        let State { threads, blocks, holders, is_closed, .. } = &mut *self.state;
        threads.for_each(|cache| cache.close(blocks, holders));
        threads.clear();
        (*is_closed, self.local) = (true, None);
    }

    /// While the pool `is_halted`, no cache and no quick path hands anything out.
    pub fn set_halted(&mut self, is_halted: bool) {
        self.state.is_halted = is_halted;
        let bound = self.cache_bound();
        self.for_each_cache(|cache, blocks| {
            cache.drain(blocks);
            cache.set_bound(bound);
        });
        self.state.waiters.wake_all();
    }
}
