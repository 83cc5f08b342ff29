//! How a thread finds its record in a pool, and what happens when either of them ends.

use super::{ThreadSettings, cache::Cache, latest::Hint};
use crate::{
    arena::block_size,
    backend::Backend,
    pool::{
        Error, PoolEvent,
        core::{Core, Request},
        holder::Holder,
        state::{Held, State, StoreOf},
        streams::{Lane, Role},
    },
    sync::{Mutex, OwnerLock, local},
};
use std::{
    cell::{Cell, RefCell},
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::Arc,
};

/// Shared by its thread and its pool, and keeps neither alive.
#[repr(align(128))]
pub(in crate::pool) struct ThreadRecord<B: Backend> {
    pub(super) cache: OwnerLock<Cache<B>>,
    /// Until the last `Pool` value goes, which waits for this lock before it lets the pool go.
    pool: Mutex<Option<Holder<B>>>,
    /// The rest is its thread's alone.
    settings: Cell<ThreadSettings>,
    bypass_from: Cell<usize>,
    hint: Cell<Hint>,
    own_lane: Cell<Option<NonNull<Lane<B>>>>,
    /// The private lane that takes this thread's requests for its parent.
    capture: Cell<Option<NonNull<Lane<B>>>>,
}

// SAFETY: the cells are reached only through `Local` and `leave_pool`, both on the record's thread.
unsafe impl<B: Backend> Sync for ThreadRecord<B> {}
// SAFETY: dropping it touches nothing that `own_lane` points at.
unsafe impl<B: Backend> Send for ThreadRecord<B> {}

/// The calling thread's record. Not to be kept across user code unless a `Pool` is held: that code
/// could make this thread drop the records of closed pools.
pub(in crate::pool) struct Local<'a, B: Backend>(&'a ThreadRecord<B>, PhantomData<*const ()>);

trait AnyRecord {
    fn is_closed(&self) -> bool;
    fn leave_pool(&self);
}

/// A thread's records, by the ids of their pools.
struct Records(RefCell<Vec<(u64, Arc<dyn AnyRecord>)>>);

/// The id of a pool, and the record of this thread in it.
type Shortcut = Cell<(u64, *const ())>;
const SHORTCUTS: usize = 8;

local! {
    /// Has no destructor, so it can be read at any time.
    static RECENT: [Shortcut; SHORTCUTS] = [const { Cell::new((0, ptr::null())) }; SHORTCUTS];
}
local! {
    static RECORDS: Records = Records(RefCell::new(Vec::new()));
}

fn forget_shortcuts() {
    _ = RECENT.try_with(|recent| recent.iter().for_each(|slot| slot.set((0, ptr::null()))));
}

impl Drop for Records {
    /// Destructors that run after this one find no record, and take the pool's lock.
    fn drop(&mut self) {
        forget_shortcuts();
        self.0.get_mut().iter().for_each(|(_, record)| record.leave_pool());
    }
}

impl<B: Backend> AnyRecord for ThreadRecord<B> {
    fn is_closed(&self) -> bool {
        self.pool.lock().is_none()
    }

    /// Calls neither the backend nor the user: both may be gone by the time a thread ends.
    fn leave_pool(&self) {
        let pool = self.pool.lock();
        let Some(pool) = &*pool else { return };
        let mut state = pool.core().state.lock();
        self.retire(&mut state);
        state.threads.retain(|record| !ptr::eq(&**record, self));
        if let Some(lane) = self.own_lane.take() {
            // SAFETY: `LaneEntry::threads` has kept the lane.
            let index = unsafe { lane.as_ref() }.index;
            state.lanes[index].iter_mut().for_each(|entry| entry.threads -= 1);
        }
    }
}

impl<B: Backend> ThreadRecord<B> {
    fn retire(&self, state: &mut State<B>) {
        self.cache.lock().with(|cache| {
            cache.settle(state);
            cache.drain(state);
            cache.bound = 0;
        });
    }
}

