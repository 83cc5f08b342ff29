//! What one thread has added to the holders' totals and to a budget, and not reported yet.
//!
//! Each method that can run without the pool's lock says whether it could do its job. If not, it has
//! changed nothing, and the caller comes to the lock, where the tally is set up for next time.

use super::{
    budget::Credit,
    holders::{HolderId, Holders},
    request::{Account, Request},
};
use hashbrown::HashMap;
use std::{ptr, sync::Arc};

/// The addresses of a request's site and account, and its overhead.
type Key = (usize, usize, usize);

/// A holder, and the account of its key, which is kept so that no other account gets that address.
type Known = (HolderId, Option<Arc<Account>>);

/// In place of a budget's key: the tally does not count for this holder now.
const INACTIVE: usize = 1;

/// A flush costs time for each active holder, so beyond this many it lets go of the idle ones.
const ALWAYS_ACTIVE: usize = 64;

/// A program that makes a pool handle for each request must not pile their keys up.
const KEYS_REMEMBERED: usize = 1024;

/// Its two counts lie apart. Side by side they would be added as one vector, which takes longer.
#[derive(Clone, Copy)]
#[repr(C)]
struct Change {
    /// A thread that only allocates, or only frees, may count billions between two flushes.
    blocks: isize,
    /// The key of the holder's budget, 0 if it has none, or `INACTIVE`.
    budget: usize,
    requested: isize,
}

#[derive(Default)]
pub struct Tally {
    /// The last key that was looked up, and its holder.
    last: (Key, HolderId),
    ids: HashMap<Key, Known, ahash::RandomState>,
    /// Indexed by holder.
    changes: Vec<Change>,
    active: Vec<HolderId>,
    pub credit: Credit,
}

#[inline(always)]
fn key_of(request: Request<'_>) -> Key {
    (
        ptr::from_ref(request.site).addr(),
        request.account.map_or(0, |it| Arc::as_ptr(it).addr()),
        request.overhead,
    )
}

impl Tally {
    /// Counts a new block, and gives its holder. Unless `is_locked`, the budget's peak must tolerate it.
    #[inline(always)]
    pub fn add(&mut self, request: Request<'_>, is_locked: bool) -> Option<HolderId> {
        let key = key_of(request);
        if self.last.0 != key {
            self.last = (key, self.find(key)?);
        }
        let holder = self.last.1;
        let change = self.changes.get_mut(holder as usize)?;
        if change.budget != 0 {
            let may_spend = self.credit.covers(change.budget, request.size)
                && (is_locked || self.credit.tolerates(request.size));
            may_spend.then(|| self.credit.spend(request.size))?;
        }
        change.blocks += 1;
        change.requested += request.size as isize;
        Some(holder)
    }

    #[inline(never)]
    fn find(&self, key: Key) -> Option<HolderId> {
        self.ids.get(&key).map(|&(id, _)| id)
    }

    /// Counts a freed block of `requested` bytes.
    #[inline(always)]
    pub fn remove(&mut self, holder: HolderId, requested: usize) -> bool {
        let Some(change) = self.changes.get_mut(holder as usize) else { return false };
        if change.budget != 0 {
            if change.budget != self.credit.key() {
                return false;
            }
            self.credit.refill(requested);
        }
        change.blocks -= 1;
        change.requested -= requested as isize;
        true
    }

    /// Lets later requests like this one find `holder`.
    pub fn remember(&mut self, request: Request<'_>, holder: HolderId) {
        if self.ids.len() >= KEYS_REMEMBERED {
            self.forget_keys();
        }
        self.ids.entry(key_of(request)).or_insert_with(|| (holder, request.account.cloned()));
    }

    /// Counts for `holder` from now on. `budget` is the key of its budget, or 0. The blocks of a budget have no overhead.
    pub fn activate(&mut self, holder: HolderId, budget: usize) {
        if self.changes.len() <= holder as usize {
            self.changes
                .resize(holder as usize + 1, Change { budget: INACTIVE, blocks: 0, requested: 0 });
        }
        if std::mem::replace(&mut self.changes[holder as usize].budget, budget) == INACTIVE {
            self.active.push(holder);
        }
    }

    /// Adds its changes to the totals.
    pub fn flush(&mut self, holders: &mut Holders) {
        let is_crowded = self.active.len() > ALWAYS_ACTIVE;
        self.active.retain(|&holder| {
            let change = &mut self.changes[holder as usize];
            let moved = (std::mem::take(&mut change.blocks), std::mem::take(&mut change.requested));
            if moved != (0, 0) {
                holders.add(holder, moved.0, moved.1);
            } else if is_crowded {
                change.budget = INACTIVE;
            }
            change.budget != INACTIVE
        });
    }

    /// Flushes, gives its credit back, and forgets every holder.
    pub fn reset(&mut self, holders: &mut Holders) {
        self.flush(holders);
        self.credit.close();
        *self = Self::default();
    }

    fn forget_keys(&mut self) {
        self.ids.clear();
        self.last = Default::default();
    }

    pub fn heap_bytes(&self) -> usize {
        self.ids.allocation_size() + self.changes.capacity() * size_of::<Change>()
    }
}
