//! Live buffers, added up by label and call site.

use super::Bytes;
use crate::{
    backend::Backend,
    block::{BlockState, Site, Store},
    pool::{Pool, budget::Account, state::State},
};
use hashbrown::HashMap;
use std::{cmp::Reverse, fmt, panic::Location, sync::Arc};

/// The live buffers that have one label, call site and budget.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// Their label.
    pub label: Option<Arc<str>>,
    /// Where they were allocated. For CPU memory that is known only of buffers with a label or a
    /// budget, or with [`call_sites`](crate::PoolBuilder::call_sites) on.
    pub site: Option<&'static Location<'static>>,
    /// The name of their budget.
    pub budget: Option<Arc<str>>,
    /// How many there are.
    pub buffers: usize,
    /// What was asked for them.
    pub bytes: usize,
}

/// What is live in a pool; see [`Pool::leak_report`]. It prints a line for each holding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// The largest first.
    pub holdings: Vec<Holding>,
}

impl<B: Backend> Pool<B> {
    /// Lists what is still live, raw blocks and those that graphs keep included. Other threads wait
    /// while this walks.
    pub fn leak_report(&self) -> LeakReport {
        LeakReport { holdings: self.core().state.lock().frozen(|state, _| state.holdings(None)) }
    }
}

impl<B: Backend> State<B> {
    /// Of the whole pool, or of one budget. The thread caches are frozen.
    pub(super) fn holdings(&self, within: Option<&Arc<Account>>) -> Vec<Holding> {
        type Key<'a> = (Option<&'a Arc<str>>, Option<Site>, Option<&'a Arc<str>>);
        let mut sums = HashMap::<Key<'_>, (usize, usize), ahash::RandomState>::default();
        for (id, body) in self.heap.held_blocks() {
            let note = self.notes.get(&id).filter(|_| body.tag.is_noted());
            let budget = note.and_then(|note| note.budget.as_ref());
            let is_within = within.is_none_or(|outer| {
                budget.is_some_and(|it| it.outward().any(|it| Arc::ptr_eq(it, outer)))
            });
            let is_freed = matches!(
                body.tag.state(),
                BlockState::Cached | BlockState::Fenced | BlockState::Poisoned
            );
            if is_within && !is_freed {
                let site = note.map(|note| note.site).or_else(|| self.heap.store().get(id).site());
                let label = note.and_then(|note| note.label.as_ref());
                let sum = sums.entry((label, site, budget.map(|it| &it.name))).or_default();
                *sum = (sum.0 + 1, sum.1 + note.map_or(body.requested, |note| note.bytes));
            }
        }
        let holding = |((label, site, budget), (buffers, bytes)): (Key<'_>, _)| Holding {
            label: label.cloned(),
            site,
            budget: budget.cloned(),
            buffers,
            bytes,
        };
        let mut holdings: Vec<_> = sums.into_iter().map(holding).collect();
        holdings.sort_by_cached_key(|it| {
            (Reverse(it.bytes), it.label.clone(), it.site, it.budget.clone())
        });
        holdings
    }
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.buffers == 1 { "" } else { "s" };
        write!(f, "{} in {} buffer{plural}", Bytes(self.bytes), self.buffers)?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        if let Some(budget) = &self.budget {
            write!(f, " of budget {budget:?}")?;
        }
        match self.site {
            Some(site) => write!(f, " from {site}"),
            None => f.write_str(" (DEVICE_BUDDY_CHECK=sites tells from where)"),
        }
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.holdings.is_empty() {
            return f.write_str("nothing is live");
        }
        write!(f, "{} still live:", Bytes(self.holdings.iter().map(|it| it.bytes).sum()))?;
        self.holdings.iter().try_for_each(|holding| write!(f, "\n  {holding}"))
    }
}
