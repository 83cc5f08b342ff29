//! Who keeps a pool alive, and the two handles of a block: one that owns it and one that borrows it.
//!
//! A pool is counted by hand, under the lock that allocating and freeing take anyway. Each [`PoolRef`] and each
//! [`Allocation`] is one reference, and a cached block keeps that of its last owner. Whoever removes the last
//! reference frees the pool. So no function here that gives one up has the pool as an argument: another thread
//! may free it as soon as the lock is open.

/// Gives up a reference to the pool, and with `home` one to that stream heap.
///
/// # Safety
///
/// The caller has those references, and `locked` is that pool's lock. It uses neither afterwards.
macro_rules! release {
    ($shared:expr, $locked:expr, $home:expr) => {{
        let was_last = { $locked }.blocks().remove_reference($home);
        if was_last {
            destroy($shared)
        }
    }};
}

mod free;

use super::{
    chunks::ChunkId,
    config::{Cap, Config, HandleOf, IdOf, has_slab},
    core::{Core, Handlers},
    holders::{ANONYMOUS, HolderId},
    request::Site,
    stream::Stream,
    taken::Taken,
};
use crate::{
    backend::{Backend, BackendError, Span},
    block::{BlockId, BlockState, Record, Tag},
    error::Error,
    sync::{
        drop_on_thread,
        fork::{self, ForkSafe, Guards, Rank},
    },
};
use std::{
    any::Any,
    mem::{self, ManuallyDrop},
    ops::Deref,
    ptr::NonNull,
    sync::Arc,
};

/// What a client of the core adds to the free of blocks. Its functions do not borrow its state, since the pool may end
/// during them.
pub struct Hooks<B: Backend> {
    pub state: Arc<dyn HookState>,
    /// Runs on a [hooked](Allocation::hook) block once its buffer is gone and no graph needs it, with no lock held.
    pub on_free: fn(Allocation<B>) -> Hooked<B>,
    /// Frees a [slot](Allocation::slot).
    pub free_slot: unsafe fn(ManuallyDrop<Allocation<B>>) -> Result<(), Error>,
}

pub trait HookState: Any + ForkSafe + Send {}

pub enum Hooked<B: Backend> {
    /// The block is to be freed as any other.
    Free(Allocation<B>),
    /// The hook has taken it over.
    Taken(Result<(), Error>),
}

struct Shared<B: Backend> {
    core: Core<B>,
    hooks: Hooks<B>,
}

impl<B: Backend> ForkSafe for Shared<B> {
    fn lock_all(&self) -> Box<dyn Guards + '_> {
        /// The locks open in the reverse of the order in which they were taken.
        struct Held<H, O>(H, O);

        impl<H: Guards, O> Guards for Held<H, O> {
            fn reset_in_child(&mut self) {
                self.0.reset_in_child();
            }
        }

        let (hooks, (heaps, outer)) = (self.hooks.state.lock_all(), self.core.lock_for_fork());
        Box::new(Held(heaps, (outer, hooks)))
    }
}

/// A device's driver does not survive a fork, so only pools of host memory prepare for one.
pub const fn survives_fork<B: Backend>() -> bool {
    !has_slab::<B>()
}

/// # Safety
///
/// `shared` comes from `PoolRef::new`, and its last reference is gone.
#[cold]
#[inline(never)]
unsafe fn destroy<B: Backend>(shared: NonNull<Shared<B>>) {
    if survives_fork::<B>() {
        // SAFETY: nobody else is left but a fork, which only reads the pool until it is unregistered.
        fork::unregister(Rank::Pool, unsafe { shared.as_ref() });
    }
    // SAFETY: the pointer came from a box, and nothing else has it any more.
    let shared = unsafe { Box::from_raw(shared.as_ptr()) };
    // Leaking is the only safe answer if the device is lost.
    let is_done = |Shared { core, .. }: &Shared<B>| {
        // SAFETY: the pool has no buffers, and is dropped as soon as this gives true.
        core.loss().is_some() || unsafe { core.pages.return_all(&core.heaps) }
    };
    // A capture may keep the memory from going back. A thread then finishes the job once it has ended.
    if !is_done(&shared) {
        drop_on_thread(shared, move |shared| is_done(shared));
    }
}

/// One reference to a pool.
pub struct PoolRef<B: Backend>(NonNull<Shared<B>>);

// SAFETY: this acts as an `Arc` of the pool, all of which is `Send` and `Sync`.
unsafe impl<B: Backend> Send for PoolRef<B> {}
// SAFETY: a shared `PoolRef` gives only a shared reference to the pool.
unsafe impl<B: Backend> Sync for PoolRef<B> {}

