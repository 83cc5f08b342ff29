//! Working out how large a block would fit, if all but some of the live blocks were freed.
//!
//! A block keeps each mapping that it touches, or all of its chunk. So the limit less the kept bytes is too hopeful.

use super::core::Core;
use crate::{
    backend::Backend,
    block::{BlockKind, BlockState},
};
use std::ops::Range;

/// The bytes between two kept blocks.
struct Gap {
    size: usize,
    /// The bytes in it that the kept blocks leave unmapped.
    unmapped: usize,
    /// The longer of its two ends that they keep mapped.
    mapped_end: usize,
}

/// The size of the largest block that fits under `limit` beside the live blocks that `is_kept` picks by their spans. It
/// walks every block.
pub fn beside<B: Backend>(
    core: &Core<B>,
    limit: usize,
    is_kept: impl Fn(Range<usize>) -> bool,
) -> usize {
    let mut locked = core.heaps.lock();
    locked.for_each_cache(|cache, blocks| _ = cache.drain(blocks));
    let arena = locked.blocks().arena();
    let mut kept = arena.descriptors();
    kept.retain(|it| {
        it.kind != BlockKind::Free
            && matches!(it.state, BlockState::Live | BlockState::Raw)
            && is_kept(it.start..it.start + it.size)
    });

    let (mut held, mut gaps) = (0, Vec::new());
    for blocks in kept.chunk_by(|left, right| left.chunk == right.chunk) {
        let backing = &arena.chunk(blocks[0].chunk).data;
        let whole = backing.region.address..backing.region.address + backing.region.size;
        let spans = blocks.iter().map(|it| it.start..it.start + it.size);
        // The ends of the last block, and of the memory that it keeps.
        let (mut end, mut held_end) = (whole.start, whole.start);
        for span in spans.map(Some).chain([None]) {
            let (start, memory) = match (&span, &backing.mappings) {
                (Some(span), Some(mappings)) => (span.start, mappings.around(span)),
                (Some(span), None) => (span.start, whole.clone()),
                (None, _) => (whole.end, whole.end..whole.end),
            };
            if blocks[0].kind != BlockKind::Huge {
                let unmapped = memory.start.saturating_sub(held_end);
                let mapped_end = (held_end - end).max(start - memory.start);
                gaps.push(Gap { size: start - end, unmapped, mapped_end });
            }
            held += memory.end - memory.start.max(held_end);
            (end, held_end) = (span.map_or(end, |it| it.end), memory.end);
        }
    }

    let config = core.config();
    let unit = config.ranges.map_or(config.backend.granularity, |ranges| ranges.page);
    let room = limit.saturating_sub(held) / unit * unit;
    let usable = |gap: &Gap| if gap.unmapped <= room { gap.size } else { gap.mapped_end + room };
    gaps.iter().map(usable).fold(room, usize::max)
}
