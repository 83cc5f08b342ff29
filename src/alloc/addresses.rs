//! Raw blocks: those that are known only by their address.
//!
//! A raw block is in the `MetadataCache`'s map, which is all that a free consults before it believes an address. Where
//! descriptors are on the host, the entry stays while the block is in a thread's cache, so a block that is handed out
//! again becomes raw with no lock.

use super::{
    allocator::Allocator,
    config::{HandleOf, IdOf, StoreOf, has_slab},
    handle::{Allocation, PoolRef},
    heaps::Locked,
    holders::HolderId,
    request::Request,
    stream::Stream,
    taken::Taken,
};
use crate::{
    backend::Backend,
    block::{AddressEntry, BlockKind, BlockState, Body, Corruption, Record, Store, Tag},
};
use std::{
    mem::{self, ManuallyDrop},
    ops::Range,
    ptr::{self, NonNull},
};

/// The address of a new raw block, from the thread's cache or the stream's own free lists. `None` if that is not all it
/// takes. It takes the pool's lock at most once, where a buffer that is then given up would take it twice.
#[inline(always)]
pub fn allocate_quickly<B: Backend>(
    allocator: &Allocator<B>,
    request: Request<'_>,
) -> Option<usize> {
    let (local, stream) = has_slab::<B>().then(|| allocator.cached_stream(request.size))??;
    let (core, heap) = (&**allocator.pool(), stream.index);
    let size = core.config().block_size::<B>(request.size);
    let is_small = request.size <= core.config().small_limit;
    let cached = if is_small {
        local.take(heap, size, true, request)
    } else {
        local.own().may_have(size, false).then(|| local.take(heap, size, false, request)).flatten()
    };
    let mut locked = None;
    let issued = cached.or_else(|| {
        locked.insert(core.heaps.lock_unflushed(Some(local))).allocate(heap, is_small, request)
    });
    let address = issued.map(|issued| {
        // SAFETY: the block has just been handed out, so it is live and its descriptor is in place.
        let Taken { block, holder, address, .. } = unsafe { issued.expand() };
        // SAFETY: the block is still live, since nobody else has its address.
        let record = unsafe { block.record.as_ref() };
        if !record.is_indexed() {
            let entry = AddressEntry { id: block.id, stream: heap as u32, holder: None };
            let locked = locked.get_or_insert_with(|| core.heaps.lock_unflushed(Some(local)));
            locked.blocks().addresses().insert(address, entry);
        }
        core.backend().note_untracked(&core.raw_usage);
        record.set_raw_holder(holder);
        address
    });
    if locked.is_some_and(|mut it| it.blocks().arena().damage().has_unreported()) {
        core.report();
    }
    address
}

/// Gives up an allocation that has a block of its own for `address`, which lies in that. The block goes on counting
/// as a reference to the pool.
#[inline]
pub fn into_address<B: Backend>(allocation: Allocation<B>, address: usize) {
    let this = ManuallyDrop::new(allocation);
    let block = this.block();
    this.backend().note_untracked(&this.usage);
    if has_slab::<B>() && block.tag.is_plain() && this.backend().is_unused(&this.usage) {
        // SAFETY: the block is live, so its descriptor is in place.
        let record = unsafe { block.record.as_ref() };
        if !record.is_indexed() {
            let entry =
                AddressEntry { id: block.id, stream: this.home().index as u32, holder: None };
            this.core().heaps.lock().blocks().addresses().insert(address, entry);
        }
        let (holder, mut this) = (this.holder(), this);
        drop(mem::take(&mut this.usage));
        return record.set_raw_holder(holder);
    }
    index_whole(this, address);
}

#[inline(never)]
fn index_whole<B: Backend>(mut this: ManuallyDrop<Allocation<B>>, address: usize) {
    let (usage, mut block) = (mem::take(&mut this.usage), this.block());
    let (core, home) = (this.core(), this.home());
    let is_ordered = this.checked(core.device().follow_uses(&home.queue, &usage)).is_ok();
    // Nothing could keep the block for a graph later on, so it is never reused.
    let is_reusable = is_ordered && core.backend().keeper_of(&usage).is_none();
    drop(usage);

    let mut locked = core.heaps.lock();
    if !is_reusable {
        locked.note_unordered_work();
    }
    locked.blocks().unindex(block);
    // A damaged block is indexed too, so that freeing it reports the damage.
    if locked
        .blocks()
        .set_state(&mut block, if is_reusable { BlockState::Raw } else { BlockState::Quarantined })
        .is_err()
    {
        drop(locked);
        core.report();
        locked = core.heaps.lock();
    }
    // This comes last, since from here on another thread could free the block and with it the pool.
    let entry =
        AddressEntry { id: block.id, stream: home.index as u32, holder: Some(this.holder()) };
    locked.blocks().addresses().insert(address, entry);
}