impl<'a, B: Backend> Local<'a, B> {
    /// Gives up if another thread is draining the cache.
    #[inline(always)]
    pub fn try_cache<R>(&self, work: impl FnOnce(&mut Cache<B>) -> R) -> Option<R> {
        Some(self.0.cache.try_lock()?.with(work))
    }

    /// A cached block and its address. This and the next give up as `try_cache` does.
    #[inline(always)]
    pub fn take(&self, lane: usize, size: usize, request: Request) -> Option<(Held<B>, usize)> {
        self.try_cache(
            #[inline(always)]
            move |cache| cache.take(lane, size, request),
        )?
    }

    #[inline(always)]
    pub(super) fn hint(&self) -> &Cell<Hint> {
        &self.0.hint
    }

    /// Whether the cache has taken the block, with no need to allocate for that.
    #[inline(always)]
    pub fn put_in_place(&self, lane: usize, block: Held<B>) -> bool {
        let bypass_from = self.bypass_from();
        self.try_cache(
            #[inline(always)]
            move |cache| cache.put::<false>(lane, block, bypass_from),
        ) == Some(true)
    }

    /// Whether the cache has taken the block.
    #[inline(never)]
    pub fn put(&self, lane: usize, block: Held<B>) -> bool {
        self.try_cache(|cache| cache.put::<true>(lane, block, self.bypass_from())) == Some(true)
    }

    /// Settles the cache's counts, and runs `work` on it. `state` is that of the record's pool.
    #[inline(always)]
    pub fn cache_locked<R>(
        &self,
        state: &mut State<B>,
        work: impl FnOnce(&mut Cache<B>, &mut State<B>) -> R,
    ) -> R {
        // SAFETY: this is the record's thread, and any other would need the lock on `state`.
        unsafe {
            self.0.cache.with_unlocked(|cache| {
                cache.settle(state);
                work(cache, state)
            })
        }
    }

    /// Moves the cache's counts to the pool's, so that peaks see what follows in the right order.
    #[inline(always)]
    pub fn settle(&self, state: &mut State<B>) {
        self.cache_locked(state, |_, _| ());
    }

    #[inline(always)]
    pub fn bypass_from(&self) -> usize {
        self.0.bypass_from.get()
    }

    pub fn settings(&self) -> ThreadSettings {
        self.0.settings.get()
    }

    pub fn configure(&self, settings: ThreadSettings) {
        self.0.settings.set(settings);
        // In a capture every request takes the slow path, so the fast one need not know of captures.
        let is_capturing = self.0.capture.get().is_some();
        self.0.bypass_from.set(if is_capturing { 0 } else { settings.bypass_from() });
    }

    /// Sends this thread's requests for the parent of `private` to it, and returns the lane before.
    ///
    /// # Safety
    ///
    /// The lane stays alive until it is replaced.
    #[cfg(feature = "cuda")]
    pub unsafe fn redirect(&self, private: Option<NonNull<Lane<B>>>) -> Option<NonNull<Lane<B>>> {
        let before = self.0.capture.replace(private);
        self.configure(self.settings());
        before
    }

