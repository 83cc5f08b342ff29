//! The handles of the physical memory behind a backend's ranges. The caller makes the device's context current.

use super::{
    driver::{call, retry_if_transient},
    vmm::Mapper,
};
use crate::backend::BackendError;
use cudarc::driver::sys::CUmemGenericAllocationHandle as Handle;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

#[derive(Debug, Default)]
pub struct Physical {
    handles: Mutex<Handles>,
    /// It can be read while the lock is held across slow calls.
    kept_bytes: AtomicUsize,
}

#[derive(Debug, Default)]
struct Handles {
    /// The size and the handle of each mapping, by its address. A mapping that is not here goes when it is unmapped.
    mapped: BTreeMap<usize, (usize, Handle)>,
    /// Those that have no address, by size.
    kept: BTreeSet<(usize, Handle)>,
}

impl Physical {
    fn lock(&self) -> MutexGuard<'_, Handles> {
        self.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes.load(Relaxed)
    }

    fn keep(&self, handles: &mut Handles, memory: (usize, Handle)) {
        handles.kept.insert(memory);
        self.kept_bytes.fetch_add(memory.0, Relaxed);
    }

    fn take_kept(&self, handles: &mut Handles, memory: (usize, Handle)) {
        handles.kept.remove(&memory);
        self.kept_bytes.fetch_sub(memory.0, Relaxed);
    }

    /// Releases kept memory until `bytes` have gone or none is left.
    fn release_some(&self, handles: &mut Handles, mut bytes: usize) -> Result<(), BackendError> {
        while bytes > 0
            && let Some(&(size, handle)) = handles.kept.first()
        {
            // SAFETY: the handle is ours, and is forgotten once this has succeeded.
            retry_if_transient(|| unsafe { call!(cuMemRelease(handle)) })?;
            self.take_kept(handles, (size, handle));
            bytes = bytes.saturating_sub(size);
        }
        Ok(())
    }

    pub fn release_kept(&self) -> Result<(), BackendError> {
        self.release_some(&mut self.lock(), usize::MAX)
    }

    /// Adds handles of about `piece` bytes each to `run`, until they have `size` bytes.
    fn gather(
        &self,
        handles: &mut Handles,
        mapper: &Mapper,
        (mut size, piece): (usize, usize),
        run: &mut Vec<(usize, Handle)>,
    ) -> Result<(), BackendError> {
        // Each run leaves a small rest. If those were always reused, mappings would shrink until each was one page.
        while let Some(&memory) = {
            let wanted = size.min(piece);
            handles
                .kept
                .range((wanted / 2, 0)..=(size.min(piece + piece / 2), Handle::MAX))
                .next_back()
        } {
            self.take_kept(handles, memory);
            run.push(memory);
            size -= memory.0;
        }
        self.release_some(handles, size)?;
        while size > 0 {
            let part = size.min(piece);
            run.push((part, mapper.create(part)?));
            size -= part;
        }
        Ok(())
    }

    /// As `PageMover::map_run`.
    ///
    /// # Safety
    ///
    /// The addresses are reserved, unmapped, whole pages.
    pub unsafe fn map_run(
        &self,
        mapper: &Mapper,
        addresses: Range<usize>,
        piece: usize,
    ) -> Result<Vec<usize>, BackendError> {
        let (handles, mut run) = (&mut *self.lock(), Vec::new());
        let outcome = self.gather(handles, mapper, (addresses.len(), piece), &mut run);
        // SAFETY: the caller gives unmapped pages, and the run is as long.
        if let Err(error) = outcome.and_then(|()| unsafe { mapper.map(addresses.start, &run) }) {
            run.into_iter().for_each(|memory| self.keep(handles, memory));
            return Err(error);
        }
        let mut at = addresses.start;
        for &memory in &run {
            handles.mapped.insert(at, memory);
            at += memory.0;
        }
        Ok(Vec::from_iter(run.into_iter().map(|(size, _)| size)))
    }

    /// # Safety
    ///
    /// The addresses are whole mappings with no gap, and nothing uses them.
    pub unsafe fn unmap_and_keep(&self, addresses: Range<usize>) -> Result<(), BackendError> {
        let handles = &mut *self.lock();
        // SAFETY: the caller gives up these mappings.
        unsafe { call!(cuMemUnmap(addresses.start as u64, addresses.len())) }?;
        while let Some((&address, &memory)) = handles.mapped.range(addresses.clone()).next() {
            handles.mapped.remove(&address);
            self.keep(handles, memory);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The addresses are one mapping that nothing uses.
    pub unsafe fn unmap_and_release(&self, addresses: Range<usize>) -> Result<(), BackendError> {
        let handles = &mut *self.lock();
        // The mapping keeps its memory alive, so a failure of either call leaves it usable.
        if let Some(&(_, handle)) = handles.mapped.get(&addresses.start) {
            // SAFETY: the handle is ours, and is forgotten once this has succeeded.
            unsafe { call!(cuMemRelease(handle)) }?;
            handles.mapped.remove(&addresses.start);
        }
        // SAFETY: the caller gives up this mapping.
        unsafe { call!(cuMemUnmap(addresses.start as u64, addresses.len())) }
    }
}
