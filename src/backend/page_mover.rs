//! Moving physical memory from one address to another.

use super::BackendError;
use std::ops::Range;

/// What a backend with ranges offers if its memory can exist with no address; see
/// [`Backend::page_mover`](super::Backend::page_mover).
///
/// Under pressure a pool unmaps idle pages and maps them where a request needs them. In between they are **kept**. The
/// pool counts kept memory as returned, and releases what is left of it before its call ends. It makes these calls
/// from one thread at a time.
///
/// # Safety
///
/// - A mapping from [`map_run`](Self::map_run) is as good as one from [`Backend::map`](super::Backend::map).
/// - Before the backend takes any new memory, it releases as much kept memory, or all of it.
/// - Kept memory counts as free in [`Backend::free_and_total`](super::Backend::free_and_total).
/// - A method that fails leaves every address as it was, and none unwinds.
pub unsafe trait PageMover {
    /// Puts memory behind `addresses`: kept memory of about `piece` bytes to a mapping, and then new memory in mappings of
    /// `piece` bytes and a rest. Returns their sizes, from left to right. If it fails, what it has taken so far is kept.
    ///
    /// # Safety
    ///
    /// The addresses are whole unmapped pages of one of the backend's ranges, and `piece` is whole pages.
    unsafe fn map_run(
        &self,
        addresses: Range<usize>,
        piece: usize,
    ) -> Result<Vec<usize>, BackendError>;

    /// Unmaps `addresses`, and keeps their memory.
    ///
    /// # Safety
    ///
    /// The addresses are whole mappings with no gap. They are no longer in use, and have no work pending.
    unsafe fn unmap_and_keep(&self, addresses: Range<usize>) -> Result<(), BackendError>;

    /// The bytes that are kept now.
    fn kept_bytes(&self) -> usize;

    /// Releases the kept memory. What the driver fails to take stays kept.
    fn release_kept(&self) -> Result<(), BackendError>;
}
