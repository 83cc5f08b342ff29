//! A barrier that counts what is in flight, and can be closed to more.

use super::{Pending, promise};
use crate::sync::Mutex;
use std::sync::Arc;

type Action = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Gate(Mutex<Inside>);

#[derive(Default)]
struct Inside {
    passes: usize,
    is_closed: bool,
    when_empty: Vec<Action>,
}

pub struct Pass(Arc<Gate>);

impl Gate {
    /// `None` once it is closed.
    pub fn enter(self: &Arc<Self>) -> Option<Pass> {
        let mut inside = self.0.lock();
        (!inside.is_closed).then(|| {
            inside.passes += 1;
            Pass(Arc::clone(self))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().passes == 0
    }

    /// Runs `action` once no pass is left: here and now, or in the drop of the last.
    pub fn close(&self, action: impl FnOnce() + Send + 'static) {
        let mut inside = self.0.lock();
        inside.is_closed = true;
        if inside.passes > 0 {
            return inside.when_empty.push(Box::new(action));
        }
        drop(inside);
        action();
    }

    /// Closes it. The result is ready once no pass is left.
    pub fn drain(&self) -> Pending<()> {
        let (promise, pending) = promise();
        self.close(|| promise.keep(()));
        pending
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut inside = self.0.0.lock();
        inside.passes -= 1;
        if inside.passes == 0 {
            let actions = std::mem::take(&mut inside.when_empty);
            drop(inside);
            actions.into_iter().for_each(|action| action());
        }
    }
}
