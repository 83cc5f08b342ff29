//! The one way in which an allocation is freed: past graphs and hooks, and then into a cache, a heap or behind fences.

use super::{Allocation, Hooked, Shared, destroy};
use crate::{
    alloc::{
        config::HandleOf, holders::ANONYMOUS, recycle, stream::Stream, taken::Issued, threads,
    },
    backend::{Backend, BackendError},
    block::{BlockKind, BlockState, Corruption, Tag},
    error::Error,
};
use std::{
    mem::{self, ManuallyDrop},
    ptr::NonNull,
};

impl<B: Backend> Allocation<B> {
    /// Frees the block past the thread's cache, so that its buddies are verified too.
    pub fn free(self) -> Result<(), Error> {
        self.free_as(false)
    }

    /// Frees the block as a drop would if it `may_cache`, and says what went wrong.
    #[cold]
    #[inline(never)]
    pub fn free_as(self, may_cache: bool) -> Result<(), Error> {
        let mut this = ManuallyDrop::new(self);
        if this.tag.is_slot() {
            // SAFETY: the slot's owner keeps the pool, and this is the slot's last use.
            return unsafe { (this.shared.as_ref().hooks.free_slot)(this) };
        }
        if this.has_block() {
            if let Some(keeper) = this.backend().keeper_of(&this.usage) {
                this.set_state(BlockState::HeldByGraph);
                keeper.keep(Box::new(ManuallyDrop::into_inner(this)));
                return Ok(());
            }
            let may_cache = may_cache && this.tag.state() == BlockState::Live;
            if !matches!(this.tag.state(), BlockState::Live | BlockState::Raw) {
                this.set_state(BlockState::Live);
            }
            if this.is_hooked() {
                match (this.hooks().on_free)(ManuallyDrop::into_inner(this)) {
                    Hooked::Free(allocation) => this = ManuallyDrop::new(allocation),
                    Hooked::Taken(outcome) => return outcome,
                }
            }
            if may_cache && this.tag.unhooked().is_plain() && this.backend().is_unused(&this.usage)
            {
                drop(mem::take(&mut this.usage));
                // SAFETY: this is the allocation's last use, and its usage has been taken.
                let freed = unsafe { free_plain(this.shared, this.home, this.issued(), this.tag) };
                return freed.map_err(|damage| Error::from(*damage));
            }
        }
        let freed = this.has_block().then(|| {
            let (id, failure) = (this.id, this.free_block());
            failure.as_ref().inspect(|error| this.core().check_for_loss(error));
            let own_damage = this.core().heaps.lock().blocks().arena().damage().of(id);
            let damage = own_damage.or(this.core().report());
            failure.map(Error::from).or(damage.map(Error::from))
        });
        // It may hold the backend's resources, and the backend may go with this reference.
        drop(mem::take(&mut this.usage));
        let (shared, home) = (this.shared, this.home().index);
        // SAFETY: this is the allocation's last use, and the lock is its pool's.
        unsafe { release!(shared, shared.as_ref().core.heaps.lock(), Some(home)) };
        freed.flatten().map_or(Ok(()), Err)
    }

    /// Frees the block past the hook and the cache, with no user code. Damage waits for the next report. The
    /// allocation is left with no block.
    pub fn free_block(&mut self) -> Option<BackendError> {
        assert!(!self.tag.is_slot(), "a slot is freed by its owner");
        let (mut block, holder) = (self.block(), mem::replace(&mut self.holder, ANONYMOUS));
        self.has_block().then(|| self.tag = Tag::INVALID)?;
        let (core, home, is_huge) = (self.core(), self.home(), block.tag.is(BlockKind::Huge));
        core.device().before_free(&home.queue);
        let fences = core.backend().fences_of(&self.usage).and_then(|fences| match home.parent() {
            // In a capture a fence can be waited for, but never asked about. A reservation needs its memory back at once.
            Some(_) => match core.device().follow_all(&home.queue, &fences) {
                Err(_) if !home.is_graph_pool() => Ok(fences),
                followed => followed.map(|()| Vec::new()),
            },
            None => Ok(fences),
        });
        match fences {
            Err(error) => {
                let mut locked = core.lock();
                locked.note_unordered_work();
                _ = locked.disown(&mut block, holder, BlockState::Quarantined);
                return Some(error);
            }
            Ok(fences) if fences.is_empty() && !is_huge => {
                // SAFETY: this allocation owned the block, and no longer names it.
                _ = unsafe { core.lock().free(home.index, block, holder, false) }
            }
            Ok(fences) => {
                // SAFETY: the block is still live. If its descriptor is damaged, it goes nowhere.
                let requested = unsafe { block.record.as_ref() }.unverified_requested();
                let config = core.config();
                let returns = is_huge
                    && (config.isolates
                        || requested >= core.bypass_from().min(config.huge_threshold));
                // SAFETY: this allocation owned the block and no longer names it, and the fences are of its uses.
                unsafe { recycle::defer(core, home, (block, holder), fences, returns) };
            }
        }
        None
    }

