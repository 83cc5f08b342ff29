//! What a pool keeps for each thread, and who may touch it when.
//!
//! A cache has a lock of its own, which its thread only ever tries. Any other thread takes the pool's lock
//! first, so the owner has its cache to itself while it holds that.

use super::{
    config::{HandleOf, ThreadSettings, has_slab},
    holders::HolderId,
    request::Request,
    stats::PEAK_TOLERANCE,
    stream::Stream,
    taken::Issued,
    thread_cache::Cache,
};
use crate::{
    backend::Backend,
    sync::{SpinGuard, SpinLock},
};
use hashbrown::HashMap;
use std::{
    cell::{Cell, Ref, RefCell},
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::{Arc, Weak},
};

/// Shared by its thread and its pool, and keeps neither alive.
#[repr(align(128))]
pub struct ThreadRecord<B: Backend> {
    pool: u64,
    this: Weak<Self>,
    cache: SpinLock<Cache<B>>,
    own: OwnState<B>,
}

/// A stream and the number of its heap. The pointer is valid while the pool is, and the thread has its handle.
type HeldStream<B> = (NonNull<Stream<B>>, usize);

/// A thread lets go of all the streams that it has named when they pass this number.
const NAMED_STREAMS: usize = 256;

/// The part of a record that only its thread touches.
pub struct OwnState<B: Backend> {
    settings: Cell<ThreadSettings>,
    bypass_from: Cell<usize>,
    /// A Bloom filter of the sizes of the cache's large blocks, so that a miss takes no lock of the cache.
    large_sizes: Cell<u64>,
    /// The cache has refused a large block since the last large request. It takes none until the next,
    /// so a step that ends in many frees leaves nothing unmerged.
    is_freeing_many: Cell<bool>,
    /// The graph pools that take this thread's requests for their parents.
    captures: RefCell<Vec<Arc<Stream<B>>>>,
    /// The thread has a handle on each of these streams: its own, and those that it has named by their ids.
    own_stream: Cell<Option<HeldStream<B>>>,
    named_streams: RefCell<HashMap<u64, HeldStream<B>, ahash::RandomState>>,
}

// SAFETY: `own` is reached only through a `Local`, which stays on the record's thread.
unsafe impl<B: Backend> Sync for ThreadRecord<B> {}
// SAFETY: dropping a record follows none of its pointers, and all else in it is `Send`.
unsafe impl<B: Backend> Send for ThreadRecord<B> {}

/// The calling thread's record in one pool.
pub struct Local<'a, B: Backend>(&'a ThreadRecord<B>, PhantomData<*const ()>);

impl<B: Backend> Clone for Local<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Local<'_, B> {}

#[inline(always)]
fn filter_bit(size: usize) -> u64 {
    1 << ((size as u64).wrapping_mul(0x61c8_8647) >> 32 & 63)
}

impl<'a, B: Backend> Local<'a, B> {
    /// # Safety
    ///
    /// `record` was made for the calling thread.
    #[inline(always)]
    pub unsafe fn new(record: &'a ThreadRecord<B>) -> Self {
        Self(record, PhantomData)
    }

    #[inline(always)]
    pub fn own(self) -> &'a OwnState<B> {
        &self.0.own
    }

    /// A cached block of `size` bytes. This and `put` give up if another thread is looking at the cache.
    #[inline(always)]
    pub fn take(
        self,
        heap: usize,
        size: usize,
        is_small: bool,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        self.0.cache.try_lock()?.with(
            #[inline(always)]
            |cache| cache.take::<false>(heap, size, is_small, request),
        )
    }

    /// Whether the cache has taken the block.
    ///
    /// # Safety
    ///
    /// As for `SmallBlocks::put`.
    #[inline(always)]
    pub unsafe fn put(
        self,
        heap: usize,
        is_small: bool,
        block: HandleOf<B>,
        holder: HolderId,
    ) -> bool {
        if !is_small && !self.own().takes_large() {
            return false;
        }
        let Some(mut cache) = self.0.cache.try_lock() else { return false };
        cache.with(
            #[inline(always)]
            // SAFETY: the caller owns the live block, and gives it up if it is taken.
            |cache| unsafe { self.own().put::<false>(cache, heap, is_small, block, holder) },
        )
    }
}

impl<B: Backend> OwnState<B> {
    /// Offers a block to this thread's `cache`, and says whether that has taken it.
    ///
    /// # Safety
    ///
    /// As for `SmallBlocks::put`.
    #[inline(always)]
    pub unsafe fn put<const IS_LOCKED: bool>(
        &self,
        cache: &mut Cache<B>,
        heap: usize,
        is_small: bool,
        block: HandleOf<B>,
        holder: HolderId,
    ) -> bool {
        let Cache { small, large, accounting } = cache;
        if is_small {
            // SAFETY: the caller owns the live block, and gives it up if it is taken.
            return unsafe { small.put::<IS_LOCKED>(accounting, heap, block, holder) }.is_some();
        }
        // SAFETY: the caller owns the live block, and gives it up if it is taken.
        let Some(size) = (unsafe { large.put::<IS_LOCKED>(accounting, heap, block, holder) })
        else {
            return false;
        };
        self.large_sizes.set(self.large_sizes.get() | filter_bit(size));
        true
    }

