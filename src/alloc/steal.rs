//! Handing one stream's free blocks to another.
//!
//! A free records no event, so a fence is made only when another stream is short. The source's epoch is ended
//! first. The fence then covers every block of that epoch, whatever is freed meanwhile.

use super::{
    blocks::Pick,
    growth::Growth,
    heaps::Locked,
    need::Need,
    recycle::{self, PROBES},
    stream::Stream,
    stream_heaps::{EVERY_EPOCH, IN_TRANSIT, StreamHeaps, UNUSED},
};
use crate::backend::{Backend, BackendError};

/// How many blocks are taken before the request tries again. If it took all, two streams in turn would move every free
/// block for each request.
pub const BATCH: usize = 32;

/// How many times its peak a pool grows to before it makes streams wait for each other's free blocks, and takes any spare pages.
pub const WORKING_SETS: usize = 3;

/// A heap with more free blocks than this keeps those that a heap with fewer has no use for. Streams that are short in turn would
/// otherwise move them all each time.
const MANY_BLOCKS: usize = 512;

fn keeps_useless_blocks<B: Backend>(
    streams: &StreamHeaps<B>,
    source: usize,
    destination: usize,
) -> bool {
    streams.has_more_free_blocks(source, MANY_BLOCKS)
        && !streams.has_more_free_blocks(destination, MANY_BLOCKS)
}

/// Takes a batch of the free blocks that other streams are done with, and says whether there may be more. It fences the
/// rest for next time. It gives up after a few busy streams, and the next call goes on from there.
pub fn finished<B: Backend>(growth: &Growth<'_, B>, need: &Need<'_, B>) -> bool {
    let (destination, mut locked) = (need.source, growth.core.heaps.lock());
    let stranded = locked.blocks().streams().take_stranded();
    if !stranded.is_empty() {
        locked.for_each_cache(|cache, blocks| {
            stranded.iter().for_each(|&heap| cache.evict_heap(blocks, heap))
        });
    }
    // Unused memory has not served the request by itself, but may once it has merged with the rest.
    locked.blocks().transfer_all(UNUSED, destination.index);
    let (sources, mut busy) = (locked.blocks().streams().source_count(destination.index), 0);
    drop(locked);
    let mut wanted = BATCH;
    for _ in 0..sources {
        let source = growth.core.heaps.lock().blocks().streams().next_source(destination.index);
        let Some(source) = source else { break };
        busy += usize::from(!take_if_finished(growth, &source, need, &mut wanted));
        if busy == PROBES || wanted == 0 {
            break;
        }
    }
    forget_spent_streams(growth);
    wanted == 0
}

/// Takes up to `wanted` blocks and counts them off. False if `source` has work pending on its free blocks.
fn take_if_finished<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    source: &Stream<B>,
    need: &Need<'_, B>,
    wanted: &mut usize,
) -> bool {
    let keep = |fence| *core.heaps.lock().blocks().streams().fence_mut(source.index) = Some(fence);
    let mut transfer = |epochs| {
        let (heap, size, mut locked) = (need.source.index, need.request.size, core.heaps.lock());
        let pick = match keeps_useless_blocks(locked.blocks().streams(), source.index, heap) {
            _ if core.config().backend.binds_whole_chunks => Pick::ChunkFor(need.pool, size),
            true => Pick::Useful { heap, size, most: *wanted, page: None },
            false => Pick::Largest(*wanted),
        };
        *wanted = wanted.saturating_sub(locked.blocks().transfer(source.index, epochs, pick, heap));
        *wanted == 0
    };
    let earlier = core.heaps.lock().blocks().streams().fence_mut(source.index).take();
    if let Some((fence, epochs)) = earlier {
        let has_passed = core.backend().has_passed(&fence) == Ok(true);
        if !has_passed || transfer(epochs) {
            keep((fence, epochs));
            return has_passed;
        }
    }
    let epochs = core.heaps.lock().blocks().streams().end_epochs(source.index);
    let Some(epochs) = epochs else { return true };
    match core.backend().fence_freed(&source.queue) {
        Ok(None) => {
            transfer(epochs);
            return true;
        }
        Ok(Some(fence)) => keep((fence, epochs)),
        // The pool can still grow. If it cannot, `behind_wait` meets the failure again.
        Err(_) => {}
    }
    false
}

