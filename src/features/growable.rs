//! A growable block with no element type: its red zones, and which of its bytes are still zero.

use super::{client::Client, patterns::BufferInfo};
use crate::{
    alloc::{Account, Allocation, BufferKind, Request, Site, growable},
    arena::MAX_REQUEST,
    backend::Backend,
    error::Error,
};
use std::{ops::Range, sync::Arc};

/// What goes with the allocation of a growable buffer. Each method takes that allocation.
pub struct GrowableBlock<B: Backend> {
    client: Client<B>,
    /// Where the block's payload starts, and the bytes between that and the buffer.
    start: usize,
    front: usize,
    /// The block's bytes from this address on are zero.
    fresh_from: usize,
}

impl<B: Backend> GrowableBlock<B> {
    /// An empty block that can grow in place to `most` bytes.
    pub fn new(
        client: &Client<B>,
        most: usize,
        align: usize,
        site: Site,
    ) -> Result<(Allocation<B>, Self), Error> {
        let (table, zone) = (client.table(), client.table().zone());
        let front = if zone == 0 { 0 } else { zone.max(align) };
        let Some(size @ ..=MAX_REQUEST) = most.max(1).checked_add(front + zone) else {
            return Err(Error::TooLarge { len: most, element_size: 1 });
        };
        // It counts for its call site in any pool.
        let account: Arc<Account> =
            client.request(size, align, site).account.cloned().unwrap_or_default();
        let request =
            Request { size, align, site, account: Some(&account), overhead: front + zone };
        let ((mut block, start), used_end) =
            client.searching(|options| client.allocator().allocate_growable(request, options))?;
        if table.checks().reads_memory() || client.core().is_observed() {
            let payload = start + front..start + front;
            let info = BufferInfo { payload, label: client.label().cloned(), site };
            // SAFETY: the block is new, and was asked for with room for the zones.
            unsafe { table.add(&mut block, info, true, || None) }?;
        }
        let fresh_from = if table.checks().reads_memory() { usize::MAX } else { used_end };
        Ok((block, Self { client: client.clone(), start, front, fresh_from }))
    }

    /// The address of the buffer.
    pub fn address(&self) -> usize {
        self.start + self.front
    }

    #[inline]
    fn overhead(&self) -> usize {
        self.front + self.client.table().zone()
    }

    /// Makes room for a buffer of `size` bytes, which is more than there is, and perhaps for up to `ahead` more. Both are within the
    /// greatest size. Returns the bytes that there is room for.
    pub fn grow(
        &mut self,
        block: &Allocation<B>,
        (size, ahead): (usize, usize),
        site: Site,
    ) -> Result<usize, Error> {
        let (client, overhead) = (&self.client, self.overhead());
        let request = Request { overhead, ..client.request(size + overhead, 1, site) };
        let place = (self.start, client.allocator().stream());
        let grown =
            client.searching(|options| growable::grow(block, place, (request, ahead), options))?;
        self.fresh_from = self.fresh_from.max(grown.used_end);
        Ok(size + grown.ahead)
    }

    /// Leaves room for only `size` bytes, as `growable::shrink` does.
    ///
    /// # Safety
    ///
    /// The caller has the block exclusively, and uses nothing past `size` until it has grown again.
    pub unsafe fn shrink(
        &mut self,
        block: &Allocation<B>,
        size: usize,
        returns: bool,
    ) -> Result<(), Error> {
        // SAFETY: the caller has the block exclusively, and the red zone stays within it.
        let end = unsafe { growable::shrink(block, (self.start, size + self.overhead()), returns) };
        let end = block.core().finish(end)?;
        if !self.client.table().checks().reads_memory() {
            self.fresh_from = self.fresh_from.min(end);
        }
        Ok(())
    }

    /// Notes that `bytes` are about to be written, and says how many of the first may not be zero now.
    #[inline]
    pub fn use_bytes(&mut self, bytes: Range<usize>) -> usize {
        let used_before = self.fresh_from.saturating_sub(bytes.start).min(bytes.len());
        self.fresh_from = self.fresh_from.max(bytes.end);
        used_before
    }

    /// Verifies the red zones before the buffer's end moves, and says whether it has any. It has if this fails.
    #[inline]
    pub fn lift_zones(&self, block: &Allocation<B>) -> Result<bool, Error> {
        if block.is_hooked() { self.client.table().disarm(block) } else { Ok(false) }
    }

    /// Tells checks and the observer that the buffer has `size` bytes now.
    ///
    /// # Safety
    ///
    /// The block has room for `size` bytes, and the caller has it exclusively.
    pub unsafe fn note_size(
        &self,
        block: &Allocation<B>,
        size: usize,
        has_zones: bool,
        kind: BufferKind,
    ) {
        self.client.table().announce(block, Some(size), kind);
        if has_zones {
            // SAFETY: the block's room includes that for the zones.
            unsafe { self.client.table().rearm(block) };
        }
    }
}
