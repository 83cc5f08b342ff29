//! A result that arrives exactly once, in the way that its receiver picks.

use super::calls::{call, call_trampolined};
use crate::sync::{Condvar, Mutex};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

#[cfg(not(loom))]
const POLLS: usize = 256;

/// A result that may not be ready yet. Take it by [`wait`](Self::wait), by [`then`](Self::then), or
/// by `.await` in any async runtime. The work goes on if the `Pending` is dropped.
#[must_use = "its result says how the work ended"]
pub struct Pending<T>(Arc<Shared<T>>);

pub struct Promise<T>(Arc<Shared<T>>);

struct Shared<T> {
    slot: Mutex<Slot<T>>,
    arrived: Condvar,
}

enum Slot<T> {
    Empty,
    Blocked,
    Waker(Waker),
    Callback(Box<dyn FnOnce(T) + Send>),
    Ready(T),
}

pub fn promise<T>() -> (Promise<T>, Pending<T>) {
    let shared = Arc::new(Shared { slot: Mutex::new(Slot::Empty), arrived: Condvar::default() });
    (Promise(Arc::clone(&shared)), Pending(shared))
}

impl<T> Promise<T> {
    /// Delivers the result. This never unwinds, whatever the receiver does.
    pub fn fulfil(self, result: T) {
        self.fulfil_deferring_callback(result, ()).into_iter().for_each(|callback| callback());
    }

    /// Delivers the result, but returns the receiver's callback, if there is one, for the caller to
    /// run. It drops `until_seen` just before the receiver can see the result.
    pub fn fulfil_deferring_callback<G>(self, result: T, until_seen: G) -> Option<impl FnOnce()> {
        let mut slot = self.0.slot.lock();
        let receiver = match std::mem::replace(&mut *slot, Slot::Empty) {
            Slot::Callback(callback) => {
                return Some(move || {
                    drop(until_seen);
                    call(|| callback(result));
                });
            }
            receiver => receiver,
        };
        drop(until_seen);
        *slot = Slot::Ready(result);
        drop(slot);
        call(|| {
            match receiver {
                Slot::Waker(waker) => waker.wake(),
                Slot::Blocked => self.0.arrived.notify_all(),
                _ => {}
            }
            // With no receiver left, dropping the promise drops the result, which may panic. So it
            // happens inside `call`.
            drop(self);
        });
        None
    }
}

impl<T> Pending<T> {
    pub(in crate::runtime) fn ready(result: T) -> Self {
        let (promise, pending) = promise();
        promise.fulfil(result);
        pending
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        matches!(*self.0.slot.lock(), Slot::Ready(_))
    }

    /// Blocks until the result is there. A function or a callback must not call this, since the
    /// result may need the very thread that it runs on.
    pub fn wait(self) -> T {
        // Poll first, because a short run ends sooner than a sleeping thread wakes.
        #[cfg(not(loom))]
        (0..POLLS).take_while(|_| !self.is_ready()).for_each(|_| std::thread::yield_now());
        let mut slot = self.0.slot.lock();
        loop {
            match std::mem::replace(&mut *slot, Slot::Blocked) {
                Slot::Ready(result) => return result,
                _ => slot = self.0.arrived.wait(slot, None),
            }
        }
    }

    /// Gives the result to `callback`: on a thread of the runtime, or on this one if the result is
    /// already there. Either way a panic in the callback is caught, and logged through `tracing`.
    ///
    /// A callback may ask for the next result, and that one's for the next, with no limit: they are
    /// called one after the other.
    pub fn then(self, callback: impl FnOnce(T) + Send + 'static)
    where
        T: 'static,
    {
        let mut slot = self.0.slot.lock();
        if let Slot::Ready(result) = std::mem::replace(&mut *slot, Slot::Empty) {
            drop(slot);
            return call_trampolined(move || callback(result));
        }
        *slot = Slot::Callback(Box::new(callback));
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let waker = Slot::Waker(context.waker().clone());
        let before = std::mem::replace(&mut *self.0.slot.lock(), waker);
        if let Slot::Ready(result) = before { Poll::Ready(result) } else { Poll::Pending }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_ready", &self.is_ready()).finish()
    }
}
