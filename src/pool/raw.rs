//! Blocks that are known only by their address, for foreign code to hold.

use super::handle::Pool;
use crate::{
    alloc::{Allocator, Site, admin},
    backend::{Addressable, Backend, BackendError, Keeper},
    error::Error,
    features::{Client, User, raw},
};
use std::{fmt, ops::Range, panic::Location, sync::Arc};

impl<B: Backend<Memory: Addressable>> Pool<B> {
    /// The address of `size` new bytes, or 0 if that is none. The block stays live and keeps the pool's memory alive,
    /// until [`free_raw`](Self::free_raw).
    #[inline]
    #[track_caller]
    pub fn alloc_raw(&self, size: usize) -> Result<usize, Error> {
        match self.0.allocate_raw_quickly(self.0.allocator(), size, Location::caller()) {
            Some(address) => Ok(address),
            None => Ok(self.alloc_bytes(size)?.into_raw()),
        }
    }

    /// Frees a block by the address that [`alloc_raw`](Self::alloc_raw) or [`Buffer::into_raw`](crate::Buffer::into_raw) gave.
    /// Address 0, which an empty buffer gives, does nothing.
    ///
    /// Any other address is refused with [`Error::BadFree`]: a foreign one, one inside a block, one
    /// that a buffer owns, or one that is free already. The pool looks the address up in its own
    /// map, and reads no payload to decide.
    ///
    /// # Safety
    ///
    /// If `address` is that of a raw block of this pool, the caller owns that block and nothing uses
    /// it afterwards. So a double free is undefined only once another raw block has the address.
    /// Device work on the block is on its home stream or on one that was [recorded](Self::record_raw_use), or its
    /// home stream has been made to wait for it.
    #[inline]
    pub unsafe fn free_raw(&self, address: usize) -> Result<(), Error> {
        // SAFETY: the caller owns the block, if there is one.
        unsafe { raw::free(&self.0, address, None) }
    }

    /// Like [`free_raw`](Self::free_raw), in the order of this handle's stream: the work queued there so far may still be
    /// using the block.
    ///
    /// # Safety
    ///
    /// As for `free_raw`, apart from that work.
    #[inline]
    pub unsafe fn free_raw_on_stream(&self, address: usize) -> Result<(), Error> {
        // SAFETY: the caller owns the block, if there is one.
        self.0
            .allocator()
            .on_own_stream(|stream| unsafe { raw::free(&self.0, address, Some(stream)) })
    }

    /// Notes that any work on this handle's stream, up to the free of the raw block at `address`, may use that block. The
    /// block is not reused until that work has ended. PyTorch calls this `record_stream`.
    ///
    /// An address is refused as by [`free_raw`](Self::free_raw).
    ///
    /// # Safety
    ///
    /// If `address` is that of a raw block of this pool, no other thread frees that block during this call.
    pub unsafe fn record_raw_use(&self, address: usize) -> Result<(), Error> {
        let user = User::Stream(Arc::clone(self.0.resolved_thread()?.allocator()));
        // SAFETY: the caller keeps the block from being freed.
        unsafe { raw::record_use(&self.0, address, user) }
    }

    /// Notes that work which no fence covers, such as a graph's, may use the raw block at `address`. Once freed, the
    /// block is not reused until `keeper` is gone. An address is refused as by [`free_raw`](Self::free_raw).
    ///
    /// # Safety
    ///
    /// As for [`record_raw_use`](Self::record_raw_use).
    pub unsafe fn retain_raw(&self, address: usize, keeper: &Arc<Keeper>) -> Result<(), Error> {
        // SAFETY: the caller keeps the block from being freed.
        unsafe { raw::record_use(&self.0, address, User::Graph(Arc::downgrade(keeper))) }
    }

    /// Runs `work` on the stream that has `id`, with this handle's label, budget and waiting. `open` makes the stream if
    /// the pool does not have it. A backend's calls on raw streams are built on this.
    ///
    /// Each thread keeps up to 256 streams that it has named, so a later call takes no lock to find one.
    ///
    /// # Safety
    ///
    /// `id` is the [backend's id](Backend::stream_id) of the stream that `open` makes. That is one queue on all threads.
    #[inline]
    pub unsafe fn with_named_stream<T>(
        &self,
        id: u64,
        open: impl FnOnce() -> Result<B::Stream, BackendError>,
        work: impl FnOnce(NamedStream<'_, B>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (open, client) = (|| self.core().checked(open()), &self.0);
        client.allocator().with_named(id, open, |allocator| work(NamedStream { client, allocator }))
    }

    /// Whether `address` lies in one of the pool's chunks or ranges, so that no other allocator can have handed it out. It looks at each.
    pub fn contains(&self, address: usize) -> bool {
        admin::contains(self.core(), address)
    }

    /// The address and the requested bytes of the raw block that `address` lies in, or `None` if it is in none. It fails
    /// only if a descriptor is damaged.
    ///
    /// It takes logarithmic time at most. The first address that is not a block's own makes the pool sort its raw blocks,
    /// which it keeps sorted from then on.
    pub fn raw_block(&self, address: usize) -> Result<Option<Range<usize>>, Error> {
        raw::block_at(&self.0, address)
    }
}

/// A pool's stream for the length of one call; see [`Pool::with_named_stream`].
pub struct NamedStream<'a, B: Backend> {
    client: &'a Client<B>,
    pub(crate) allocator: &'a Allocator<B>,
}

impl<B: Backend> NamedStream<'_, B> {
    /// The stream, as the backend has it.
    #[inline]
    pub fn stream(&self) -> &B::Stream {
        &self.allocator.stream().queue
    }

    /// Like [`Pool::alloc_raw`], for this stream.
    #[inline]
    #[track_caller]
    pub fn alloc_raw(&self, size: usize) -> Result<usize, Error> {
        self.alloc_raw_at(size, Location::caller())
    }

    #[inline]
    pub(crate) fn alloc_raw_at(&self, size: usize, site: Site) -> Result<usize, Error> {
        if let Some(address) = self.client.allocate_raw_quickly(self.allocator, size, site) {
            return Ok(address);
        }
        let (block, address) = self.client.allocate_on(self.allocator, size, site)?;
        Ok(raw::into_raw(block, address, size))
    }

    /// Like [`Pool::free_raw_on_stream`], on this stream.
    ///
    /// # Safety
    ///
    /// As for that.
    #[inline]
    pub unsafe fn free_raw(&self, address: usize) -> Result<(), Error> {
        // SAFETY: the caller owns the block, if there is one.
        unsafe { raw::free(self.client, address, Some(self.allocator.stream())) }
    }

    /// Like [`Pool::record_raw_use`], for this stream.
    ///
    /// # Safety
    ///
    /// As for that.
    pub unsafe fn record_raw_use(&self, address: usize) -> Result<(), Error> {
        let user = User::Stream(Arc::new(self.allocator.on_heap(self.allocator.stream().index)));
        // SAFETY: the caller keeps the block from being freed.
        unsafe { raw::record_use(self.client, address, user) }
    }
}

impl<B: Backend> fmt::Debug for NamedStream<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NamedStream").field("id", &self.allocator.stream().id).finish()
    }
}
