//! A device's pool and streams, and the traits that reach them with the backend type erased.

use super::{
    Device, transfer::Source, value_buffer::ValueBuffer, values_in_flight::ValuesInFlight,
};
use crate::{Error, Pool, backend::BackendError};
use std::{any::Any, cell::Cell, ops::Range, sync::Arc};

pub struct Hardware<B: Device> {
    /// The handle for all allocations and frees. They use one stream, so that they share one set of
    /// free blocks.
    pub pool: Pool<B>,
    /// A handle like `pool`, labelled for the values of runs.
    values: Pool<B>,
    in_flight: Arc<ValuesInFlight>,
    /// One set of streams for each runner.
    pub(super) streams: Vec<Streams<B>>,
}

/// A runner's streams. Copies have their own, so that one run's copies overlap the next run's
/// compute.
pub(super) struct Streams<B: Device> {
    pub upload: Pool<B>,
    pub compute: Pool<B>,
    pub download: Pool<B>,
}

impl<B: Device> Hardware<B> {
    pub fn new(pool: &Pool<B>, runners: usize) -> Result<Self, Error> {
        let stream = || pool.on_stream(pool.backend().new_stream()?);
        let streams =
            |_| Ok(Streams { upload: stream()?, compute: stream()?, download: stream()? });
        let streams = (0..runners).map(streams).collect::<Result<_, Error>>()?;
        let pool = stream()?;
        Ok(Self {
            values: pool.labelled("values of runs"),
            in_flight: Arc::default(),
            pool,
            streams,
        })
    }
}

/// Makes later work on `later` follow the work so far on `earlier`.
pub(super) fn follow<B: Device>(later: &Pool<B>, earlier: &Pool<B>) -> Result<(), Error> {
    let backend = later.backend();
    let end = later.check_for_loss(backend.fence(earlier.home_stream()))?;
    end.map_or(Ok(()), |end| later.check_for_loss(backend.follow(later.home_stream(), &end)))
}

pub(super) trait Memory: Send + Sync {
    /// The values of a run. One that `is_alone` gets them in one block if it has to.
    fn alloc(&self, sizes: &[usize], is_alone: bool) -> Result<Vec<Box<dyn AnyBuffer>>, Error>;
    /// The largest block that fits under `limit` once the values of runs have been freed, and the bytes that stay.
    fn room_for_values(&self, limit: usize) -> (usize, usize);
    /// What the pool could still grow by.
    fn unreserved(&self, limit: usize) -> usize;
    fn trim(&self) -> Result<usize, Error>;
    fn loss(&self) -> Option<BackendError>;
}

impl<B: Device> Memory for Hardware<B> {
    fn alloc(&self, sizes: &[usize], is_alone: bool) -> Result<Vec<Box<dyn AnyBuffer>>, Error> {
        let each = sizes.iter().map(|&size| ValueBuffer::new(&self.values, size));
        let buffers = match each.collect() {
            Err(Error::OutOfMemory(_)) if is_alone => {
                ValueBuffer::in_one_block(&self.values, sizes)
            }
            outcome => outcome,
        }?;
        Ok(buffers.into_iter().map(|it| Box::new(it.listed_in(&self.in_flight)) as _).collect())
    }

    fn room_for_values(&self, limit: usize) -> (usize, usize) {
        let (is_other, kept) = (self.in_flight.others(), Cell::new(0));
        let is_kept = |block: Range<usize>| {
            let stays = is_other(block.clone());
            if stays {
                kept.set(kept.get() + block.len());
            }
            stays
        };
        (self.pool.room_beside(limit, is_kept), kept.get())
    }

    fn unreserved(&self, limit: usize) -> usize {
        let unit = self.pool.growth_unit();
        limit.saturating_sub(self.pool.reserved_bytes()) / unit * unit
    }

    fn trim(&self) -> Result<usize, Error> {
        self.pool.trim()
    }

    fn loss(&self) -> Option<BackendError> {
        self.pool.device_loss()
    }
}

pub trait AnyBuffer: Any + Send + Sync {
    fn source(&self, len: usize) -> Source<'_>;
}

impl<B: Device> AnyBuffer for ValueBuffer<B> {
    fn source(&self, len: usize) -> Source<'_> {
        B::source(self.view(len))
    }
}
