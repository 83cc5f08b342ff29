//! Labels that a buffer got after its row of a log was written.
//!
//! RMM's format has no row for a label, so a recording has a marked free, and then the same allocation
//! with the new label. Any reader gets the right live bytes from that. This one reads ahead, drops the
//! pair, and gives the label to the first allocation. A pair that comes too late for that stays as it is.

use super::{Action, Event, TraceError};
use std::collections::VecDeque;

/// The `Site` of the free.
pub const MARK: &str = "(set_label)";
const READ_AHEAD: usize = 1 << 14;

type Item = Result<Event, TraceError>;

#[derive(Default)]
pub struct Relabels {
    ahead: VecDeque<Item>,
}

impl Relabels {
    /// `read` goes on giving `None` once it has ended.
    pub fn next(&mut self, mut read: impl FnMut() -> Option<Item>) -> Option<Item> {
        while self.ahead.len() < READ_AHEAD
            && let Some(item) = read()
        {
            match &item {
                Ok(event) if self.relabel(event).is_some() => _ = self.ahead.pop_back(),
                _ => self.ahead.push_back(item),
            }
        }
        self.ahead.pop_front()
    }

    /// `Some` if `event` completes a pair, and the first allocation has taken its label.
    fn relabel(&mut self, event: &Event) -> Option<()> {
        let mut earlier = self.ahead.iter_mut().rev().flatten();
        let free = earlier.next().filter(|it| it.origin.as_deref() == Some(MARK))?;
        let is_pair = (free.action, event.action) == (Action::Free, Action::Allocate)
            && free.pointer == event.pointer;
        let first = is_pair.then(|| earlier.find(|it| it.pointer == event.pointer))??;
        (first.action == Action::Allocate).then(|| first.origin.clone_from(&event.origin))
    }
}