    /// Whether it is worth asking the cache for a block of `size`.
    #[inline(always)]
    pub fn may_have(&self, size: usize, is_small: bool) -> bool {
        is_small || (has_slab::<B>() && self.large_sizes.get() & filter_bit(size) != 0)
    }

    /// Whether a large block should be offered to the cache. One with an inline descriptor never is: its
    /// free verifies its neighbours, and so reports an overrun at once.
    #[inline(always)]
    pub fn takes_large(&self) -> bool {
        has_slab::<B>() && !self.is_freeing_many.get()
    }

    /// Notes that the cache's large blocks were merged: for a request, or because there were too many.
    #[inline(always)]
    pub fn note_merge(&self, has_overflowed: bool) {
        self.large_sizes.set(0);
        self.is_freeing_many.set(has_overflowed);
    }

    /// The least request that must not be served from the cache or the free lists.
    #[inline(always)]
    pub fn bypass_from(&self) -> usize {
        self.bypass_from.get()
    }

    pub fn settings(&self) -> ThreadSettings {
        self.settings.get()
    }

    pub fn configure(&self, settings: ThreadSettings) {
        self.settings.set(settings);
        // In a capture every request takes the slow path, so the fast one need not know of captures.
        self.bypass_from.set(if !self.captures.borrow().is_empty() {
            0
        } else {
            settings.bypass_from()
        });
    }

    #[inline(always)]
    pub fn own_stream(&self) -> Option<NonNull<Stream<B>>> {
        self.own_stream.get().map(|(stream, _)| stream)
    }

    /// Takes over a handle on the stream that is this thread's own.
    pub fn set_own_stream(&self, stream: &Stream<B>) {
        self.own_stream.set(Some((stream.into(), stream.index)));
    }

    /// The stream that the thread has named `id`. The thread keeps its handle while the result is borrowed.
    #[inline]
    pub fn named_stream(&self, id: u64) -> Option<Ref<'_, NonNull<Stream<B>>>> {
        Ref::filter_map(self.named_streams.borrow(), |named| Some(&named.get(&id)?.0)).ok()
    }

    /// Takes over a handle on `stream`, and gives up handles as the numbers of their heaps: all earlier ones if
    /// there are too many, or this one if a call further up the stack is using the table.
    pub fn name_stream(&self, stream: &Stream<B>) -> Vec<usize> {
        let Ok(mut named) = self.named_streams.try_borrow_mut() else { return vec![stream.index] };
        let mut released = Vec::new();
        if named.len() >= NAMED_STREAMS {
            released.extend(named.drain().map(|(_, (_, heap))| heap));
        }
        released.extend(named.insert(stream.id, (stream.into(), stream.index)).map(|(_, it)| it));
        released
    }

    /// Gives up the thread's handles, as the numbers of their heaps.
    pub fn take_streams(&self) -> impl Iterator<Item = usize> {
        self.own_stream
            .take()
            .into_iter()
            .chain(self.named_streams.take().into_values())
            .map(|(_, heap)| heap)
    }

    /// Sends this thread's requests for the parent of `graph_pool` to it.
    pub fn redirect(&self, graph_pool: Arc<Stream<B>>) {
        self.captures.borrow_mut().push(graph_pool);
        self.configure(self.settings());
    }

    /// Undoes one `redirect`. Captures may end in any order.
    pub fn end_redirect(&self, graph_pool: &Stream<B>) {
        let at = self.captures.borrow().iter().rposition(|it| ptr::eq(&**it, graph_pool));
        let _ended = at.map(|at| self.captures.borrow_mut().remove(at));
        self.configure(self.settings());
    }

    /// The graph pool that serves this thread's requests for `stream`, if that is not one itself.
    pub fn graph_pool_for(&self, stream: &Stream<B>) -> Option<Arc<Stream<B>>> {
        let captures = self.captures.borrow();
        captures
            .iter()
            .rfind(|it| !stream.is_graph_pool() && it.base().index == stream.base().index)
            .cloned()
    }
}

/// The records of all threads that use a pool. It is under the pool's lock.
pub struct ThreadRecords<B: Backend> {
    pool: u64,
    records: Vec<Arc<ThreadRecord<B>>>,
    /// A `Local` borrows from the pool, so its record has to last as long, even if its thread forgets it.
    closed: Vec<Arc<ThreadRecord<B>>>,
    /// The one thread whose cache keeps large blocks. With several, one would pass over what another has freed.
    keeps_large: Option<Arc<ThreadRecord<B>>>,
    /// The address of that record, or 0.
    large_keeper: usize,
    /// The address of the record of the last thread that came to the lock for a small block, or 0.
    last_to_miss: usize,
}

