//! Taking turns on a device that holds one function at a time.

use crate::sync::Mutex;
use std::collections::VecDeque;

/// While anything waits, nothing new joins the turn that is running, so every turn ends. The next is
/// that of whatever has waited longest, and takes all that waits with the same key.
pub struct Turnstile<T>(Mutex<Turn<T>>);

struct Turn<T> {
    key: u64,
    in_flight: usize,
    waiting: VecDeque<(u64, Vec<T>)>,
}

impl<T> Turnstile<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Turn { key: 0, in_flight: 0, waiting: VecDeque::new() }))
    }

    /// Returns the item if it may start now. Whatever starts has to [`leave`](Self::leave).
    pub fn enter(&self, key: u64, item: T) -> Option<T> {
        let mut turn = self.0.lock();
        if turn.in_flight == 0 || (turn.key == key && turn.waiting.is_empty()) {
            turn.key = key;
            turn.in_flight += 1;
            return Some(item);
        }
        match turn.waiting.iter_mut().find(|(other, _)| *other == key) {
            Some((_, items)) => items.push(item),
            None => turn.waiting.push_back((key, vec![item])),
        }
        None
    }

    /// Returns the items that may start now.
    pub fn leave(&self) -> Vec<T> {
        let mut turn = self.0.lock();
        turn.in_flight -= 1;
        let Some((key, items)) = (turn.in_flight == 0).then(|| turn.waiting.pop_front()).flatten()
        else {
            return Vec::new();
        };
        (turn.key, turn.in_flight) = (key, items.len());
        items
    }
}
