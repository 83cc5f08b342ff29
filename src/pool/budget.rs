//! Named, nested shares of a pool.

use super::{Error, Pool, core::Core};
use crate::backend::{Backend, Host};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// A share of a pool with a limit of its own: for a model, a tenant or a cache.
///
/// It derefs to a [`Pool`] handle whose buffers count against it, and against the budgets around it,
/// until they are freed, wherever that is.
///
/// ```
/// # use device_buddy::{Pool, backend::Host};
/// # let pool = Pool::builder(Host::new()).build()?;
/// let model = pool.budget("model", 8 << 20);
/// let cache = model.budget("cache", 1 << 20);
/// let _keys = cache.alloc_bytes(1 << 20)?;
/// assert!(cache.alloc_bytes(1).is_err());
/// assert_eq!(model.usage().requested_bytes, 1 << 20);
/// # Ok::<(), device_buddy::Error>(())
/// ```
///
/// A budget caps requested bytes, and reserves none: the limits of budgets may add up to more than
/// the pool's.
pub struct Budget<B: Backend = Host> {
    pool: Pool<B>,
    account: Arc<Account>,
}

/// A budget's figures, with those of the budgets within it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct BudgetUsage {
    /// The most that `requested_bytes` may be.
    pub limit: usize,
    /// Its live buffers.
    pub buffers: usize,
    /// What was asked for them, and for requests that are being served.
    pub requested_bytes: usize,
    /// The most that has been.
    pub peak_requested_bytes: usize,
    /// How often its limit has stood in the way.
    pub refusals: usize,
}

/// Its figures are read and written under the pool's lock.
#[derive(Default)]
pub(super) struct Account {
    /// With those of the budgets around it, as in `model/cache`.
    pub name: Arc<str>,
    parent: Option<Arc<Account>>,
    limit: AtomicUsize,
    buffers: AtomicUsize,
    bytes: AtomicUsize,
    peak: AtomicUsize,
    refusals: AtomicUsize,
}

fn add(counter: &AtomicUsize, change: isize) {
    counter.store(counter.load(Relaxed).wrapping_add_signed(change), Relaxed);
}

impl Account {
    /// It and the budgets around it.
    pub fn outward(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |account| account.parent.as_ref())
    }

    /// Adds `bytes` for a buffer that then has `whole`. Fails with a budget that has no room: one that
    /// could never have it, or else the innermost.
    pub fn charge(self: &Arc<Self>, bytes: usize, whole: usize) -> Result<(), Arc<Self>> {
        let room = |it: &Self| it.limit.load(Relaxed) - it.bytes.load(Relaxed);
        if let Some(full) = self.outward().find(|it| bytes > room(it)) {
            let full = self.outward().find(|it| whole > it.limit.load(Relaxed)).unwrap_or(full);
            add(&full.refusals, 1);
            return Err(Arc::clone(full));
        }
        self.outward().for_each(|it| add(&it.bytes, bytes as isize));
        Ok(())
    }

    pub fn refund(self: &Arc<Self>, bytes: usize) {
        self.outward().for_each(|it| add(&it.bytes, -(bytes as isize)));
    }

    /// Also notes the peak, which a request that has failed should not raise.
    pub fn count_buffer(self: &Arc<Self>, change: isize) {
        for it in self.outward() {
            add(&it.buffers, change);
            it.peak.store(it.peak.load(Relaxed).max(it.bytes.load(Relaxed)), Relaxed);
        }
    }

    pub fn usage(&self) -> BudgetUsage {
        BudgetUsage {
            limit: self.limit.load(Relaxed),
            buffers: self.buffers.load(Relaxed),
            requested_bytes: self.bytes.load(Relaxed),
            peak_requested_bytes: self.peak.load(Relaxed),
            refusals: self.refusals.load(Relaxed),
        }
    }
}

impl Drop for Account {
    /// Not by recursion, however deep budgets are nested.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut account) = next.and_then(Arc::into_inner) {
            next = account.parent.take();
        }
    }
}

/// Bytes that are paid back on drop, unless they are kept.
pub(super) struct Charge<'a, B: Backend>(&'a Core<B>, Option<&'a Arc<Account>>, usize);

impl<B: Backend> Charge<'_, B> {
    pub fn keep(mut self) {
        self.1 = None;
    }
}

impl<B: Backend> Drop for Charge<'_, B> {
    fn drop(&mut self) {
        if let Self(core, Some(budget), bytes) = *self {
            let _state = core.state.lock();
            budget.refund(bytes);
        }
    }
}

impl<B: Backend> Core<B> {
    pub fn charge<'a>(
        &'a self,
        budget: Option<&'a Arc<Account>>,
        bytes: usize,
    ) -> Result<Charge<'a, B>, Error> {
        if let Some(budget) = budget {
            let state = self.state.lock();
            let charged = budget.charge(bytes, bytes);
            drop(state);
            charged.map_err(|full| self.over_budget(&full, bytes, bytes))?;
        }
        Ok(Charge(self, budget, bytes))
    }
}

impl<B: Backend> Pool<B> {
    /// A new budget of `limit` bytes, within this handle's own if it has one.
    #[must_use = "only what is allocated through the budget counts against it"]
    pub fn budget(&self, name: &str, limit: usize) -> Budget<B> {
        let mut account = Account::default();
        account.parent = self.budget_account().cloned();
        account.name = match &account.parent {
            Some(parent) => format!("{}/{name}", parent.name).into(),
            None => name.into(),
        };
        account.limit = limit.into();
        let account = Arc::new(account);
        // A plan's region is charged elsewhere.
        let pool = self.unplanned().with_terms(|terms| terms.budget = Some(Arc::clone(&account)));
        Budget { pool, account }
    }
}

impl<B: Backend> Budget<B> {
    /// Its name after those of the budgets around it, as in `model/cache`.
    pub fn name(&self) -> &str {
        &self.account.name
    }

    /// Its figures now. [`stats`](Pool::stats) has those of the whole pool.
    pub fn usage(&self) -> BudgetUsage {
        let _state = self.pool.core().state.lock();
        self.account.usage()
    }

    /// Its own limit, not the pool's.
    pub fn limit(&self) -> usize {
        self.usage().limit
    }

    /// Changes its own limit, not the pool's. One below what it holds is refused with [`Error::LimitTooLow`].
    pub fn set_limit(&self, limit: usize) -> Result<(), Error> {
        let _state = self.pool.core().state.lock();
        match self.account.bytes.load(Relaxed) {
            held if held > limit => return Err(Error::LimitTooLow { limit, held }),
            _ => self.account.limit.store(limit, Relaxed),
        }
        Ok(())
    }
}

impl<B: Backend> std::ops::Deref for Budget<B> {
    type Target = Pool<B>;

    fn deref(&self) -> &Pool<B> {
        &self.pool
    }
}

impl<B: Backend> Clone for Budget<B> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), account: Arc::clone(&self.account) }
    }
}

impl<B: Backend> fmt::Debug for Budget<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").field("name", &self.name()).field("usage", &self.usage()).finish()
    }
}
