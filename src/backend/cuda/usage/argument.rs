//! A buffer's use as a kernel argument, which runs no code after its launch.

use super::{
    Operand,
    order::{Ending, Target},
    streams::Kind,
};
use crate::{
    backend::{
        BackendError,
        cuda::{
            Cuda, capture::Capture, context::Context, marker::Marker, queue, stream::Stream,
            tail::Tail,
        },
    },
    sync::Mutex,
};
use cudarc::driver::{CudaView, sys};
use hashbrown::HashMap;
use std::{ptr, sync::Arc};

/// What an argument can learn of its launch. Only `stream` has to be quick.
pub trait Launch {
    /// The handles of its stream and of that stream's context.
    fn stream(&self) -> (sys::CUstream, sys::CUcontext);
    /// The device's ordinal, if that context is a primary one.
    fn primary_ordinal(&self) -> Option<usize>;
    /// Whether cudarc records the events of its own slices after this launch.
    fn records_events(&self) -> bool;
    /// Whether an earlier argument has made the launch wait for `event`.
    fn waits_for(&self, event: sys::CUevent) -> bool;
}

/// The views of a tail's placeholder that a buffer has passed to launches, by address. A launch points at
/// its view, and may last as long as the buffer is borrowed, so none is removed.
#[derive(Debug, Default)]
pub struct Views(Mutex<HashMap<usize, Arc<CudaView<'static, u8>>, ahash::RandomState>>);

impl Views {
    /// # Safety
    ///
    /// `tail` is the same in each call, and outlives `self`.
    unsafe fn get<'a>(&'a self, tail: &'a Tail, address: usize) -> &'a CudaView<'a, u8> {
        // SAFETY: the tail outlives the map, and so its views. Each view stays in its `Arc` until
        // `self` is dropped.
        unsafe {
            let make = || Arc::new((*ptr::from_ref(tail)).argument(address));
            &*Arc::as_ptr(self.0.lock().entry(address).or_insert_with(make))
        }
    }
}

impl Cuda {
    /// Orders `operand`'s use by a launch. If this gives a view, that is the argument to pass.
    #[inline]
    pub(crate) fn begin_argument<'a>(
        &self,
        operand: &Operand<'a>,
        launch: &impl Launch,
    ) -> Result<Option<&'a CudaView<'a, u8>>, BackendError> {
        let (handle, context) = launch.stream();
        let stream = Stream::new(Context(context), handle).on_this_thread();
        if stream.goes_to_legacy() && operand.needs_no_order(stream) {
            return Ok(None);
        }
        self.order_argument(operand, launch, stream)
    }

    fn order_argument<'a>(
        &self,
        operand: &Operand<'a>,
        launch: &impl Launch,
        stream: Stream,
    ) -> Result<Option<&'a CudaView<'a, u8>>, BackendError> {
        let peer_events;
        let events = if stream.context == self.home.stream.context {
            operand.events
        } else {
            // Nothing could keep any other context alive, and cudarc's own slices fail there too.
            let Some(ordinal) = launch.primary_ordinal() else { return Ok(None) };
            peer_events = self.peers.events_of(stream.context, ordinal)?;
            &peer_events
        };
        let is_lent = stream.was_created() && !operand.is_at_home(stream);
        let records = is_lent && launch.records_events();
        let tail = records.then(|| self.tails.of(stream, events)).transpose()?;
        let on =
            Target { stream, capture: None, events, kind: Some(Kind::Tail), tail: tail.as_ref() };

        // An earlier argument has found the stream outside any capture, and has the tail recorded.
        if on.tail.is_some_and(|tail| launch.waits_for(tail.start.handle)) {
            return operand.order(&on).map(|_| None);
        }
        let ending = stream.context.run(|| {
            let capture = Capture::of(stream)?;
            let tail = on.tail.filter(|_| capture.is_none());
            tail.map_or(Ok(()), |tail| tail.continue_on(stream))?;
            // With no record, only a stream that is sure to outlive the call can be marked later.
            let lasts = || !is_lent || queue::owner_of(stream).strong_count() > 0;
            let kind = if records { Some(Kind::Tail) } else { lasts().then_some(Kind::Stream) };
            operand.order(&Target { capture, kind, tail, ..on })
        })?;
        Ok(match ending {
            Ending::Advance(entry) | Ending::RecordInCapture(entry) => match &*entry.marker {
                // SAFETY: an entry has one marker, and drops its views before it.
                Marker::Tail(tail) => Some(unsafe { entry.views.get(tail, operand.bytes.start) }),
                _ => None,
            },
            Ending::Nothing => None,
            Ending::Synchronize => {
                return Err(BackendError::Other("a launch cannot be marked".into()));
            }
        })
    }
}
