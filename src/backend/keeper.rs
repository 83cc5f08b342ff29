//! Keeping dropped buffers for work that can still be started.

use crate::sync::Mutex;
use std::fmt;

/// Takes over buffers as they are dropped, and frees them when it is dropped itself.
///
/// A fence stands for work that is queued. A captured graph is work that can be queued again and
/// again, so it has one of these instead; see [`Backend::keeper_of`](super::Backend::keeper_of).
#[derive(Default)]
pub struct Keeper(Mutex<Vec<Box<dyn Send>>>);

impl Keeper {
    pub(crate) fn keep(&self, buffer: Box<dyn Send>) {
        self.0.lock().push(buffer);
    }
}

impl fmt::Debug for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Keeper({} buffers)", self.0.lock().len())
    }
}
