//! The simulated device's books: its addresses, its mappings and its one stream.

use super::{BackendError, SimStats};
use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Range, RangeInclusive},
};

/// Aligned to 256 bytes and no more, so that a pool cannot be well aligned by luck.
const FIRST_ADDRESS: usize = (1 << 28) + 256;

#[derive(Debug)]
pub struct Device {
    pub capacity: usize,
    pub stats: SimStats,
    /// The calls that fail, by their numbers.
    pub faults: Vec<(RangeInclusive<u64>, BackendError)>,
    pub stalled: bool,
    /// Both by address, with sizes.
    regions: BTreeMap<usize, usize>,
    mappings: BTreeMap<usize, usize>,
    /// The stream's clock: the steps queued, and those finished.
    queued: u64,
    finished: u64,
    pending: VecDeque<(u64, Range<usize>)>,
}

impl Device {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            stats: SimStats::default(),
            faults: Vec::new(),
            stalled: false,
            regions: BTreeMap::new(),
            mappings: BTreeMap::new(),
            queued: 0,
            finished: 0,
            pending: VecDeque::new(),
        }
    }

    /// Takes the addresses right after the last region, so that chunks touch and addresses recur.
    pub fn reserve(&mut self, size: usize, align: usize) -> Result<usize, BackendError> {
        assert!(size > 0 && size.is_multiple_of(align), "{size} is not a size for a region");
        let top = self.regions.last_key_value().map_or(FIRST_ADDRESS, |(start, size)| start + size);
        let address = top
            .checked_next_multiple_of(align)
            .filter(|address| address.checked_add(size).is_some())
            .ok_or(BackendError::OutOfMemory)?;
        self.regions.insert(address, size);
        self.stats.regions += 1;
        Ok(address)
    }

    pub fn release(&mut self, address: usize, size: usize) {
        assert_eq!(self.regions.remove(&address), Some(size), "no such region at {address:#x}");
        assert!(!self.any_mapped(address, size), "the region at {address:#x} is still mapped");
        self.stats.regions -= 1;
    }

    pub fn map(&mut self, address: usize, size: usize) -> Result<(), BackendError> {
        assert!(!self.any_mapped(address, size), "{address:#x} is mapped already");
        if size > self.capacity.saturating_sub(self.stats.reserved_bytes) {
            return Err(BackendError::OutOfMemory);
        }
        self.mappings.insert(address, size);
        let stats = &mut self.stats;
        stats.reserved_bytes += size;
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
        Ok(())
    }

    pub fn unmap(&mut self, address: usize, size: usize) {
        let touches = |work: &Range<usize>| work.start < address + size && address < work.end;
        assert!(
            !self.pending.iter().any(|(_, work)| touches(work)),
            "work is pending on {address:#x}"
        );
        assert_eq!(self.mappings.remove(&address), Some(size), "no such mapping at {address:#x}");
        self.stats.reserved_bytes -= size;
    }

    fn any_mapped(&self, address: usize, size: usize) -> bool {
        let last = self.mappings.range(..address + size).next_back();
        last.is_some_and(|(start, size)| start + size > address)
    }

    pub fn queue_work(&mut self, address: usize, size: usize) {
        let mut at = address;
        while at < address + size {
            let mapping = self.mappings.range(..=at).next_back();
            let end = mapping.map_or(0, |(start, size)| start + size);
            assert!(end > at, "{at:#x} is used but not mapped");
            at = end;
        }
        if self.stalled {
            self.queued += 1;
            self.pending.push_back((self.queued, address..address + size));
        }
    }

    /// A stalled stream counts as busy even with no work of ours: kernels are not seen here.
    pub fn fence(&mut self) -> Option<u64> {
        self.stalled.then(|| {
            self.queued += 1;
            self.queued
        })
    }

    pub fn has_passed(&self, fence: u64) -> bool {
        fence <= self.finished
    }

    pub fn wait(&mut self, fence: u64) {
        if !self.has_passed(fence) {
            self.stats.host_waits += 1;
            self.finished = fence;
            self.pending.retain(|&(step, _)| step > fence);
        }
    }

    pub fn finish_all(&mut self) {
        self.finished = self.queued;
        self.pending.clear();
    }
}
