//! Allocating and freeing by address, on streams that the caller only lends.

use super::graph_memory::CaptureMemory;
use crate::{
    Error, NamedStream, Pool,
    alloc::admin,
    backend::{
        Cuda,
        cuda::{self, RawCapture, RawState, RawStream},
    },
    features::{User, raw},
};
use cudarc::driver::sys::CUstream;
use std::{panic::Location, sync::Arc};

impl Pool<Cuda> {
    /// The address of `size` new bytes for work on `stream`, or 0 if that is none, as from `cuMemAllocAsync`. The
    /// request has this handle's label, budget and waiting.
    ///
    /// ```no_run
    /// # use device_buddy::{Error, Pool, backend::Cuda};
    /// # unsafe fn f(pool: &Pool<Cuda>, stream: cudarc::driver::sys::CUstream) -> Result<(), Error> {
    /// let address = unsafe { pool.alloc_async(4096, stream) }?;
    /// // Queue work on `stream` that uses the block.
    /// unsafe { pool.free_async(address, stream) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// Unless the stream is [registered](Self::register_stream), the pool never uses its handle after this call, so it
    /// may be destroyed with work pending. If the stream is capturing, the block belongs to that graph, or to the graph
    /// pool that has [joined](super::GraphPool::join_capture) the capture. An invalidated capture gives
    /// [`Error::CaptureEnded`].
    ///
    /// # Safety
    ///
    /// - `stream` is a stream of the pool's context, or the null, legacy or per-thread handle. During this call it is not
    ///   destroyed, and neither enters nor leaves a capture. With the per-thread handle, no other context is current.
    /// - Work on other streams that uses the block is ordered after this call's place in `stream`.
    /// - The block is freed with [`free_async`](Self::free_async), or after its work on `stream` has ended.
    #[inline]
    #[track_caller]
    pub unsafe fn alloc_async(&self, size: usize, stream: CUstream) -> Result<usize, Error> {
        if size == 0 {
            return Ok(0);
        }
        let site = Location::caller();
        // SAFETY: the caller keeps the stream alive, and in or out of its capture, during this call.
        match unsafe { self.raw_state(stream) }? {
            RawState::Plain(stream) => self.with_heap_of(&stream, |heap| {
                self.check_for_loss(stream.free_retained(heap.stream()))?;
                let address = heap.alloc_raw_at(size, site)?;
                if let Err(error) = stream.follow(heap.stream()) {
                    // SAFETY: nobody else has the address, and no work uses the block.
                    _ = unsafe { heap.free_raw(address) };
                    return self.check_for_loss(Err(error));
                }
                Ok(address)
            }),
            RawState::Capturing(capture) => {
                let memory = CaptureMemory::of(&self.0, &capture)?.ok_or(Error::CaptureEnded)?;
                let (block, address) = memory.allocate(&self.0, &capture, size, site)?;
                Ok(raw::into_raw(block, address, size))
            }
        }
    }