    #[inline(always)]
    fn issued(&self) -> Issued<B> {
        Issued::new(self.block(), self.holder)
    }
}

impl<B: Backend> Drop for Allocation<B> {
    /// Hands its fields on in registers, so that a buffer need not be put in memory to be dropped.
    #[inline(always)]
    fn drop(&mut self) {
        let usage = mem::take(&mut self.usage);
        // SAFETY: these are the allocation's fields, and this is its last use.
        unsafe { free_fields(self.shared, self.home, self.issued(), self.tag, usage) }
    }
}

/// # Safety
///
/// The arguments are the fields of an allocation that is not used again.
#[inline(never)]
unsafe fn free_fields<B: Backend>(
    shared: NonNull<Shared<B>>,
    home: NonNull<Stream<B>>,
    issued: Issued<B>,
    tag: Tag,
    usage: B::Usage,
) {
    // SAFETY: the allocation keeps the pool, and the caller gives it up.
    unsafe {
        if tag.is_plain() && shared.as_ref().core.backend().is_unused(&usage) {
            drop(usage);
            _ = free_plain(shared, home, issued, tag);
        } else {
            free_unusual(shared, home, issued, tag, usage);
        }
    }
}

/// # Safety
///
/// As for `free_fields`.
#[inline(never)]
unsafe fn free_unusual<B: Backend>(
    shared: NonNull<Shared<B>>,
    home: NonNull<Stream<B>>,
    issued: Issued<B>,
    tag: Tag,
    usage: B::Usage,
) {
    let (HandleOf::<B> { record, tag, id }, holder) = (issued.block(tag), issued.holder());
    let allocation = Allocation { shared, home, record, tag, id, holder, usage };
    _ = match tag.is_slot() {
        // SAFETY: the slot's owner keeps the pool, and this is the slot's last use.
        true => unsafe { (shared.as_ref().hooks.free_slot)(ManuallyDrop::new(allocation)) },
        false => allocation.free_as(true),
    };
}

/// Frees a block into the thread's cache with no lock of the pool, if the cache takes it. It returns any damage that it has reported.
///
/// # Safety
///
/// The arguments are the fields of an allocation that is not used again. Its block is a live `Arena` block that no other
/// stream has used, and any hook has run.
#[inline(always)]
unsafe fn free_plain<B: Backend>(
    shared: NonNull<Shared<B>>,
    home: NonNull<Stream<B>>,
    issued: Issued<B>,
    tag: Tag,
) -> Result<(), Box<Corruption>> {
    // SAFETY: the allocation's references keep both until the cache has the block. The thread's record stays longer.
    let (core, stream) = unsafe { (&shared.as_ref().core, home.as_ref()) };
    core.device().before_free(&stream.queue);
    if stream.is_cached()
        && let Some(local) = threads::recent(&core.heaps)
    {
        let block = issued.block(tag);
        // SAFETY: the block is still live. The cache verifies what this only peeks at.
        let requested = unsafe { block.record.as_ref() }.unverified_requested();
        let is_small = requested <= core.config().small_limit;
        if requested < local.own().bypass_from()
        // SAFETY: the caller gives up the block.
            && unsafe { local.put(stream.index, is_small, block, issued.holder()) }
        {
            return Ok(());
        }
    }
    // SAFETY: the caller gives up the allocation, and the cache has not taken its block.
    unsafe { free_locked(shared, home, issued, tag) }
}

/// Like `free_plain`, under the pool's lock.
///
/// # Safety
///
/// As for `free_plain`.
#[inline(never)]
unsafe fn free_locked<B: Backend>(
    shared: NonNull<Shared<B>>,
    home: NonNull<Stream<B>>,
    issued: Issued<B>,
    tag: Tag,
) -> Result<(), Box<Corruption>> {
    // SAFETY: the allocation's references keep both until they are given up, under the lock.
    let (core, home) = unsafe { (&shared.as_ref().core, home.as_ref()) };
    let (block, heap, mut locked, mut found) =
        (issued.block(tag), home.index, core.heaps.lock_unflushed(core.local()), None);
    // SAFETY: the caller gives up the block.
    if unsafe { locked.free(heap, block, issued.holder(), home.is_cached()) } {
        return Ok(());
    }
    if locked.blocks().arena().damage().has_unreported() {
        let own_damage = locked.blocks().arena().damage().of(block.id);
        drop(locked);
        found = own_damage.or(core.report()).map(Box::new);
        locked = core.heaps.lock();
    }
    // SAFETY: the lock is this pool's, and the caller gives up the allocation's references.
    unsafe { release!(shared, locked, Some(heap)) };
    found.map_or(Ok(()), Err)
}
