//! How much memory a pool could return, and how much it could then take.

use super::{settings::page_of, watched::Watched};
use device_buddy::{Growth, Pool, backend::Backend};
use std::ops::Range;

/// The reserved bytes that no trim could return. `used_to` gives the end of a span's last live block.
pub fn pinned_bytes<B: Backend<Handle = ()>>(
    backend: &Watched<B>,
    used_to: impl Fn(Range<usize>) -> Option<usize>,
) -> usize {
    let ranges = backend.properties.ranges.unwrap();
    let books = backend.ledger.books();
    let pinned = books.regions.iter().filter_map(|(&start, region)| {
        let used = used_to(start..start + region.mapped())? - start;
        if region.is_range && ranges.piece.is_none() {
            return Some(used.next_multiple_of(ranges.page));
        }
        region.mappings.iter().map(|mapping| mapping.end).find(|&end| end >= used)
    });
    pinned.sum()
}

/// Whether a pool that holds `kept` bytes is sure to get new memory for a block of `size` bytes,
/// its inline descriptor included. One that `is_alone` needs a chunk of its own.
pub fn can_grow<B: Backend<Handle = ()>>(
    pool: &Pool<Watched<B>>,
    kept: usize,
    (size, align): (usize, usize),
    is_alone: bool,
) -> bool {
    let (backend, properties) = (pool.backend(), pool.backend().properties);
    let footprint = size + align.saturating_sub(properties.alignment);
    let in_pages = footprint.next_multiple_of(page_of(backend));
    let as_chunk = footprint.next_multiple_of(properties.granularity);
    let backend_room = backend.capacity - kept;
    let room = backend_room.min(pool.limit().unwrap_or(usize::MAX) - kept);

    let chunk_fits = as_chunk <= room.min(properties.max_chunk);
    if is_alone || pool.growth() == Growth::Chunks {
        return chunk_fits;
    }
    // A range turns to a chunk for the last bytes of the limit, but not of the backend.
    in_pages <= room || (chunk_fits && in_pages <= backend_room)
}