impl<B: Backend> PoolRef<B> {
    /// # Safety
    ///
    /// The caller [closes](Core::close) the pool before its last reference goes.
    pub unsafe fn new(
        backend: B,
        (config, cap): (Config, Cap),
        handlers: Handlers,
        hooks: Hooks<B>,
    ) -> Self {
        // SAFETY: the core moves into its box before it is used, and the caller closes it.
        let core = unsafe { Core::new(backend, config, cap, handlers) };
        let pointer = NonNull::from(Box::leak(Box::new(Shared { core, hooks })));
        // SAFETY: the box has just been made, and nothing frees it before this returns.
        let shared = unsafe { pointer.as_ref() };
        shared.core.heaps.lock().blocks().add_reference(None);
        if survives_fork::<B>() {
            // SAFETY: `destroy` unregisters the pool before it frees it.
            unsafe { fork::register(Rank::Pool, shared) };
        }
        Self(pointer)
    }
}

impl<B: Backend> Deref for PoolRef<B> {
    type Target = Core<B>;

    #[inline(always)]
    fn deref(&self) -> &Core<B> {
        // SAFETY: this reference keeps the pool.
        unsafe { &self.0.as_ref().core }
    }
}

impl<B: Backend> Clone for PoolRef<B> {
    fn clone(&self) -> Self {
        self.heaps.lock().blocks().add_reference(None);
        Self(self.0)
    }
}

impl<B: Backend> Drop for PoolRef<B> {
    fn drop(&mut self) {
        // SAFETY: this is the reference's last use, and the lock is its pool's.
        unsafe { release!(self.0, self.0.as_ref().core.heaps.lock(), None) }
    }
}

/// Owns a live block, or no block for an empty buffer. Either way it keeps its pool and its home stream.
pub struct Allocation<B: Backend> {
    shared: NonNull<Shared<B>>,
    home: NonNull<Stream<B>>,
    /// These three are a block's handle, laid out with no padding. A slot has its owner in place of a record.
    record: NonNull<Record<IdOf<B>>>,
    tag: Tag,
    id: IdOf<B>,
    holder: HolderId,
    pub usage: B::Usage,
}

// SAFETY: the pointers act as `Arc`s of the pool and the stream, and as a handle. All are `Send` and `Sync`.
unsafe impl<B: Backend> Send for Allocation<B> {}
// SAFETY: a shared allocation changes nothing without a lock.
unsafe impl<B: Backend> Sync for Allocation<B> {}

impl<B: Backend> Allocation<B> {
    /// Takes over a block that has just been handed out, and returns its address too.
    ///
    /// # Safety
    ///
    /// The block is live in `pool`, counts as a reference to it and to `home`, and has no other owner.
    #[inline(always)]
    pub(super) unsafe fn adopt(
        pool: &PoolRef<B>,
        home: &Stream<B>,
        taken: Taken<B>,
    ) -> (Self, usize) {
        let Taken { block: HandleOf::<B> { record, tag, id }, holder, address, .. } = taken;
        let usage = B::Usage::default();
        (Self { shared: pool.0, home: home.into(), record, tag, id, holder, usage }, address)
    }

    /// The same allocation, read field by field. One that was returned through memory would otherwise be copied in wider
    /// words than it was stored in, which stalls the processor, and would take the quick way's result to memory too.
    #[inline(always)]
    pub fn in_registers(self) -> Self {
        let mut this = ManuallyDrop::new(self);
        let Self { shared, home, record, tag, id, holder, .. } = *this;
        Self { shared, home, record, tag, id, holder, usage: mem::take(&mut this.usage) }
    }

    /// An allocation with no block.
    ///
    /// # Safety
    ///
    /// A reference to `pool` and to `home` has been counted for it.
    pub(super) unsafe fn adopt_empty(pool: &PoolRef<B>, home: &Stream<B>) -> Self {
        let block = HandleOf::<B>::NONE;
        // SAFETY: the caller has counted the references, and there is no block to own.
        unsafe { Self::adopt(pool, home, Taken::new(block, ANONYMOUS, 0)) }.0
    }

    #[inline(always)]
    pub fn core(&self) -> &Core<B> {
        // SAFETY: this allocation keeps the pool, or borrows from one that does.
        unsafe { &self.shared.as_ref().core }
    }

    /// Another reference to its pool.
    pub fn pool(&self) -> PoolRef<B> {
        PoolRef::clone(&ManuallyDrop::new(PoolRef(self.shared)))
    }

    pub fn hooks(&self) -> &Hooks<B> {
        // SAFETY: this allocation keeps the pool, or borrows from one that does.
        unsafe { &self.shared.as_ref().hooks }
    }