/// A raw block that has left its address.
pub enum Claimed<B: Backend> {
    Block(Allocation<B>),
    /// It is damaged or retired, and so stays out of use. The allocation has only its references.
    Unusable {
        references: Allocation<B>,
        id: IdOf<B>,
        damage: Option<Corruption>,
    },
}

/// What the map and the descriptor say of a raw block.
pub(super) struct Raw<B: Backend> {
    entry: AddressEntry<IdOf<B>>,
    pub holder: HolderId,
    record: NonNull<Record<IdOf<B>>>,
    pub body: Result<Body, Corruption>,
}

#[inline(always)]
pub(super) fn look_up<B: Backend>(locked: &mut Locked<'_, B>, address: usize) -> Option<Raw<B>> {
    let blocks = locked.blocks();
    let entry = *blocks.addresses().get(&address)?;
    let record = blocks.arena().store().get(entry.id);
    let (holder, record) = (entry.holder.or_else(|| record.raw_holder())?, record.into());
    let is_raw = |body: &Body| match entry.holder {
        None => body.tag.is_plain() && body.start == address,
        Some(_) => {
            matches!(body.tag.state(), BlockState::Raw | BlockState::Quarantined)
                && (body.start + StoreOf::<B>::HEADER..body.end()).contains(&address)
        }
    };
    Some(Raw { entry, holder, record, body: blocks.verify(entry.id, is_raw) })
}

/// Takes a raw block from its address, and gives its handle. `Err` with any damage if it cannot be used again.
#[inline(always)]
fn take<B: Backend>(
    locked: &mut Locked<'_, B>,
    address: usize,
    raw: &Raw<B>,
) -> Result<HandleOf<B>, Option<Corruption>> {
    let (id, stays) = (raw.entry.id, raw.entry.holder.is_none() && raw.body.is_ok());
    locked.blocks().arena().store().get(id).set_indexed(stays);
    if !stays {
        locked.blocks().addresses().remove(&address);
    }
    let Body { tag, requested, .. } = raw.body.map_err(Some)?;
    let mut block = HandleOf::<B> { record: raw.record, tag, id };
    if stays {
        return Ok(block);
    }
    if tag.state() != BlockState::Raw {
        locked.accounts().remove(raw.holder, requested);
        return Err(None);
    }
    if tag.is(BlockKind::Huge) {
        // Its free takes the lock again. A second free meanwhile must not take it for a buffer's.
        return Ok(block);
    }
    locked.blocks().set_state(&mut block, BlockState::Live).map(|_| block).map_err(Some)
}

/// The home of a raw block.
///
/// # Safety
///
/// The result is used only while the block, or whatever takes over its references, is there.
#[inline(always)]
unsafe fn home_of<'a, B: Backend>(locked: &mut Locked<'_, B>, raw: &Raw<B>) -> &'a Stream<B> {
    // SAFETY: a stream is kept while it has blocks.
    unsafe {
        NonNull::from(&**locked.blocks().streams().stream(raw.entry.stream as usize)).as_ref()
    }
}

/// What [`free`] has done: `None` if there is no raw block, and `Ok(None)` if it has been freed.
pub type Outcome<B> = Option<Result<Option<Claimed<B>>, Corruption>>;

