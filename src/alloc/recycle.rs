//! Putting freed blocks behind fences, and freeing them once they are safe.
//!
//! Only the holder of the growth lock takes blocks out of the queues. So a thread that is short of memory
//! never finds one both gone from the queues and not yet free.

use super::{
    config::HandleOf, core::Core, deferred::PendingFree, growth::Growth, holders::HolderId,
    need::Need, refusal::Refusal, stream::Stream, taken::Taken,
};
use crate::{
    backend::{Backend, BackendError},
    block::{BlockKind, BlockState},
};
use std::sync::Arc;

/// How many busy streams one request asks about in vain.
pub const PROBES: usize = 8;

/// How many of the oldest pending frees a request looks through for one of a rare kind.
const LOOKAHEAD: usize = 32;

/// Frees a live block once `fences` have passed. If it `returns`, it then goes to the backend.
///
/// # Safety
///
/// The caller gives up the block, whose home is `home`. `fences` cover all its uses on other streams.
pub unsafe fn defer<B: Backend>(
    core: &Core<B>,
    home: &Stream<B>,
    (mut block, holder): (HandleOf<B>, HolderId),
    fences: Vec<(u64, B::Fence)>,
    returns: bool,
) {
    let mut locked = core.lock();
    let Ok(body) = locked.disown(&mut block, holder, BlockState::Fenced) else {
        // Nobody will wait for these uses, and the pool's end returns damaged chunks too.
        if !fences.is_empty() {
            locked.note_unordered_work();
        }
        return;
    };
    let blocks = locked.blocks();
    blocks.streams().add_block(home.index);
    let is_growable = blocks.is_growable(block);
    let returns =
        if is_growable { !blocks.arena().chunk(block.tag.chunk()).data.is_pooled } else { returns };
    let (size, live) = (body.size, blocks.load().live.now());
    let number = locked.deferred().begin(size, live);
    let mut pending =
        PendingFree { number, block, size, home: home.index, fences, returns, is_growable };
    if !returns && !pending.fences.is_empty() {
        return locked.deferred().push(pending);
    }
    drop(locked);

    let mut may_release = false;
    if returns {
        match core.backend().fence_freed(&home.queue) {
            Ok(fence) => pending.fences.extend(fence.map(|fence| (home.id, fence))),
            // With no proof that the device is done, it stays as free space for its own stream.
            Err(_) => pending.returns = false,
        }
        drop_passed_fences(core, &mut pending, &mut Vec::new());
        may_release = core.pages.device().may_release(&home.queue);
    }
    free_or_requeue(core, pending, may_release);
}

/// Later fences of a busy stream are mostly pending too, so each stream is asked in vain only once.
fn drop_passed_fences<B: Backend>(
    core: &Core<B>,
    pending: &mut PendingFree<B>,
    busy: &mut Vec<u64>,
) {
    while let Some((stream, fence)) =
        pending.fences.last().filter(|(stream, _)| !busy.contains(stream))
    {
        match core.backend().has_passed(fence) {
            Ok(true) => _ = pending.fences.pop(),
            _ => busy.push(*stream),
        }
    }
}

/// Says whether the block was freed.
fn free_or_requeue<B: Backend>(core: &Core<B>, pending: PendingFree<B>, may_release: bool) -> bool {
    if !pending.fences.is_empty() || (pending.returns && !may_release) {
        let mut locked = core.heaps.lock();
        locked.deferred().push(pending);
        locked.waiters().wake_pool();
        return false;
    }
    // SAFETY: every fence has passed, and those of a block that returns cover its home stream too.
    unsafe { free(core, &pending, pending.home, pending.returns) };
    true
}

/// Makes a block that is in no queue free in stream heap `heap`, or gives it to the backend if it `returns`.
///
/// # Safety
///
/// That heap's stream follows all work on the block. If it returns, that work has ended.
unsafe fn free<B: Backend>(core: &Core<B>, pending: &PendingFree<B>, heap: usize, returns: bool) {
    let (&PendingFree { block, size, home, .. }, mut locked) = (pending, core.heaps.lock());
    locked.deferred().end(pending);
    if !block.tag.is(BlockKind::Huge) {
        // SAFETY: the block is in no queue, so the caller owns it.
        unsafe { locked.blocks().free_uncounted(heap, block, size) };
    } else if pending.is_growable
        && (!returns || locked.blocks().arena().chunk(block.tag.chunk()).data.is_detaching)
    {
        locked.blocks().chunks().free_growable(block.tag.chunk(), size, heap);
    } else if let Some(memory) = locked.blocks().chunks().detach_huge(block.tag.chunk(), size) {
        if returns {
            drop(locked);
            // SAFETY: the caller has seen the work end.
            _ = unsafe { core.pages.give_back(&core.heaps, memory, heap, false) };
            locked = core.heaps.lock();
        } else {
            locked.blocks().chunks().put_back(memory, heap);
        }
    }
    // SAFETY: `defer` counted the block for its home, and it has now gone.
    unsafe { locked.blocks().streams().remove_blocks(home, 1) };
    locked.waiters().wake_pool();
}

/// Frees the blocks whose fences have passed, and says whether there were any.
pub fn free_passed<B: Backend>(Growth { core, .. }: &Growth<'_, B>, may_release: bool) -> bool {
    let (mut busy, mut visited, mut has_freed) = (Vec::new(), Vec::new(), false);
    while busy.len() < PROBES {
        let next = core.heaps.lock().deferred().next_queue();
        let Some(queue) = next.filter(|queue| !visited.contains(queue)) else { break };
        loop {
            let head = core.heaps.lock().deferred().take_head(queue);
            let Some(mut pending) = head else { break };
            drop_passed_fences(core, &mut pending, &mut busy);
            let has_moved_on = pending.queue() != queue;
            if free_or_requeue(core, pending, may_release) {
                has_freed = true;
            } else if !has_moved_on {
                visited.push(queue);
                break;
            }
        }
    }
    has_freed
}