impl<B: Backend> ThreadRecords<B> {
    /// # Safety
    ///
    /// No other value of this type is ever made with `pool` as its id.
    pub unsafe fn new(pool: u64) -> Self {
        Self {
            pool,
            records: Vec::new(),
            closed: Vec::new(),
            keeps_large: None,
            large_keeper: 0,
            last_to_miss: 0,
        }
    }

    /// How far a thread's load may rise unreported while it has the pool's lock. A flush only puts its changes in order
    /// with those of other threads, so a thread that is alone can put it off.
    #[inline(always)]
    pub fn tolerance_under_lock(&self) -> usize {
        if self.are_several() { 0 } else { PEAK_TOLERANCE }
    }

    #[inline(always)]
    pub fn are_several(&self) -> bool {
        self.records.len() > 1
    }

    /// Notes that `local` has come to the lock for a small block, and says whether the last to do so was another thread.
    #[inline(always)]
    pub fn note_miss(&mut self, local: Local<'_, B>) -> bool {
        let own = ptr::from_ref(local.0).addr();
        ![0, own].contains(&std::mem::replace(&mut self.last_to_miss, own))
    }

    pub fn add(&mut self, cache: Cache<B>, settings: ThreadSettings) -> Arc<ThreadRecord<B>> {
        let own = OwnState {
            settings: Cell::new(settings),
            bypass_from: Cell::new(settings.bypass_from()),
            large_sizes: Cell::new(0),
            is_freeing_many: Cell::new(true),
            captures: RefCell::default(),
            own_stream: Cell::new(None),
            named_streams: RefCell::default(),
        };
        let record = Arc::new_cyclic(|this| ThreadRecord {
            pool: self.pool,
            this: this.clone(),
            cache: SpinLock::new(cache),
            own,
        });
        self.records.push(Arc::clone(&record));
        record
    }

    pub fn remove(&mut self, local: Local<'_, B>) {
        self.records.retain(|record| !ptr::eq(&**record, local.0));
        if self.keeps_large.take_if(|record| ptr::eq(&**record, local.0)).is_some() {
            self.large_keeper = 0;
        }
    }

    /// Stops looking at the records, once the pool is closed.
    pub fn clear(&mut self) {
        self.closed.append(&mut self.records);
        (self.keeps_large, self.large_keeper) = (None, 0);
    }

    /// Makes `local` the thread that keeps large blocks. `release` runs on the cache of the one before.
    #[inline(always)]
    pub fn pass_large_to(
        &mut self,
        local: Option<Local<'_, B>>,
        release: impl FnOnce(&mut Cache<B>),
    ) {
        if has_slab::<B>() && self.large_keeper != local.map_or(0, |it| ptr::from_ref(it.0).addr())
        {
            self.change_large_keeper(local, release);
        }
    }

    #[cold]
    #[inline(never)]
    fn change_large_keeper(
        &mut self,
        local: Option<Local<'_, B>>,
        release: impl FnOnce(&mut Cache<B>),
    ) {
        self.large_keeper = local.map_or(0, |it| ptr::from_ref(it.0).addr());
        if let Some(before) = self.keeps_large.take() {
            before.cache.lock().with(|cache| {
                cache.large.close();
                release(cache);
            });
        }
        self.keeps_large = local.and_then(|local| local.0.this.upgrade());
    }

    /// Runs `work` on the calling thread's cache.
    #[inline(always)]
    pub fn with_own<R>(&mut self, local: Local<'_, B>, work: impl FnOnce(&mut Cache<B>) -> R) -> R {
        assert!(local.0.pool == self.pool, "the record is of this pool");
        // SAFETY: other threads reach the cache only through `self`, which is borrowed exclusively.
        unsafe { local.0.cache.lock_alone() }.with(work)
    }

    /// Runs `work` on each cache in turn.
    pub fn for_each(&mut self, mut work: impl FnMut(&mut Cache<B>)) {
        self.records.iter().for_each(|record| record.cache.lock().with(&mut work));
    }

    /// Like `for_each`, without the cache of `local`.
    pub fn for_each_other(
        &mut self,
        local: Option<Local<'_, B>>,
        mut work: impl FnMut(&mut Cache<B>),
    ) {
        let is_other =
            |record: &&Arc<ThreadRecord<B>>| local.is_none_or(|it| !ptr::eq(it.0, &***record));
        self.records.iter().filter(is_other).for_each(|record| record.cache.lock().with(&mut work));
    }

    /// Locks every cache, so that no thread changes a descriptor or a count.
    pub fn lock_all(&mut self) -> Vec<SpinGuard<'_, Cache<B>>> {
        self.records.iter().map(|record| record.cache.lock()).collect()
    }
}