/// Frees the raw block at `address` if that takes no more than the pool's lock, and otherwise hands it to the caller.
/// With `last_user`, the work queued so far on that stream may still use it.
///
/// # Safety
///
/// If there is such a block, the caller owns it.
#[inline(never)]
pub unsafe fn free<B: Backend>(
    pool: &PoolRef<B>,
    address: usize,
    last_user: Option<&Stream<B>>,
) -> Outcome<B> {
    let mut locked = pool.heaps.lock_unflushed(pool.local());
    let raw = look_up(&mut locked, address)?;
    // SAFETY: the block keeps its home until it is freed here, or until an allocation has its references.
    let (home, holder) = (unsafe { home_of(&mut locked, &raw) }, raw.holder);
    let is_at_home = last_user
        .is_none_or(|user| user.id == home.id && (!user.is_graph_pool() || ptr::eq(user, home)));
    let is_direct =
        |tag: Tag| is_at_home && tag.is_plain() && !pool.backend().marks_frees(&home.queue);
    // SAFETY: the caller owns the block, which is no longer raw when this is called.
    let free_directly =
        |locked, block| Some(unsafe { free_plain(pool, locked, home, block, holder) });
    // The usual block takes no detour through `take`, whose result would stall the processor in memory.
    if let (None, Ok(Body { tag, .. })) = (raw.entry.holder, raw.body)
        && is_direct(tag)
    {
        locked.blocks().arena().store().get(raw.entry.id).set_indexed(true);
        return free_directly(locked, HandleOf::<B> { record: raw.record, tag, id: raw.entry.id });
    }
    Some(Ok(Some(match take(&mut locked, address, &raw) {
        Ok(block) if !has_slab::<B>() && is_direct(block.tag) => {
            return free_directly(locked, block);
        }
        // SAFETY: the block is live, still counts as its references, and is the caller's.
        Ok(block) => Claimed::Block(
            unsafe { Allocation::adopt(pool, home, Taken::new(block, holder, address)) }.0,
        ),
        Err(damage) => Claimed::Unusable {
            // SAFETY: the block's references pass to this allocation.
            references: unsafe { Allocation::adopt_empty(pool, home) },
            id: raw.entry.id,
            damage,
        },
    })))
}

/// # Safety
///
/// The caller gives up the block, a live `Arena` block of `home` that no other stream has used.
#[inline(always)]
unsafe fn free_plain<B: Backend>(
    pool: &PoolRef<B>,
    mut locked: Locked<'_, B>,
    home: &Stream<B>,
    block: HandleOf<B>,
    holder: HolderId,
) -> Result<Option<Claimed<B>>, Corruption> {
    let heap = home.index;
    // SAFETY: the caller gives up the block.
    if !unsafe { locked.free(heap, block, holder, home.is_cached()) } {
        // SAFETY: these are the freed block's references. They are never the last, since `pool` is one.
        unsafe { locked.blocks().remove_reference(Some(heap)) };
    }
    let has_damage = locked.blocks().arena().damage().has_unreported();
    drop(locked);
    has_damage.then(|| pool.report()).flatten().map_or(Ok(None), Err)
}

/// Takes the raw block at `address` out of the map, with the bytes that were asked for it. One that is damaged or retired
/// stays there. To a walk the block is still raw.
///
/// # Safety
///
/// If there is such a block, the caller takes its place as the owner.
pub unsafe fn claim_if_usable<B: Backend>(
    pool: &PoolRef<B>,
    address: usize,
) -> Option<(Allocation<B>, usize)> {
    let mut locked = pool.heaps.lock();
    let raw = look_up(&mut locked, address)?;
    let body = raw.body.ok().filter(|body| body.tag.state() != BlockState::Quarantined)?;
    let (mut block, holder) = (take(&mut locked, address, &raw).ok()?, raw.holder);
    _ = locked.blocks().set_state(&mut block, BlockState::Raw);
    let size = body.requested - locked.accounts().overhead_of(holder);
    // SAFETY: the block is live, and its references pass to the allocation, which then keeps its home.
    let block = unsafe {
        Allocation::adopt(pool, home_of(&mut locked, &raw), Taken::new(block, holder, address))
    }
    .0;
    block.backend().note_untracked(&block.usage);
    Some((block, size))
}

/// The bytes that were asked for the raw block that `address` may lie in: the one that starts there, or else the last one
/// before it. Damage is left for the caller to report.
pub fn peek_bytes<B: Backend>(
    pool: &PoolRef<B>,
    address: usize,
) -> Option<Result<Range<usize>, Corruption>> {
    let mut locked = pool.heaps.lock();
    let addresses = locked.blocks().addresses();
    let start =
        if addresses.contains_key(&address) { address } else { addresses.last_before(address)? };
    let Raw { holder, body, .. } = look_up(&mut locked, start)?;
    Some(body.map(|body| start..start + body.requested - locked.accounts().overhead_of(holder)))
}

/// Counts a freed block as kept for work that cannot be fenced yet. Its free makes it live again.
pub fn hold<B: Backend>(block: &mut Allocation<B>) {
    if block.as_slot().is_none() {
        block.set_state(BlockState::HeldByGraph);
    }
}

/// The number of the stream heap of the raw block at `address`, if there is one.
pub fn peek_home<B: Backend>(pool: &PoolRef<B>, address: usize) -> Option<usize> {
    look_up(&mut pool.heaps.lock(), address).map(|raw| raw.entry.stream as usize)
}
