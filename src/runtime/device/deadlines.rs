//! The runs that have to be ended at a certain time.

use crate::sync::Mutex;
use std::{collections::BTreeMap, sync::Weak, time::Instant};

/// A run, as the thread that watches the clock sees it.
pub trait Expiring: Send + Sync {
    fn expire(&self);
}

/// A deadline, and the id of its run.
pub type Deadline = (Instant, u64);

#[derive(Default)]
pub struct Deadlines(Mutex<BTreeMap<Deadline, Weak<dyn Expiring>>>);

impl Deadlines {
    /// Says whether this is now the earliest.
    pub fn add(&self, deadline: Deadline, run: Weak<dyn Expiring>) -> bool {
        let mut all = self.0.lock();
        all.insert(deadline, run);
        all.first_key_value().is_some_and(|(first, _)| *first == deadline)
    }

    pub fn remove(&self, deadline: Deadline) {
        self.0.lock().remove(&deadline);
    }

    /// Ends the runs that are due, and returns the next deadline.
    pub fn expire_due(&self) -> Option<Instant> {
        loop {
            let mut all = self.0.lock();
            let first = all.first_entry()?;
            if first.key().0 > Instant::now() {
                return Some(first.key().0);
            }
            let run = first.remove();
            drop(all);
            run.upgrade().inspect(|run| run.expire());
        }
    }
}
