//! The buffer of one value or constant, which can be bound to any stream with no event.

use super::values_in_flight::{Listed, ValuesInFlight};
use crate::{Error, Pool, SharedBuffer, StreamView, View, ViewMut, backend::Backend};
use std::{marker::PhantomData, sync::Arc};

/// A device buffer whose uses the runtime orders. The runtime starts a node only once the host has
/// seen its inputs' work end, and drops a value once all its uses have ended. So each use follows
/// those that it conflicts with.
pub struct ValueBuffer<B: Backend> {
    /// Declared first, so that the block's next owner is never taken for a value.
    _listed: Option<Listed>,
    bytes: SharedBuffer<u8, B>,
    /// How many bytes from the buffer's start have been written.
    filled: usize,
}

/// The start of a value, borrowed for reading on one stream.
pub struct Readable<'a, B: Backend>(StreamView<B>, PhantomData<&'a ValueBuffer<B>>);

/// The start of a value, borrowed for writing on one stream.
pub struct Writable<'a, B: Backend>(StreamView<B>, PhantomData<&'a mut ValueBuffer<B>>);

impl<B: Backend> ValueBuffer<B> {
    #[track_caller]
    pub fn new(pool: &Pool<B>, size: usize) -> Result<Self, Error> {
        // SAFETY: no byte past `filled` is read, and on the host no slice is made over it.
        let bytes = unsafe { pool.alloc_bytes(size)?.assume_init() }.into_shared();
        Ok(Self { _listed: None, bytes, filled: 0 })
    }

    /// Buffers of these sizes that lie in one block, which is freed with the last of them.
    #[track_caller]
    pub fn in_one_block(pool: &Pool<B>, sizes: &[usize]) -> Result<Vec<Self>, Error> {
        let padded = |size: usize| size.max(1).next_multiple_of(pool.alignment());
        let (whole, mut end) = (Self::new(pool, sizes.iter().copied().map(padded).sum())?, 0);
        let part = |&size| {
            let start = end;
            end += padded(size);
            Ok(Self { _listed: None, bytes: whole.bytes.share(start..start + size)?, filled: 0 })
        };
        sizes.iter().map(part).collect()
    }

    /// The same buffer, listed among `values` for as long as it lasts.
    pub fn listed_in(self, values: &Arc<ValuesInFlight>) -> Self {
        let address = self.bytes.extent.address;
        Self { _listed: (!self.bytes.is_empty()).then(|| values.list(address)), ..self }
    }

    /// The buffer's first `len` bytes, bound to the stream that it was allocated for.
    pub fn view(&self, len: usize) -> View<'_, u8, B> {
        assert!(len <= self.filled, "a value is written before it is read");
        self.bytes.view(..len).expect("what is filled lies within it")
    }

    /// The buffer's first `len` bytes, bound to the stream of `pool`.
    pub fn read_on(&self, pool: &Pool<B>, len: usize) -> Result<Readable<'_, B>, Error> {
        assert!(len <= self.filled, "a value is written before it is read");
        Ok(Readable(self.bind(pool, len)?, PhantomData))
    }

    fn bind(&self, pool: &Pool<B>, len: usize) -> Result<StreamView<B>, Error> {
        // SAFETY: the runtime's streams are its own, and it orders every use of a value and keeps
        // the buffer until that work has ended; see `ValueBuffer`.
        unsafe { StreamView::unordered(self.bytes.share(..len)?, pool) }
    }

    /// Borrows the buffer's first `len` bytes for writing. Those that have never been written are
    /// zeros.
    pub fn write_on(&mut self, pool: &Pool<B>, len: usize) -> Result<Writable<'_, B>, Error> {
        let mut writable = self.bind_for_writing(pool, len)?;
        writable.view().view_mut(self.filled.min(len)..)?.set_zero()?;
        self.filled = self.filled.max(len);
        Ok(writable)
    }

    /// Has `fill` write the buffer's first `len` bytes, which may be uninitialised. `fill` must
    /// write all of its view if it succeeds, and must neither read the view nor make a slice over
    /// it.
    pub fn fill_on(
        &mut self,
        pool: &Pool<B>,
        len: usize,
        fill: impl FnOnce(ViewMut<'_, u8, B>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        fill(self.bind_for_writing(pool, len)?.view())?;
        self.filled = self.filled.max(len);
        Ok(())
    }

    fn bind_for_writing<'a>(
        &mut self,
        pool: &Pool<B>,
        len: usize,
    ) -> Result<Writable<'a, B>, Error> {
        // The block's earlier owners, and checked mode, have queued work on the stream that the
        // block was allocated for.
        if self.filled == 0 {
            self.bytes.as_view().order_before(pool)?;
        }
        Ok(Writable(self.bind(pool, len)?, PhantomData))
    }
}

impl<B: Backend> Readable<'_, B> {
    pub fn view(&self) -> View<'_, u8, B> {
        self.0.view()
    }
}

impl<B: Backend> Writable<'_, B> {
    pub fn view(&mut self) -> ViewMut<'_, u8, B> {
        // SAFETY: no other view of the bytes exists, since this wrapper and the value that it came
        // from are both borrowed exclusively.
        unsafe { self.0.view().assume_exclusive() }
    }
}