    #[inline(always)]
    pub fn home(&self) -> &Stream<B> {
        // SAFETY: a stream is kept while it has blocks, and so is the pool that keeps it.
        unsafe { self.home.as_ref() }
    }

    #[inline(always)]
    pub fn backend(&self) -> &B {
        self.core().backend()
    }

    #[inline(always)]
    pub fn stream(&self) -> &B::Stream {
        &self.home().queue
    }

    #[inline(always)]
    pub(super) fn block(&self) -> HandleOf<B> {
        HandleOf::<B> { record: self.record, tag: self.tag, id: self.id }
    }

    #[inline(always)]
    pub(super) fn holder(&self) -> HolderId {
        self.holder
    }

    /// Tells it from every other block of its pool that is not free.
    pub fn id(&self) -> IdOf<B> {
        self.id
    }

    /// The number of the chunk that it lies in.
    pub fn chunk(&self) -> usize {
        self.tag.chunk()
    }

    pub fn has_block(&self) -> bool {
        self.tag != Tag::INVALID
    }

    #[inline(always)]
    pub fn is_hooked(&self) -> bool {
        self.tag.is_hooked()
    }

    pub fn chunk_id(&self) -> Option<ChunkId> {
        self.has_block()
            .then(|| self.core().heaps.lock().blocks().arena().chunk(self.chunk()).data.id())
    }

    /// The backend's handle of its chunk.
    pub fn handle(&self) -> Option<&B::Handle> {
        let handle = self.has_block().then(|| match size_of::<B::Handle>() {
            0 => NonNull::dangling(),
            _ => NonNull::from(
                &self.core().heaps.lock().blocks().arena().chunk(self.chunk()).data.region.handle,
            ),
        });
        // SAFETY: a chunk stays in the pool, and its region in place, while a block in it is live.
        handle.map(|handle| unsafe { handle.as_ref() })
    }

