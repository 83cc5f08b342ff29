//! Who has a device's memory, and the line of those who wait for it.

use super::{AnyParcel, Place};
use crate::{Error, runtime::RuntimeError, sync::Mutex};
use std::{collections::VecDeque, sync::Arc};

pub(super) struct Ledger {
    limit: usize,
    alignment: usize,
    /// What a block may take beyond its bytes, once those are rounded up.
    overhead: usize,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    /// What networks hold until they are evicted.
    resident: usize,
    /// What runs hold, and networks while they are added. It comes back without anybody's help.
    lent: usize,
    /// For each network, the most that a run of one of its functions needs.
    run_sizes: Vec<usize>,
    line: VecDeque<Arc<dyn Claim>>,
}

/// A run or a network that wants memory.
pub trait Claim: Send + Sync {
    /// `headroom` is what has to stay free for a run of any function that the device has.
    fn needed(&self, place: &Place, headroom: usize) -> usize;

    /// Takes all that it needs, or nothing. The ledger is locked.
    fn take(&self, place: &Place, needed: usize) -> Result<(), Error>;

    /// It has left the line, with its memory or without. No lock is held.
    fn proceed(self: Arc<Self>, place: &Place, outcome: Result<(), RuntimeError>);
}

pub enum Verdict {
    Granted,
    InLine,
}

impl Ledger {
    pub fn new(limit: usize, alignment: usize, overhead: usize) -> Self {
        Self { limit, alignment, overhead, accounts: Mutex::default() }
    }

    pub fn available(&self) -> usize {
        let accounts = self.accounts.lock();
        let taken = accounts.resident.saturating_add(accounts.lent.max(accounts.headroom()));
        self.limit.saturating_sub(taken)
    }
}

impl Accounts {
    fn headroom(&self) -> usize {
        self.run_sizes.iter().copied().max().unwrap_or(0)
    }
}

impl Place {
    /// What the ledger counts for a buffer of `size` bytes.
    pub fn footprint(&self, size: usize) -> usize {
        let Ledger { alignment, overhead, .. } = self.ledger;
        match size {
            0 => 0,
            _ => size.div_ceil(alignment).saturating_mul(alignment).saturating_add(overhead),
        }
    }

    pub fn alloc(&self, size: usize) -> Result<Box<dyn AnyParcel>, Error> {
        self.memory.alloc(size)
    }

    /// Fails if the claim could not be met even with no run in flight.
    pub fn check_fit(&self, claim: &dyn Claim) -> Result<(), RuntimeError> {
        self.needed_by(claim, &self.ledger.accounts.lock()).map(drop)
    }

    fn needed_by(&self, claim: &dyn Claim, accounts: &Accounts) -> Result<usize, RuntimeError> {
        let needed = claim.needed(self, accounts.headroom());
        match self.ledger.limit.saturating_sub(accounts.resident) {
            capacity if needed <= capacity => Ok(needed),
            capacity => {
                Err(RuntimeError::DoesNotFit { device: self.name.clone(), needed, capacity })
            }
        }
    }

    /// Whether the claim has its memory now. If not, it can have it once some that is lent is back.
    fn try_grant(&self, claim: &dyn Claim, accounts: &mut Accounts) -> Result<bool, RuntimeError> {
        self.check_health()?;
        let needed = self.needed_by(claim, accounts)?;
        if accounts.lent > self.ledger.limit.saturating_sub(accounts.resident) - needed {
            return Ok(false);
        }
        // The pool has the last word, since its free bytes may lie in pieces.
        match claim.take(self, needed) {
            Ok(()) => accounts.lent += needed,
            Err(Error::OutOfMemory(_)) if accounts.lent > 0 => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }

    /// Claims are met in the order in which they come. One that has to wait asks `may_wait` first.
    pub fn claim(
        &self,
        claim: Arc<dyn Claim>,
        may_wait: impl FnOnce() -> bool,
    ) -> Result<Verdict, RuntimeError> {
        let mut accounts = self.ledger.accounts.lock();
        match accounts.line.is_empty().then(|| self.try_grant(&*claim, &mut accounts)) {
            Some(Ok(true)) => Ok(Verdict::Granted),
            Some(Err(error)) => {
                drop(accounts);
                Err(self.judge(error))
            }
            _ if may_wait() => {
                accounts.line.push_back(claim);
                Ok(Verdict::InLine)
            }
            _ => Err(RuntimeError::QueueFull),
        }
    }

    /// Takes back lent bytes that have been freed.
    pub fn repay(&self, bytes: usize) {
        self.settle(|accounts| accounts.lent -= bytes);
    }

    /// The same for a network that has been added, and holds `resident` bytes from now on.
    pub(super) fn move_in(&self, bytes: usize, resident: usize, run_size: usize) {
        self.settle(|accounts| {
            accounts.lent -= bytes;
            accounts.resident += resident;
            accounts.run_sizes.push(run_size);
        });
    }

    pub(super) fn move_out(&self, resident: usize, run_size: usize) {
        self.settle(|accounts| {
            accounts.resident -= resident;
            let at = accounts.run_sizes.iter().position(|&size| size == run_size);
            at.map(|at| accounts.run_sizes.swap_remove(at));
        });
    }

    /// Changes the accounts, and serves the line as far as they then allow.
    fn settle(&self, change: impl FnOnce(&mut Accounts)) {
        let mut accounts = self.ledger.accounts.lock();
        change(&mut accounts);
        while let Some(first) = accounts.line.pop_front() {
            let outcome = self.try_grant(&*first, &mut accounts);
            if matches!(outcome, Ok(false)) {
                return accounts.line.push_front(first);
            }
            drop(accounts);
            first.proceed(self, outcome.map(drop).map_err(|error| self.judge(error)));
            accounts = self.ledger.accounts.lock();
        }
    }
}