/// Takes a `pick` of the free blocks of `source`, by making `destination` wait for it on the device. False if there are
/// none, or if a capture keeps the fence from being made.
///
/// They leave the source before the fence is made. If only its epoch were ended, one split or merge meanwhile
/// would hold a block back, and the destination would run out with memory to spare.
pub fn behind_wait<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    source: &Stream<B>,
    destination: &Stream<B>,
    pick: Pick,
) -> Result<bool, BackendError> {
    let mut locked = core.heaps.lock();
    if source.index == destination.index
        || locked.blocks().transfer(source.index, EVERY_EPOCH, pick, IN_TRANSIT) == 0
    {
        return Ok(false);
    }
    drop(locked);

    let ordered = match core.backend().fence_freed(&source.queue) {
        Ok(None) => Ok(true),
        Ok(Some(fence)) => core.backend().follow(&destination.queue, &fence).map(|()| true),
        Err(BackendError::Capturing) => Ok(false),
        Err(error) => Err(error),
    };
    let receiver = if ordered == Ok(true) { destination } else { source };
    core.heaps.lock().blocks().transfer_all(IN_TRANSIT, receiver.index);
    ordered
}

/// Makes the free memory that is in no stream's heap the destination's, and leaves the pool locked.
fn take_deferred_and_unused<'a, B: Backend>(
    growth: &Growth<'a, B>,
    destination: &Stream<B>,
) -> Result<Locked<'a, B>, BackendError> {
    recycle::free_all_behind_waits(growth, destination)?;
    let mut locked = growth.core.heaps.lock();
    locked.blocks().transfer_all(UNUSED, destination.index);
    Ok(locked)
}

/// Makes every chunk that is all free the destination's.
pub fn chunks<B: Backend>(
    growth: &Growth<'_, B>,
    destination: &Stream<B>,
) -> Result<(), BackendError> {
    let mut locked = take_deferred_and_unused(growth, destination)?;
    let sources = locked.blocks().streams().richest_sources(usize::MAX);
    drop(locked);
    sources.iter().try_for_each(|it| behind_wait(growth, it, destination, Pick::Chunks).map(drop))
}

/// Makes all freed memory the destination's, apart from that of graph pools and reservations. With the `size` of a request, it may
/// leave blocks that are no use to that.
pub fn everything<B: Backend>(
    growth: &Growth<'_, B>,
    destination: &Stream<B>,
    size: Option<usize>,
) -> Result<(), BackendError> {
    let mut locked = take_deferred_and_unused(growth, destination)?;
    let (heap, streams) = (destination.index, locked.blocks().streams());
    let mut sources = streams.richest_sources(usize::MAX);
    // It comes last, since its small blocks may merge with those of any other.
    let longest = sources.iter().position(|it| keeps_useless_blocks(streams, it.index, heap));
    let longest = longest.map(|at| sources.remove(at));
    drop(locked);
    for source in &sources {
        behind_wait(growth, source, destination, Pick::ALL)?;
    }
    let Some(source) = longest else { return Ok(()) };
    let keeps =
        keeps_useless_blocks(growth.core.heaps.lock().blocks().streams(), source.index, heap);
    let page = Some(growth.core.config().ranges.map_or(usize::MAX, |ranges| ranges.page));
    let useful = |size| Pick::Useful { heap, size, most: usize::MAX, page };
    let pick = size.filter(|_| keeps).map_or(Pick::ALL, useful);
    behind_wait(growth, &source, destination, pick).map(drop)
}

/// Lets go of the streams that have no handle, no buffer and no free block.
pub fn forget_spent_streams<B: Backend>(Growth { core, .. }: &Growth<'_, B>) {
    let mut locked = core.heaps.lock();
    let spent = locked.blocks().streams().remove_spent();
    // A damaged block never changes heaps, so no other stream follows the work on it.
    if !spent.is_empty() && locked.blocks().arena().damage().blocks() > 0 {
        locked.note_unordered_work();
    }
    // Dropping a stream or a fence calls the driver.
    drop(locked);
}