    /// `size` bytes at `address`, within this block; `None` if that is no bytes.
    pub fn span(&self, address: usize, size: usize) -> Option<Span<'_, B>> {
        let handle = self.handle().filter(|_| size > 0)?;
        let (backend, usage, stream) = (self.backend(), &self.usage, self.stream());
        Some(Span { backend, handle, usage, stream, address, size })
    }

    /// Passes on a backend's answer, after checking it for the loss of the device.
    pub fn checked<T>(&self, outcome: Result<T, BackendError>) -> Result<T, Error> {
        self.core().checked(outcome)
    }

    /// Like `checked`, for a copy from `source`. A loss may be that of either device, so each is asked.
    pub fn checked_copy(
        &self,
        source: &Self,
        outcome: Result<(), BackendError>,
    ) -> Result<(), Error> {
        let is_lost = |end: &Self| {
            _ = end.checked(end.backend().fence(end.stream()));
            matches!(end.core().check_alive(), Err(Error::Poisoned(_)))
        };
        match outcome {
            Err(cause @ BackendError::Lost { .. })
                if self.shared != source.shared && is_lost(source) && !is_lost(self) =>
            {
                Err(BackendError::Other(format!("the source's device has failed: {cause}").into())
                    .into())
            }
            outcome => self.checked(outcome),
        }
    }

    /// Notes that the work queued so far on `user`, a stream of `backend`, uses this block.
    pub fn record_use(&self, backend: &B, user: &Stream<B>) -> Result<(), Error> {
        let own = backend.stream_of_this_thread(&user.queue);
        let queue = own.as_ref().unwrap_or(&user.queue);
        let is_home = self.backend().stream_id(queue) == Ok(self.home().id);
        if self.has_block() && (!is_home || user.is_graph_pool()) {
            self.checked(self.backend().note_use(&self.usage, self.stream(), queue))?;
        } else if self.has_block() {
            self.checked(self.backend().note_use_at_home(&self.usage, self.stream()))?;
        }
        Ok(())
    }

    /// Has the pool's hook run at its free. It has a block.
    #[inline]
    pub fn hook(&mut self) -> Result<(), Error> {
        if !self.is_hooked() {
            let mut block = self.block();
            self.core().heaps.lock().blocks().retag(&mut block, self.tag.hooked())?;
            self.tag = block.tag;
        }
        Ok(())
    }

    /// Counts its block under `label`. `site` stands in for where it was asked for, if that is not known.
    pub fn relabel(&mut self, label: Arc<str>, site: Site) -> Result<(), Error> {
        let mut locked = self.core().lock();
        let requested = locked.blocks().verify(self.id, |body| body.tag == self.tag)?.requested;
        let holder = locked.accounts().relabel(self.holder, requested, label, site);
        drop(locked);
        self.holder = holder;
        Ok(())
    }

    /// Changes who has the block, unless it is damaged.
    pub(super) fn set_state(&mut self, state: BlockState) {
        let (mut block, mut locked) = (self.block(), self.core().heaps.lock());
        _ = locked.blocks().set_state(&mut block, state);
        if state == BlockState::HeldByGraph {
            // A graph may let go of the block with no sign, so a waiter has to begin looking for itself.
            let budget = locked.accounts().budget_of(self.holder);
            budget.inspect(|budget| locked.waiters().wake_budgets(budget));
            locked.waiters().wake_pool();
        }
        drop(locked);
        self.tag = block.tag;
    }

    /// Counts the block as freed and in quarantine, and gives its size. `None` if the pool is closed or the
    /// descriptor is damaged.
    pub fn enter_quarantine(&mut self) -> Option<usize> {
        let (mut block, mut locked) = (self.block(), self.core().lock());
        let body = (!locked.is_closed())
            .then(|| locked.disown(&mut block, self.holder, BlockState::Poisoned))?
            .ok()?;
        drop(locked);
        (self.tag, self.holder) = (block.tag, ANONYMOUS);
        Some(body.size)
    }

    /// Counts a block of `size` bytes as live again, so that it can be freed. If it is damaged it is lost, and this
    /// has no block any more.
    pub fn leave_quarantine(&mut self, size: usize) {
        let (mut block, mut locked) = (self.block(), self.core().heaps.lock());
        if locked.blocks().set_state(&mut block, BlockState::Live).is_err() {
            locked.blocks().lose_quarantined(size);
            block.tag = Tag::INVALID;
        }
        drop(locked);
        self.tag = block.tag;
    }

    /// Takes the block out of use for good. Unless its `work_has_ended`, the pool leaks all its memory at its end.
    pub fn retire(mut self, work_has_ended: bool) {
        let mut locked = self.core().lock();
        if self.has_block() {
            _ = locked.disown(&mut self.block(), self.holder, BlockState::Quarantined);
        }
        if !work_has_ended {
            locked.note_unordered_work();
        }
        drop(locked);
        self.tag = Tag::INVALID;
    }

    /// A part of this block that `owner` lends out under `number`. It has no descriptor and counts as no
    /// reference, and its drop calls the pool's `free_slot` hook.
    ///
    /// # Safety
    ///
    /// This allocation and `home` are kept until the slot has been freed, and that hook knows what
    /// `owner` points at.
    #[inline(always)]
    pub unsafe fn slot(
        &self,
        home: &Stream<B>,
        owner: NonNull<()>,
        number: u32,
        is_hooked: bool,
    ) -> Self {
        let tag = Tag::slot(number, self.chunk());
        let (tag, usage) = (tag.hooked_if(is_hooked), B::Usage::default());
        Self {
            shared: self.shared,
            home: home.into(),
            record: owner.cast(),
            tag,
            id: BlockId::NONE,
            holder: ANONYMOUS,
            usage,
        }
    }

    /// The owner and the number of a slot.
    #[inline(always)]
    pub fn as_slot(&self) -> Option<(NonNull<()>, u32)> {
        self.tag.is_slot().then(|| (self.record.cast(), self.tag.generation()))
    }

    /// Makes a slot an allocation with no block.
    ///
    /// # Safety
    ///
    /// An empty allocation with the same home has been forgotten for it.
    pub unsafe fn slot_into_empty(mut slot: ManuallyDrop<Self>) -> Self {
        slot.tag = Tag::INVALID;
        ManuallyDrop::into_inner(slot)
    }

    /// A handle of the same block with `home` as its home, and with a record of uses of its own.
    ///
    /// # Safety
    ///
    /// This allocation's block and `home`, a stream of the same pool, are kept for as long as the handle is used.
    pub unsafe fn borrow_on(&self, home: &Stream<B>) -> Borrowed<B> {
        let Self { shared, record, tag, id, holder, .. } = *self;
        Borrowed(ManuallyDrop::new(Self {
            shared,
            home: home.into(),
            record,
            tag,
            id,
            holder,
            usage: B::Usage::default(),
        }))
    }
}

/// Names a block that something else owns. It gives no `&mut Allocation`, so it can never free that.
pub struct Borrowed<B: Backend>(ManuallyDrop<Allocation<B>>);

impl<B: Backend> Deref for Borrowed<B> {
    type Target = Allocation<B>;

    #[inline(always)]
    fn deref(&self) -> &Allocation<B> {
        &self.0
    }
}

impl<B: Backend> Drop for Borrowed<B> {
    fn drop(&mut self) {
        drop(mem::take(&mut self.0.usage));
    }
}
