//! The pool handle: allocating, and making other handles.

use crate::{
    alloc::{Allocator, ChunkId, ClientQueue, Core, Request, Waiter},
    arena::MAX_REQUEST,
    backend::{Backend, Host},
    buffer::{Buffer, Growable, Uninit},
    error::Error,
    features::Client,
};
use bytemuck::Pod;
use std::{panic::Location, sync::Arc, time::Duration};

/// Hands out buffers from memory that it takes from a [`Backend`] and keeps for reuse.
///
/// ```
/// use device_buddy::{Pool, backend::Host};
///
/// let pool = Pool::builder(Host::new()).limit(1 << 30).build()?;
/// let mut x = pool.alloc_zeroed::<f32>(1024)?;
/// x[0] = 1.0;
/// assert_eq!(pool.stats().requested_bytes, 4096);
/// # Ok::<(), device_buddy::Error>(())
/// ```
///
/// Clones share one pool, from any thread. Its memory goes back to the backend when the last clone
/// and the last buffer are gone.
///
/// Each value allocates for one stream, which becomes the buffer's home; see [`on_stream`](Self::on_stream).
pub struct Pool<B: Backend = Host>(pub(crate) Client<B>);

impl<B: Backend> Pool<B> {
    #[inline(always)]
    pub(crate) fn core(&self) -> &Core<B> {
        self.0.core()
    }

    /// A part of the pool's queue, for those who wait for memory that a client deals out.
    pub(crate) fn client_queue<W: Waiter>(&self) -> ClientQueue<W> {
        ClientQueue::new(self.0.allocator().pool())
    }

    /// The largest block that would fit under `limit` if only the live blocks that `is_kept` picks were left.
    #[allow(dead_code, reason = "its only client, the runtime, is optional")]
    pub(crate) fn room_beside(
        &self,
        limit: usize,
        is_kept: impl Fn(std::ops::Range<usize>) -> bool,
    ) -> usize {
        crate::alloc::room::beside(self.core(), limit, is_kept)
    }

    /// Room for `len` elements, aligned for them and to `align`, a power of two.
    #[inline(always)]
    #[track_caller]
    fn allocate<T: Pod>(&self, len: usize, align: usize) -> Result<Uninit<T, B>, Error> {
        let (align, site) = (align.max(align_of::<T>()), Location::caller());
        Ok(Uninit::new(self.0.allocate((len, size_of::<T>()), align, site)?, len))
    }