    /// The lane that serves this thread's requests for `lane`.
    pub fn redirected(&self, lane: &'a Lane<B>) -> &'a Lane<B> {
        // SAFETY: the promise made to `redirect`.
        let private = self.0.capture.get().map(|private| unsafe { private.as_ref() });
        let draws_on_it = |private: &&Lane<B>| matches!(&private.role, Role::Private { parent, .. } if parent.index == lane.index);
        private.filter(draws_on_it).unwrap_or(lane)
    }

    /// This thread's lane for the stream that `per_thread` stands for.
    #[inline]
    pub fn own_lane(&self, per_thread: &'a Lane<B>) -> Result<&'a Lane<B>, Error> {
        let lane = self.0.own_lane.get().map_or_else(|| self.claim_lane(per_thread), Ok)?;
        // SAFETY: `LaneEntry::threads` keeps the lane for as long as this thread has its record.
        Ok(unsafe { lane.as_ref() })
    }

    #[cold]
    fn claim_lane(&self, per_thread: &Lane<B>) -> Result<NonNull<Lane<B>>, Error> {
        let core = per_thread.pool.core();
        let Some(lane) = per_thread.on_this_thread()? else {
            return Err(Error::Config("the backend's stream is no longer one for each thread"));
        };
        core.state.lock().lanes[lane.index].iter_mut().for_each(|entry| entry.threads += 1);
        self.0.own_lane.set(Some(NonNull::from(&*lane)));
        Ok(NonNull::from(&*lane))
    }
}

impl<B: Backend> Lane<B> {
    /// If this lane's stream is another queue on each thread: the lane of the calling thread's.
    pub fn on_this_thread(&self) -> Result<Option<Arc<Self>>, Error> {
        let own = self.pool.core().source.backend.stream_of_this_thread(&self.stream);
        own.map(|stream| self.pool.shared_lane(stream, Role::Ordinary)).transpose()
    }
}

impl<B: Backend> Holder<B> {
    /// `None` once the thread is ending, or if it first meets the pool after that was closed.
    #[inline(always)]
    pub fn local(&self) -> Option<Local<'_, B>> {
        // SAFETY: `RECORDS` has just given it for this pool, and owns it.
        self.recent_local()
            .or_else(|| Some(Local(unsafe { &*self.find_record()?.cast() }, PhantomData)))
    }

    /// The same, but only if the thread has a shortcut to it.
    #[inline(always)]
    pub fn recent_local(&self) -> Option<Local<'_, B>> {
        let id = self.core().id;
        let (known, record) =
            RECENT.try_with(|recent| recent[id as usize % SHORTCUTS].get()).ok()?;
        // SAFETY: ids are never reused, so this is a record of this pool's type. `RECORDS` owns it,
        // and forgets all shortcuts before it drops any.
        (known == id).then(|| Local(unsafe { &*record.cast() }, PhantomData))
    }

    #[cold]
    #[inline(never)]
    fn find_record(&self) -> Option<*const ()> {
        let id = self.core().id;
        let find = |records: &Records| {
            let mut records = records.0.borrow_mut();
            if let Some((_, record)) = records.iter().find(|(pool, _)| *pool == id) {
                return Some(Arc::as_ptr(record).cast::<()>());
            }
            let record = self.register()?;
            forget_shortcuts();
            records.retain(|(_, record)| !record.is_closed());
            let address = Arc::as_ptr(&record).cast();
            records.push((id, record));
            Some(address)
        };
        let record = RECORDS.try_with(find).ok()??;
        _ = RECENT.try_with(|recent| recent[id as usize % SHORTCUTS].set((id, record)));
        Some(record)
    }

    fn register(&self) -> Option<Arc<ThreadRecord<B>>> {
        let (config, mut state) = (&self.core().config, self.core().state.lock());
        if state.is_closed {
            return None;
        }
        let largest = block_size::<StoreOf<B>>(config.small_limit, config.backend.alignment);
        let bound = if state.is_poisoned { 0 } else { config.thread_cache };
        let record = Arc::new(ThreadRecord {
            cache: OwnerLock::new(Cache::new(state.heap.key(), bound, largest)),
            // SAFETY: `close` takes this away while it still has its own unit.
            pool: Mutex::new(Some(unsafe { self.another() })),
            settings: Cell::new(config.per_thread),
            bypass_from: Cell::new(config.per_thread.bypass_from()),
            hint: Cell::new(Hint::Empty(0)),
            own_lane: Cell::new(None),
            capture: Cell::new(None),
        });
        state.threads.push(Arc::clone(&record));
        Some(record)
    }
}

impl<B: Backend> Core<B> {
    /// For when the last `Pool` value goes. Nothing can be allocated any more, so the caches are
    /// emptied for good, and an idle thread cannot keep the memory.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        threads.iter().for_each(|record| record.retire(&mut state));
        self.report_damage(state);
        threads.iter().for_each(|record| *record.pool.lock() = None);
        self.release_quarantine(0);
        self.observe(|| PoolEvent::Closed);
    }
}
