//! Writing patterns into a block, and looking for where they have changed.

use super::{Misuse, MisuseKind};
use crate::{
    backend::{Backend, BackendError},
    pool::{allocation::Allocation, state::Grant},
};
use std::{mem::ManuallyDrop, ops::Range, panic::Location, sync::Arc};

/// As floats of any width these are NaNs or vast, and as indices they are far out of bounds.
pub const FRESH: u8 = 0xff;
pub const FREED: u8 = 0xfe;
pub const RED: u8 = 0xfd;

/// Where a checked buffer is: its block, and its own address within that.
pub(in crate::pool) struct Guarded<B: Backend>(pub Grant<B>);

/// Access to a checked block that does not own it.
pub(super) struct Probe<B: Backend> {
    pub block: ManuallyDrop<Allocation<B>>,
    /// The buffer's own bytes.
    pub payload: Range<usize>,
    pub label: Option<Arc<str>>,
    pub site: &'static Location<'static>,
}

impl<B: Backend> Drop for Probe<B> {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.block.usage));
    }
}

/// # Safety
///
/// `bytes` lie in `block`, and nobody else is using them.
pub(super) unsafe fn fill<B: Backend>(
    block: &Allocation<B>,
    bytes: Range<usize>,
    value: u8,
) -> Result<(), BackendError> {
    // SAFETY: the caller's promise.
    block
        .span(bytes.start, bytes.len())
        .map_or(Ok(()), |span| unsafe { span.backend.fill(span, value) })
}

impl<B: Backend> Probe<B> {
    /// The zones of `zone` bytes on either side.
    pub fn check_zones(&self, zone: usize) -> Result<Option<Misuse>, BackendError> {
        let Range { start, end } = self.payload;
        if zone == 64 && self.holds(end, [RED; 64])? && self.holds(start - zone, [RED; 64])? {
            return Ok(None);
        }
        match self.find_change(end..end + zone, RED, MisuseKind::Overrun)? {
            None => self.find_change(start - zone..start, RED, MisuseKind::Underrun),
            found => Ok(found),
        }
    }

    /// A quick answer for the host's zones, whose size the compiler then knows.
    #[inline]
    fn holds<const N: usize>(
        &self,
        address: usize,
        pattern: [u8; N],
    ) -> Result<bool, BackendError> {
        let (mut copy, Some(span)) = ([0; N], self.block.span(address, N)) else { return Ok(true) };
        // SAFETY: as in `find_change`.
        unsafe { span.backend.read(span, &mut copy) }.map(|()| copy == pattern)
    }

    /// `bytes` have been filled with `value`.
    pub fn find_change(
        &self,
        bytes: Range<usize>,
        value: u8,
        kind: MisuseKind,
    ) -> Result<Option<Misuse>, BackendError> {
        let (mut small, mut large) = ([0; 256], Vec::new());
        let copy = small.get_mut(..bytes.len()).unwrap_or_else(|| {
            large.resize(bytes.len().min(4 << 20), 0);
            &mut large
        });
        for start in bytes.clone().step_by(copy.len().max(1)) {
            let len = copy.len().min(bytes.end - start);
            let (copy, Some(span)) = (&mut copy[..len], self.block.span(start, len)) else { break };
            // SAFETY: the bytes lie in the block and have been filled, and `copy` is as long.
            unsafe { span.backend.read(span, copy) }?;
            // Without an early exit this is vectorised.
            if copy.iter().fold(0, |differences, byte| differences | byte ^ value) != 0 {
                let at = start + copy.iter().take_while(|&&byte| byte == value).count();
                let (address, size) = (self.payload.start, self.payload.len());
                let (offset, label) = (at.wrapping_sub(address) as isize, self.label.clone());
                return Ok(Some(Misuse { kind, offset, address, size, label, site: self.site }));
            }
        }
        Ok(None)
    }
}