    /// `len` elements, all zero. In a large host buffer, pages that are new to the pool are not cleared again, or touched.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T, B>, Error> {
        let (allocated, used_before) = self.0.allocate_for_zeros(
            (len, size_of::<T>()),
            align_of::<T>(),
            Location::caller(),
        )?;
        // SAFETY: the block's bytes past `used_before` are as the backend gave them, which is zero.
        unsafe { Uninit::new(allocated, len).with_front_zeroed(used_before) }
    }

    /// A copy of `values`.
    #[track_caller]
    pub fn alloc_from_slice<T: Pod>(&self, values: &[T]) -> Result<Buffer<T, B>, Error> {
        let for_uploads = self.0.for_uploads().map(Self);
        for_uploads.as_ref().unwrap_or(self).alloc_uninit(values.len())?.init_from_slice(values)
    }

    /// Room for `len` elements, which cannot be read until it is filled.
    #[inline]
    #[track_caller]
    pub fn alloc_uninit<T: Pod>(&self, len: usize) -> Result<Uninit<T, B>, Error> {
        self.allocate(len, 1)
    }

    /// Room for `size` bytes, which cannot be read until it is filled.
    #[inline]
    #[track_caller]
    pub fn alloc_bytes(&self, size: usize) -> Result<Uninit<u8, B>, Error> {
        self.alloc_uninit(size)
    }

    /// Like [`alloc_uninit`](Self::alloc_uninit), at a multiple of `align`, a power of two.
    ///
    /// Every buffer has the backend's own alignment anyway: 64 bytes on the host, 256 on devices.
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Uninit<T, B>, Error> {
        if !align.is_power_of_two() || align > MAX_REQUEST {
            return Err(Error::BadAlignment(align));
        }
        self.allocate(len, align)
    }

    /// An empty buffer that can grow in place to `max_len` elements. The backend must have ranges,
    /// though the pool need not grow by them.
    #[track_caller]
    pub fn alloc_growable<T: Pod>(&self, max_len: usize) -> Result<Growable<T, B>, Error> {
        Growable::new(&self.0, max_len, Location::caller())
    }

    /// Warms the pool up: grows it, if need be, until one free block of this stream holds `bytes`.
    #[track_caller]
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        let request = Request::new(bytes, 1, Location::caller());
        match bytes {
            0 => Ok(()),
            // Isolated buffers would never use it.
            1..=MAX_REQUEST if self.core().config().isolates => Ok(()),
            1..=MAX_REQUEST => {
                self.0.searching(|options| self.0.allocator().reserve(request, options))
            }
            _ => Err(Error::TooLarge { len: bytes, element_size: 1 }),
        }
    }

    /// The same pool, allocating for another stream of its device.
    ///
    /// ```
    /// # use device_buddy::{Pool, backend::Sim};
    /// let sim = Sim::new();
    /// let pool = Pool::builder(sim.clone()).build()?;
    /// let uploads = pool.on_stream(sim.new_stream())?;
    /// let input = uploads.alloc_from_slice(&[1.0f32; 1024])?;
    /// let copy = pool.alloc_uninit(1024)?.init_from(&input)?; // waits for the upload, on the device
    /// # Ok::<(), device_buddy::Error>(())
    /// ```
    ///
    /// What is freed on a stream is that stream's to reuse at once, and reaches others only behind a
    /// fence. Keep the handle while the stream is in use: once all of them are gone, the pool hands
    /// the stream's memory to others more readily, and then lets go of the stream.
    pub fn on_stream(&self, stream: impl Into<B::Stream>) -> Result<Self, Error> {
        let allocator = Allocator::on_queue(self.0.allocator().pool(), stream.into())?;
        if self.0.allocator().stream().reserves_for(allocator.stream().id) {
            return Ok(self.clone());
        }
        Ok(Self(self.0.on(Arc::new(allocator))))
    }

    /// This handle's label and budget, with the stream of `other`. `None` if that is a handle of another pool.
    pub fn on_stream_of(&self, other: &Self) -> Option<Self> {
        self.is_same_pool(other).then(|| Self(self.0.on(Arc::clone(other.0.allocator()))))
    }

    /// This handle for the one queue that it means on the calling thread, outside any graph pool. It differs for a
    /// stream that is another queue on each thread, and for the handle of a capture.
    pub fn on_this_thread(&self) -> Result<Self, Error> {
        self.0.resolved().map(Self)
    }

    /// The same pool, giving its buffers a label for reports.
    #[must_use = "this handle is unchanged"]
    pub fn labelled(&self, label: impl Into<Arc<str>>) -> Self {
        Self(self.0.with_account(|account| account.label = Some(label.into())))
    }

    /// The same pool, waiting up to `timeout` for other threads to free memory before it gives
    /// [`Error::OutOfMemory`]. A request that could never fit fails at once.
    ///
    /// Waiting requests are served in the order in which they came, and one that waits for its own budget holds up
    /// only that budget. Handles that do not wait take what is free without queueing. A task that needs several
    /// buffers should be [admitted](Self::admit), so that it never waits while it holds some.
    #[must_use = "this handle is unchanged"]
    pub fn waiting(&self, timeout: Duration) -> Self {
        Self(self.0.with_extras(|extras| extras.timeout = Some(timeout)))
    }

    /// The same pool, allocating in none of `chunks`, nor in those that this handle keeps out of already. Its requests
    /// are no part of a [planned step](crate::Steps), whose offsets are fixed.
    #[must_use = "this handle is unchanged"]
    pub fn apart_from_chunks(&self, chunks: impl IntoIterator<Item = ChunkId>) -> Self {
        Self(self.0.with_extras(|extras| {
            extras.plan = None;
            extras.apart.extend(chunks);
            extras.apart.retain(ChunkId::is_alive);
        }))
    }

    /// The same handle, whose requests are no part of any [planned step](crate::Steps).
    #[must_use = "this handle is unchanged"]
    pub fn unplanned(&self) -> Self {
        Self(self.0.unplanned())
    }

    /// Whether `other` is a handle of the same pool.
    pub fn is_same_pool(&self, other: &Self) -> bool {
        std::ptr::eq(self.core(), other.core())
    }

    /// The stream that this handle allocates for, as the backend has it: the home of its buffers.
    pub fn home_stream(&self) -> &B::Stream {
        &self.0.allocator().stream().queue
    }

    /// The backend that the pool was built on.
    pub fn backend(&self) -> &B {
        self.core().backend()
    }
}

impl<B: Backend> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