    /// Frees a raw block in the order of `stream`, which need not be the one that it was allocated for, as
    /// `cuMemFreeAsync` does. An address is refused as by [`free_raw`](Self::free_raw).
    ///
    /// If the stream is capturing, a block that is not the graph's own stays as it is until the graph is gone. As with
    /// the driver, a block that a graph with no graph pool has allocated may be freed once after each launch.
    ///
    /// # Safety
    ///
    /// - `stream` is as for [`alloc_async`](Self::alloc_async).
    /// - If `address` is that of a raw block of this pool, the caller owns that block and nothing uses it afterwards.
    /// - All work on the block is ordered before this call's place in `stream`, or has been
    ///   [recorded](Self::record_stream). If `stream` is capturing, work from before the capture is on the stream that
    ///   the block was allocated for, has been recorded, or has ended.
    #[inline]
    pub unsafe fn free_async(&self, address: usize, stream: CUstream) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        // SAFETY: the caller keeps the stream alive, and in or out of its capture, during this call.
        match unsafe { self.raw_state(stream) }? {
            RawState::Plain(stream) => self.after_work_on(&stream, |heap| {
                // SAFETY: the caller owns the block, and the heap's stream now follows its work.
                unsafe { heap.free_raw(address) }
                    .or_else(|error| self.free_again(address, &stream, error))
            }),
            // SAFETY: the caller owns the block.
            RawState::Capturing(capture) => unsafe { self.free_in_capture(address, &capture) },
        }
    }

    /// Accepts a refused free if it is of a graph's output. The graph keeps that memory, so only the order is new.
    #[cold]
    fn free_again(
        &self,
        address: usize,
        stream: &RawStream<'_>,
        error: Error,
    ) -> Result<(), Error> {
        let Error::BadFree { .. } = error else { return Err(error) };
        let heap = CaptureMemory::heap_of_output(&self.0, address).ok_or(error)?;
        self.check_for_loss(stream.precede_graph_heap(&heap.stream().queue))
    }

    /// # Safety
    ///
    /// If there is a raw block at `address`, the caller owns it.
    #[cold]
    unsafe fn free_in_capture(
        &self,
        address: usize,
        capture: &RawCapture<'_>,
    ) -> Result<(), Error> {
        let (client, home) = (&self.0, raw::home_of(&self.0, address)?);
        if let Some(memory) =
            CaptureMemory::of(client, capture)?.inspect(|it| it.forget_output(address))
            && !memory.order_free_at_home(capture, home)
        {
            // SAFETY: the caller owns the block, so nobody else frees it.
            unsafe { memory.record_use(client, capture, (address, home)) }?;
        }
        // The home's proxy has not seen the work from before the capture.
        let home = client.allocator().on_heap(home);
        if !home.stream().is_graph_pool() {
            // SAFETY: the caller owns the block, so nobody else frees it.
            unsafe { raw::record_use(client, address, User::Stream(Arc::new(home))) }?;
        }
        // SAFETY: the caller owns the block, whose work is ordered at home or has just been recorded.
        unsafe { raw::free(client, address, None) }
    }

    /// Notes that any work on `stream`, up to the free of the raw block at `address`, may use that block. If the stream
    /// is capturing, its graph may. An address is refused as by [`free_raw`](Self::free_raw).
    ///
    /// The free marks the end of that work, if the stream is a built-in one, the pool's home stream or a
    /// [registered](Self::register_stream) one. Any other may be gone by then, so the freed block is retained until the next
    /// call that is given that stream, or until [`synchronize_context`](Self::synchronize_context).
    ///
    /// # Safety
    ///
    /// - `stream` is as for [`alloc_async`](Self::alloc_async).
    /// - If `address` is that of a raw block of this pool, no other thread frees that block during this call.
    pub unsafe fn record_stream(&self, address: usize, stream: CUstream) -> Result<(), Error> {
        // SAFETY: the caller keeps the stream alive, and in or out of its capture, during this call.
        match unsafe { self.raw_state(stream) }? {
            RawState::Plain(stream) => {
                self.with_heap_of(&stream, |heap| {
                    self.check_for_loss(stream.free_retained(heap.stream()))
                })?;
                // SAFETY: the caller keeps the block from being freed.
                self.with_heap_of(&stream.as_user(), |heap| unsafe { heap.record_raw_use(address) })
            }
            RawState::Capturing(_) if address == 0 => Ok(()),
            RawState::Capturing(capture) => {
                let block = (address, raw::home_of(&self.0, address)?);
                let Some(memory) = CaptureMemory::of(&self.0, &capture)? else { return Ok(()) };
                // SAFETY: the caller keeps the block from being freed.
                unsafe { memory.record_use(&self.0, &capture, block) }
            }
        }
    }

    /// Runs `begin`, which begins to capture `stream` and calls no pool, and gives its result.
    ///
    /// It is needed once the per-thread stream is [registered](Self::register_stream), for that stream and any other blocking
    /// one. `begin` then runs between two fences and never during one. The idle memory of per-thread streams would be out of
    /// reach until the capture ends, so the pool is first [trimmed](Self::trim), if it can be.
    ///
    /// # Safety
    ///
    /// `stream` is as for [`alloc_async`](Self::alloc_async), except that `begin` makes it enter a capture.
    pub unsafe fn begin_capture_with<T>(&self, stream: CUstream, begin: impl FnOnce() -> T) -> T {
        if cuda::is_changing_capture() {
            return begin();
        }
        // SAFETY: the stream is alive, and stays as it is until `begin`.
        if matches!(unsafe { self.raw_state(stream) }, Ok(RawState::Plain(it)) if it.is_fenced_through_legacy())
        {
            _ = self.trim();
        }
        cuda::without_fences(begin)
    }

    /// Runs `end`, which ends the capture of `stream`, and gives its result. The stream's earlier blocks that were freed in the
    /// capture then need no further call on it to come back.
    ///
    /// # Safety
    ///
    /// `stream` is as for [`alloc_async`](Self::alloc_async), except that `end` makes it leave its capture.
    pub unsafe fn end_capture_with<T>(&self, stream: CUstream, end: impl FnOnce() -> T) -> T {
        let ended = end();
        if !cuda::is_changing_capture() {
            // SAFETY: the stream is alive, and no block is named. After a failure the blocks wait for the next call.
            _ = unsafe { self.record_stream(0, stream) };
        }
        ended
    }

    /// Promises that `stream` is not destroyed, as PyTorch's own streams never are. The pool can then mark its work at any
    /// time: a free there records no event, and a block that was [recorded](Self::record_stream) there comes back with no
    /// further call. It holds for the calls that follow, so make it before the stream's first use.
    ///
    /// The per-thread handle stands for the streams of all threads. The pool then marks them through the legacy stream, which
    /// invalidates any capture of a blocking stream that is just beginning. So the caller also promises to begin those with
    /// [`begin_capture_with`](Self::begin_capture_with).
    ///
    /// # Safety
    ///
    /// `stream` is a stream of the pool's context. It outlives every pool of that context, with their blocks and graphs.
    pub unsafe fn register_stream(&self, stream: CUstream) {
        // SAFETY: the caller keeps the stream for as long as any pool of its context has memory.
        unsafe { self.backend().register_stream(stream) }
    }

    /// Waits for all work in the context, and frees the blocks that were retained for [recorded](Self::record_stream)
    /// streams that are not registered. Call it when a request fails, and before the pool is dropped, if such a stream
    /// may make no more calls.
    ///
    /// **CUDA invalidates every capture that is running in the context**, which is why the pool does not wait so by
    /// itself. The call is refused with [`Capturing`](crate::backend::BackendError::Capturing) only for a capture on a
    /// stream that a pool has been given or that is registered, or on the calling thread's own.
    pub fn synchronize_context(&self) -> Result<(), Error> {
        let streams = admin::streams(self.core());
        self.check_for_loss(self.backend().synchronize_context(streams.iter().map(|it| &*it.queue)))
    }

    /// # Safety
    ///
    /// `stream` is as for `alloc_async`, for as long as the result is used.
    #[inline]
    pub(super) unsafe fn raw_state(&self, stream: CUstream) -> Result<RawState<'_>, Error> {
        // SAFETY: the caller gives a stream of this context, and neither destroys it nor changes its capture.
        self.check_for_loss(unsafe { self.backend().raw_state(stream) })
    }

    #[inline]
    fn with_heap_of<T>(
        &self,
        stream: &RawStream<'_>,
        work: impl FnOnce(NamedStream<'_, Cuda>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // SAFETY: a raw stream opens a queue with its own id, and `work` shows that queue to no caller.
        unsafe { self.with_named_stream(stream.id(), || stream.open(), work) }
    }

    /// Runs `work` on the heap of `stream`, once that heap's fences cover the stream's work so far.
    #[inline]
    pub(super) fn after_work_on<T>(
        &self,
        stream: &RawStream<'_>,
        work: impl FnOnce(NamedStream<'_, Cuda>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_heap_of(stream, |heap| {
            self.check_for_loss(stream.precede(heap.stream()))?;
            work(heap)
        })
    }
}