/// Takes block `number` out of the queues, if `order` succeeds on it and its home.
fn dequeue<B: Backend>(
    core: &Core<B>,
    number: u64,
    order: impl FnOnce(&PendingFree<B>, &Stream<B>) -> Result<(), BackendError>,
) -> Result<PendingFree<B>, BackendError> {
    let mut locked = core.heaps.lock();
    let pending =
        locked.deferred().take(number).expect("only the growth lock's holder takes blocks");
    let home = Arc::clone(locked.blocks().streams().stream(pending.home));
    drop(locked);
    match order(&pending, &home) {
        Ok(()) => Ok(pending),
        Err(error) => {
            core.heaps.lock().deferred().push(pending);
            Err(error)
        }
    }
}

/// Frees block `number` into the heap of `destination`, by making that stream wait. False if a capture keeps the
/// fence from being made.
///
/// No other stream is made to wait: its own thread might just be beginning to capture it.
fn free_behind_wait<B: Backend>(
    core: &Core<B>,
    number: u64,
    destination: &Stream<B>,
) -> Result<bool, BackendError> {
    let follow = |pending: &PendingFree<B>, home: &Stream<B>| {
        if home.index != destination.index
            && let Some(fence) = core.backend().fence_freed(&home.queue)?
        {
            core.backend().follow(&destination.queue, &fence)?;
        }
        core.pages.device().follow_all(&destination.queue, &pending.fences)
    };
    match dequeue(core, number, follow) {
        // SAFETY: the destination now follows the block's home and all its other uses.
        Ok(pending) => unsafe { free(core, &pending, destination.index, false) },
        Err(BackendError::Capturing) => return Ok(false),
        Err(error) => return Err(error),
    }
    Ok(true)
}

/// Frees every pending block into the heap of `destination`, apart from those that a capture holds up.
pub fn free_all_behind_waits<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    destination: &Stream<B>,
) -> Result<(), BackendError> {
    let (mut first, mut captured) = (0, Vec::new());
    loop {
        let mut locked = core.heaps.lock();
        let next = locked.deferred().oldest_from(first).find(|it| !captured.contains(&it.home));
        let Some(&PendingFree { number, home, .. }) = next else { return Ok(()) };
        drop(locked);
        first = number + 1;
        if !free_behind_wait(core, number, destination)? {
            captured.push(home);
        }
    }
}

/// Frees the oldest block that could serve `need` and that no other stream is waiting to reuse, by making the
/// stream of `need` wait. False if there is none.
pub fn free_oldest_behind_wait<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    need: &Need<'_, B>,
) -> Result<bool, BackendError> {
    let mut locked = core.heaps.lock();
    let stays_in_pool =
        |it: &&PendingFree<B>| !it.returns && it.list() == need.pool.list_of(it.home);
    let oldest = locked.deferred().oldest_from(0).take(LOOKAHEAD).filter(stays_in_pool);
    let mut candidates = Vec::from_iter(oldest.map(|it| (it.number, it.home)));
    candidates.retain(|&(_, home)| locked.blocks().streams().is_abandoned(home));
    candidates.extend(
        locked.deferred().oldest_of(need.source.index, need.pool).map(|it| (it, need.source.index)),
    );
    drop(locked);
    candidates.sort_unstable();
    for (number, _) in candidates {
        if free_behind_wait(core, number, need.source)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Hands out a huge block of about the right size again, before it has gone back.
pub fn reuse_huge<B: Backend>(
    growth: &Growth<'_, B>,
    need: &Need<'_, B>,
) -> Result<Option<Taken<B>>, Refusal> {
    let (core, needed) =
        (growth.core, growth.core.config().footprint::<B>(need.request.size, need.request.align));
    let suits =
        |it: &&PendingFree<B>| !it.is_growable && it.size >= needed && it.size / 2 <= needed;
    let found =
        core.heaps.lock().deferred().returning().take(LOOKAHEAD).find(suits).map(|it| it.number);
    let Some(number) = found.filter(|_| !core.config().isolates) else { return Ok(None) };
    let pending = dequeue(core, number, |it, _| {
        core.pages.device().follow_all(&need.source.queue, &it.fences)
    })?;
    let (chunk, mut locked) = (pending.block.tag.chunk(), core.heaps.lock());
    locked.deferred().end(&pending);
    // SAFETY: `defer` counted the block for its home, which it now leaves.
    unsafe { locked.blocks().streams().remove_blocks(pending.home, 1) };
    let memory = locked.blocks().chunks().detach_huge(chunk, pending.size);
    drop(locked);
    memory.map(|memory| growth.place_huge(chunk, memory.region.size, need)).transpose()
}

/// Waits on the host for the oldest huge block, and returns it to the backend. False if there is none.
pub fn return_oldest_huge<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
) -> Result<bool, BackendError> {
    let oldest = core.heaps.lock().deferred().returning().next().map(|it| it.number);
    let Some(number) = oldest else { return Ok(false) };
    let pending = dequeue(core, number, |it, _| {
        it.fences.iter().try_for_each(|(_, fence)| core.backend().wait(fence))
    })?;
    // SAFETY: the host has waited for every fence, and they cover the home stream too.
    unsafe { free(core, &pending, pending.home, true) };
    Ok(true)
}
