//! The handle through which a pool allocates for one stream.

use super::{
    budget::BudgetNode,
    chunks::ChunkId,
    config::{StoreOf, has_slab},
    core::Core,
    goals, growable,
    growth::Growth,
    handle::{Allocation, PoolRef},
    need::Need,
    reclaim::{self, Options},
    request::{Account, Request, Site},
    steal,
    stream::{Role, SizePool, Stream},
    taken::{Issued, Taken},
    thread_record::Local,
};
use crate::{backend::Backend, block::Store, error::Error, sync::Mutex};
use std::{
    marker::PhantomData,
    mem::ManuallyDrop,
    ptr::{self, NonNull},
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Keeps the pool, and keeps its stream from being abandoned.
pub struct Allocator<B: Backend> {
    /// The stream heaps keep it while it has a handle. A share of its `Arc` could outlive the backend.
    stream: NonNull<Stream<B>>,
    pool: PoolRef<B>,
}

// SAFETY: the pointer acts as an `Arc` of a stream, which is `Send` and `Sync`, as the pool is.
unsafe impl<B: Backend> Send for Allocator<B> {}
// SAFETY: a shared allocator gives only shared references.
unsafe impl<B: Backend> Sync for Allocator<B> {}

impl<B: Backend> Allocator<B> {
    /// A handle on the one shared heap of `queue`.
    pub fn on_queue(pool: &PoolRef<B>, queue: B::Stream) -> Result<Self, Error> {
        let is_per_thread = pool.backend().stream_of_this_thread(&queue).is_some();
        Self::shared(pool, queue, if is_per_thread { Role::PerThread } else { Role::Shared })
    }

    fn shared(pool: &PoolRef<B>, queue: B::Stream, role: Role<B>) -> Result<Self, Error> {
        Self::with_id(pool, pool.backend().stream_id(&queue)?, queue, role)
    }

    /// A handle on a second heap of the home stream, if uploads are to have chunks of their own.
    pub fn for_uploads(pool: &PoolRef<B>) -> Result<Option<Self>, Error> {
        if !(pool.config().backend.binds_whole_chunks && pool.config().fits_chunks) {
            return Ok(None);
        }
        let queue = pool.backend().home_stream();
        // The complement of the stream's id gives it a heap that no other handle finds.
        Self::with_id(pool, !pool.backend().stream_id(&queue)?, queue, Role::Shared).map(Some)
    }

    /// Whether this handle's memory was set aside for it: by an admission, or as the pool's first chunk or reserve.
    pub fn has_memory_set_aside(&self) -> bool {
        !matches!(self.stream().role, Role::Shared)
            || self.pool.config().first_chunk_size > self.pool.config().chunk_size
            || self.pool.heaps.lock().has_reserve()
    }

    fn with_id(pool: &PoolRef<B>, id: u64, queue: B::Stream, role: Role<B>) -> Result<Self, Error> {
        let pool = pool.clone();
        let mut locked = pool.heaps.lock();
        let streams = locked.blocks().streams();
        if let Some(stream) = streams.find(id).map(|stream| NonNull::from(&**stream)) {
            drop(locked);
            return Ok(Self { stream, pool });
        }
        if matches!(role, Role::PerThread) {
            streams.claim_per_thread(id)?;
        }
        let stream = NonNull::from(&**streams.add(id, Arc::new(queue), role));
        drop(locked);
        Ok(Self { stream, pool }.after_adding())
    }

    /// Runs `work` with a handle on the shared heap of the queue `id`. The thread keeps that handle, so its later
    /// calls take no lock and count no reference. `open` makes the queue if the pool does not know it.
    #[inline]
    pub fn with_named<T>(
        &self,
        id: u64,
        open: impl FnOnce() -> Result<B::Stream, Error>,
        work: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.stream().reserves_for(id) {
            return work(self);
        }
        let Some(stream) = self.pool.local().and_then(|local| local.own().named_stream(id)) else {
            return work(&self.name(id, open)?);
        };
        // SAFETY: the copy of the reference is never dropped, and `self` keeps the pool for longer.
        let pool = unsafe { ptr::read(&self.pool) };
        work(&ManuallyDrop::new(Self { stream: *stream, pool }))
    }

    #[cold]
    fn name(
        &self,
        id: u64,
        open: impl FnOnce() -> Result<B::Stream, Error>,
    ) -> Result<Self, Error> {
        let known =
            self.pool.heaps.lock().blocks().streams().find(id).map(|it| NonNull::from(&**it));
        let named = match known {
            Some(stream) => Self { stream, pool: self.pool.clone() },
            None => Self::shared(&self.pool, open()?, Role::Shared)?,
        };
        if let Some(local) = self.pool.local() {
            let mut locked = self.pool.heaps.lock();
            let streams = locked.blocks().streams();
            streams.add_handle(named.stream().index);
            for heap in local.own().name_stream(named.stream()) {
                // SAFETY: the thread has given up its handle on this heap, and no call is using it.
                unsafe { streams.remove_handle(heap) };
            }
        }
        Ok(named)
    }

    /// A program that makes a stream for each request must not pile them up.
    fn after_adding(self) -> Self {
        Growth::try_lock(&self.pool).inspect(|growth| steal::forget_spent_streams(growth));
        self
    }

    /// Another handle on stream heap `heap`, which something else keeps during this call.
    pub fn on_heap(&self, heap: usize) -> Self {
        let (pool, mut locked) = (self.pool.clone(), self.pool.heaps.lock());
        locked.blocks().streams().add_handle(heap);
        Self { stream: NonNull::from(&**locked.blocks().streams().stream(heap)), pool }
    }

    /// A handle on a new private heap that draws on this one's stream. `queue` is the same queue, if the
    /// backend has to tell the two apart.
    fn private(
        &self,
        queue: Option<B::Stream>,
        role: impl FnOnce(Arc<Stream<B>>) -> Role<B>,
    ) -> Self {
        let (pool, base, mut locked) =
            (self.pool.clone(), self.stream().base(), self.pool.heaps.lock());
        let streams = locked.blocks().streams();
        let role = role(Arc::clone(streams.stream(base.index)));
        let stream = NonNull::from(&**streams.add(
            base.id,
            queue.map_or_else(|| Arc::clone(&base.queue), Arc::new),
            role,
        ));
        drop(locked);
        Self { stream, pool }.after_adding()
    }

    /// A handle on a new graph pool. This one's stream is not the per-thread one, and `queue` is the same queue.
    pub fn graph_pool(&self, queue: B::Stream) -> Self {
        self.private(Some(queue), |parent| Role::Graph { parent, keeper: Mutex::default() })
    }

    #[inline(always)]
    pub fn pool(&self) -> &PoolRef<B> {
        &self.pool
    }

    #[inline(always)]
    pub fn stream(&self) -> &Stream<B> {
        // SAFETY: this handle keeps the stream.
        unsafe { self.stream.as_ref() }
    }

    /// If this handle means another queue on the calling thread, or is a graph pool's: a handle on that queue's
    /// own heap.
    pub fn resolved(&self) -> Result<Option<Self>, Error> {
        let stream = self.stream();
        Ok(match (&stream.role, self.pool.local()) {
            (Role::Shared | Role::Reservation { .. }, _) => None,
            (Role::Graph { parent, .. }, _) => Some(self.on_heap(parent.index)),
            // The thread keeps a handle too, so that what is reserved there does not pass for abandoned.
            (Role::PerThread, Some(local)) => Some(self.on_heap(self.own_stream(local)?.index)),
            (Role::PerThread, None) => Some(self.on_own_queue()?),
        })
    }

    fn on_own_queue(&self) -> Result<Self, Error> {
        let queue = self.pool.backend().stream_of_this_thread(&self.stream().queue);
        Self::shared(
            &self.pool,
            queue.ok_or(Error::Config("the backend's stream is no longer one for each thread"))?,
            Role::Shared,
        )
    }

    /// The calling thread's own stream, which this handle's stands for.
    #[inline]
    fn own_stream(&self, local: Local<'_, B>) -> Result<&Stream<B>, Error> {
        #[cold]
        fn claim<B: Backend>(
            per_thread: &Allocator<B>,
            local: Local<'_, B>,
        ) -> Result<NonNull<Stream<B>>, Error> {
            let own = per_thread.on_own_queue()?;
            own.pool.heaps.lock().blocks().streams().add_handle(own.stream().index);
            local.own().set_own_stream(own.stream());
            Ok(own.stream)
        }

        let stream = local.own().own_stream().map_or_else(|| claim(self, local), Ok)?;
        // SAFETY: the thread's handle keeps the stream until the thread leaves the pool, which `self` keeps.
        Ok(unsafe { stream.as_ref() })
    }

    /// The calling thread's record and stream, if its cache may serve a request of `size` bytes there.
    #[inline(always)]
    pub(super) fn cached_stream(&self, size: usize) -> Option<(Local<'_, B>, &Stream<B>)> {
        let (local, mut stream) = (self.pool.local()?, self.stream());
        if !stream.is_cached() {
            stream =
                matches!(stream.role, Role::PerThread).then(|| self.own_stream(local))?.ok()?;
        }
        (size < local.own().bypass_from()).then_some((local, stream))
    }

    /// A block and its address, from the thread's cache or the stream's own free lists. `None` if that is not all
    /// it takes.
    #[inline(always)]
    pub fn allocate_quickly(&self, request: Request<'_>) -> Option<(Allocation<B>, usize)> {
        let (local, stream) = self.cached_stream(request.size)?;
        let (core, Request { size, align, site, account, overhead }) = (&*self.pool, request);
        let (config, heap) = (core.config(), stream.index);
        let issued = if !config.is_plain(align) || overhead > 0 {
            take_unusual(core, local, heap, Request { size, align, site, account, overhead })
        } else if size <= config.small_limit {
            take_plain::<B, true>(core, local, heap, size, site, account)
        } else if local.own().may_have(config.block_size::<B>(size), false) {
            take_plain::<B, false>(core, local, heap, size, site, account)
        } else {
            take_plain_locked::<B, false>(core, local, heap, size, site, account)
        }?;
        // SAFETY: the block has just been handed out for this stream.
        Some(unsafe { Allocation::adopt(&self.pool, stream, issued.expand()) })
    }

    /// A block and its address, by whatever means. It lies in no chunk of `apart`.
    #[inline(never)]
    pub fn allocate(
        &self,
        request: Request<'_>,
        apart: &[ChunkId],
        options: Options<'_>,
    ) -> Result<(Allocation<B>, usize), Error> {
        self.allocate_noting_zeros(request, apart, options).map(|(allocated, _)| allocated)
    }

    /// Like `allocate`, with the address from which the block is known to be all zero. That may be past its end.
    pub fn allocate_noting_zeros(
        &self,
        request: Request<'_>,
        apart: &[ChunkId],
        options: Options<'_>,
    ) -> Result<((Allocation<B>, usize), usize), Error> {
        self.on_own_stream(|stream| self.allocate_on(stream, request, apart, options))
    }

    fn allocate_on(
        &self,
        stream: &Stream<B>,
        request: Request<'_>,
        apart: &[ChunkId],
        options: Options<'_>,
    ) -> Result<((Allocation<B>, usize), usize), Error> {
        let (core, config) = (&*self.pool, self.pool.config());
        let graph_pool = core.local().and_then(|local| local.own().graph_pool_for(stream));
        let home = graph_pool.as_deref().unwrap_or(stream);
        let adopt = |home: &Stream<B>, taken: Taken<B>| {
            let fresh_from = taken.fresh_from;
            // SAFETY: this is called only with a block that has just been handed out for `home`.
            (unsafe { Allocation::adopt(&self.pool, home, taken) }, fresh_from)
        };

        let mut locked = core.lock();
        let pool = locked.pool_for(request.size);
        if request.size <= config.small_limit && !apart.is_empty() {
            // Such blocks are freed into the cache but never taken from it, so they would pile up there.
            locked.with_cache(|cache, blocks| {
                cache.small.size_after_miss(
                    blocks,
                    home.index,
                    config.block_size::<B>(request.size),
                )
            });
        }
        if home.is_reserving()
            && !config.isolates
            && core.check_alive().is_ok()
            && let Ok(Some(taken)) = locked.allocate_from(
                [SizePool::Large.list_of(home.index)],
                home.index,
                request,
                apart,
            )
        {
            return Ok(adopt(home, taken));
        }
        drop(locked);

        let serve = |need: Need<'_, B>| {
            Ok(adopt(need.home, reclaim::serve(core, &goals::Block, &need, options)?))
        };
        let pooled = Need { home, apart, ..Need::plain(home.base(), request) };
        let bypasses = config.isolates || request.size >= core.bypass_from();
        let is_huge = bypasses || request.size >= config.huge_threshold;
        let ordinary = Need { home: home.base(), pool, bypasses, is_huge, ..pooled };
        match home.role {
            Role::Graph { .. } if home.capturing_keeper().is_none() => {
                core.check_alive().and(Err(Error::CaptureEnded))
            }
            Role::Graph { .. } => serve(Need { pool, ..pooled }),
            _ if !home.is_reserving() => serve(ordinary),
            _ if !config.isolates => serve(pooled),
            // For an admitted request, a block that is not isolated is better than none.
            _ => match serve(ordinary) {
                Err(Error::OutOfMemory(_)) => serve(pooled),
                isolated => isolated,
            },
        }
    }

    /// An allocation with no block, and an address for it that is aligned to `align`.
    pub fn empty(&self, align: usize) -> (Allocation<B>, usize) {
        // An empty slice still needs an aligned address that is not null.
        let address =
            if has_slab::<B>() { 0 } else { align.max(self.pool.config().backend.alignment) };
        (self.empty_on(self.stream()), address)
    }

    /// An allocation with no block, whose home is another stream of the same pool.
    pub fn empty_on(&self, home: &Stream<B>) -> Allocation<B> {
        let mut locked = self.pool.heaps.lock();
        assert!(
            ptr::eq(home, &**locked.blocks().streams().stream(home.index)),
            "the stream is this pool's"
        );
        locked.blocks().add_reference(Some(home.index));
        // SAFETY: the references have just been counted.
        unsafe { Allocation::adopt_empty(&self.pool, home) }
    }

    /// Runs `work` on the stream that this handle means on the calling thread.
    #[inline]
    pub fn on_own_stream<T>(
        &self,
        work: impl FnOnce(&Stream<B>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if !matches!(self.stream().role, Role::PerThread) {
            return work(self.stream());
        }
        match self.pool.local() {
            Some(local) => work(self.own_stream(local)?),
            // The thread's record is gone, but its stream is still not that of other exiting threads.
            None => work(self.on_own_queue()?.stream()),
        }
    }

    /// Runs `work` on the shared heap that this handle draws on for the calling thread.
    pub(super) fn on_base<T>(
        &self,
        work: impl FnOnce(&Stream<B>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.on_own_stream(|stream| work(stream.base()))
    }

    /// Makes sure that one free block of the stream holds the request.
    pub fn reserve(&self, request: Request<'_>, options: Options<'_>) -> Result<(), Error> {
        self.on_base(|stream| {
            reclaim::serve(&self.pool, &goals::FreeSpace, &Need::plain(stream, request), options)
        })
    }

    /// A handle on a reservation of `request.size` bytes, with the limit of `budget` paid for. The request's own
    /// budget is the one around that.
    pub fn admit(
        &self,
        budget: &Arc<BudgetNode>,
        request: Request<'_>,
        options: Options<'_>,
    ) -> Result<Self, Error> {
        let resolved = self.resolved()?;
        let parent = resolved.as_ref().unwrap_or(self);
        let outer = self.stream().is_reserving().then(|| {
            Arc::clone(self.pool.heaps.lock().blocks().streams().stream(self.stream().index))
        });
        let admitted = parent.private(None, |parent| Role::Reservation {
            parent,
            outer,
            has_ended: false.into(),
        });
        let base = parent.stream().base();
        let home = if self.stream().is_reserving() { self.stream() } else { base };
        let goal = goals::Reservation { heap: admitted.stream().index, budget };
        reclaim::serve(&self.pool, &goal, &Need { home, ..Need::plain(base, request) }, options)?;
        Ok(admitted)
    }

    /// Gives the free memory of this handle's reservation back. What is freed there later is any stream's to take, or goes to
    /// the reservation around it.
    pub fn end_reservation(&self) {
        let (stream, mut locked) = (self.stream(), self.pool.heaps.lock());
        if let Role::Reservation { parent, has_ended, .. } = &stream.role
            && !has_ended.swap(true, Relaxed)
        {
            // They all share one queue, so this needs no fence.
            locked
                .blocks()
                .transfer_all(stream.index, stream.outer_reservation().unwrap_or(parent).index);
            locked
                .blocks()
                .chunks()
                .end_claims(stream.index, stream.outer_reservation().map(|it| it.index));
            locked.blocks().streams().release_lists(stream.index);
            locked.waiters().wake_pool();
        }
    }

    /// An empty block that can grow in place to hold `most`, and its address. With them comes the address up to which its
    /// bytes may not be zero.
    pub fn allocate_growable(
        &self,
        most: Request<'_>,
        options: Options<'_>,
    ) -> Result<((Allocation<B>, usize), usize), Error> {
        let ranges = growable::ranges_of(&self.pool)?;
        let size = (StoreOf::<B>::HEADER + most.overhead).next_multiple_of(ranges.page);
        // An admitted task keeps its pages.
        let bypasses = (self.pool.config().isolates || most.size >= self.pool.bypass_from())
            && !self.stream().is_reserving();
        self.on_base(|stream| {
            let home = if self.stream().is_reserving() { self.stream() } else { stream };
            let need = Need {
                bypasses,
                home,
                ..Need::plain(stream, Request { size, overhead: 0, ..most })
            };
            let taken =
                reclaim::serve(&self.pool, &goals::NewGrowable { most, ranges }, &need, options)?;
            let used_end = taken.fresh_from;
            // SAFETY: the block has just been handed out for this stream.
            Ok((unsafe { Allocation::adopt(&self.pool, stream, taken) }, used_end))
        })
    }

    /// Sends the calling thread's requests for the parent of this graph pool to it, until the guard is dropped.
    pub fn redirect_thread(self: &Arc<Self>) -> Redirect<B> {
        let own = Arc::clone(self.pool.heaps.lock().blocks().streams().stream(self.stream().index));
        self.pool.local().inspect(|local| local.own().redirect(own));
        Redirect { allocator: Arc::clone(self), on_this_thread: PhantomData }
    }

    /// The graph pool that takes the calling thread's requests for this handle, if that is not one itself.
    pub fn redirected_to(&self) -> Option<Arc<Stream<B>>> {
        self.pool.local()?.own().graph_pool_for(self.stream())
    }

    /// Whether the calling thread's requests are neither captured nor told to bypass the pool altogether.
    #[inline(always)]
    pub fn is_thread_pooling(&self) -> bool {
        self.pool.local().is_some_and(|local| local.own().bypass_from() > 0)
    }
}

/// Serves a request with no overhead, at the backend's own alignment. Its fields come one by one, and so in registers.
#[inline(never)]
fn take_plain<B: Backend, const IS_SMALL: bool>(
    core: &Core<B>,
    local: Local<'_, B>,
    heap: usize,
    size: usize,
    site: Site,
    account: Option<&Arc<Account>>,
) -> Option<Issued<B>> {
    let request = Request { account, ..Request::new(size, 1, site) };
    match local.take(heap, core.config().block_size::<B>(size), IS_SMALL, request) {
        None => take_plain_locked::<B, IS_SMALL>(core, local, heap, size, site, account),
        cached => cached,
    }
}

#[inline(never)]
fn take_plain_locked<B: Backend, const IS_SMALL: bool>(
    core: &Core<B>,
    local: Local<'_, B>,
    heap: usize,
    size: usize,
    site: Site,
    account: Option<&Arc<Account>>,
) -> Option<Issued<B>> {
    take_locked(core, local, heap, IS_SMALL, Request { account, ..Request::new(size, 1, site) })
}

#[inline(never)]
fn take_unusual<B: Backend>(
    core: &Core<B>,
    local: Local<'_, B>,
    heap: usize,
    request: Request<'_>,
) -> Option<Issued<B>> {
    let config = core.config();
    let (size, is_small) =
        (config.block_size::<B>(request.size), request.size <= config.small_limit);
    let may_be_cached = config.is_plain(request.align) && local.own().may_have(size, is_small);
    let cached = may_be_cached.then(|| local.take(heap, size, is_small, request)).flatten();
    cached.or_else(|| take_locked(core, local, heap, is_small, request))
}

#[inline(always)]
fn take_locked<B: Backend>(
    core: &Core<B>,
    local: Local<'_, B>,
    heap: usize,
    is_small: bool,
    request: Request<'_>,
) -> Option<Issued<B>> {
    let mut locked = core.heaps.lock_unflushed(Some(local));
    let issued = locked.allocate(heap, is_small, request);
    if locked.blocks().arena().damage().has_unreported() {
        drop(locked);
        core.report();
    }
    issued
}

impl<B: Backend> Drop for Allocator<B> {
    fn drop(&mut self) {
        let (stream, mut locked) = (self.stream(), self.pool.heaps.lock());
        // SAFETY: this is the handle's end, and the stream is not dropped while the pool stays locked.
        if unsafe { locked.blocks().streams().remove_handle(stream.index) }
            && stream.parent().is_some()
        {
            if let Role::Reservation { parent, .. } = &stream.role {
                // The two share one queue, so this needs no fence.
                locked.blocks().transfer_all(stream.index, parent.index);
            }
            locked.waiters().wake_pool();
        }
    }
}

/// Ends a [redirection](Allocator::redirect_thread) when it is dropped.
pub struct Redirect<B: Backend> {
    allocator: Arc<Allocator<B>>,
    on_this_thread: PhantomData<*const ()>,
}

impl<B: Backend> Drop for Redirect<B> {
    fn drop(&mut self) {
        let graph_pool = self.allocator.stream();
        self.allocator.pool.local().inspect(|local| local.own().end_redirect(graph_pool));
    }
}
