//! What a handle adds to its allocations: a label, a budget, patience, chunks to avoid, or checks.

use super::{
    Error, Pool, allocation::Allocation, apart::ChunkId, budget::Account, core::Request,
    notes::Note, state::Grant, steps::Watch,
};
use crate::{arena::MAX_REQUEST, backend::Backend, block::Site};
use std::{mem::ManuallyDrop, sync::Arc, time::Duration};

#[derive(Clone, Default)]
pub(super) struct Terms {
    pub label: Option<Arc<str>>,
    pub budget: Option<Arc<Account>>,
    pub patience: Option<Duration>,
    pub apart: Vec<ChunkId>,
}

impl<B: Backend> Pool<B> {
    pub(super) fn with_terms(&self, change: impl FnOnce(&mut Terms)) -> Self {
        let mut terms = self.terms.as_deref().cloned().unwrap_or_default();
        change(&mut terms);
        Self { terms: Some(Arc::new(terms)), ..self.clone() }
    }

    /// The same pool, giving its buffers a label for reports.
    #[must_use = "this handle is unchanged"]
    pub fn labelled(&self, label: impl Into<Arc<str>>) -> Self {
        self.with_terms(|terms| terms.label = Some(label.into()))
    }

    /// The same pool, waiting up to `timeout` for other threads to free memory before it gives
    /// [`Error::OutOfMemory`]. A request that could never fit fails at once.
    ///
    /// It looks again at least every millisecond. Waiting requests are served in no particular order.
    #[must_use = "this handle is unchanged"]
    pub fn waiting(&self, timeout: Duration) -> Self {
        self.with_terms(|terms| terms.patience = Some(timeout))
    }

    pub(super) fn budget_account(&self) -> Option<&Arc<Account>> {
        self.terms.as_ref()?.budget.as_ref()
    }

    pub(super) fn new_note(&self, address: usize, bytes: usize, site: Site) -> Note<B> {
        let label = self.terms.as_ref().and_then(|terms| terms.label.clone());
        let budget = self.budget_account().cloned();
        Note { label, site, address, bytes, budget, guarded: None, watched: None }
    }

    /// Every way to a block but the quick one.
    #[cold]
    #[inline(never)]
    pub(super) fn grant_slowly(
        &self,
        (len, element_size): (usize, usize),
        align: usize,
        site: Site,
    ) -> Result<Grant<B>, Error> {
        let request = match len.checked_mul(element_size) {
            Some(size @ 1..=MAX_REQUEST) => Request { size, align, site },
            Some(0) => return Ok(Allocation::empty(&self.lane, align)),
            _ => return Err(Error::TooLarge { len, element_size }),
        };
        let core = self.core();
        let is_noted = self.terms.as_ref().is_some_and(|terms| {
            terms.label.is_some() || terms.budget.is_some() || core.config.checks.are_any_on()
        });
        let watch = self.watch();
        if is_noted || watch.is_some() {
            self.persist(site, || self.grant_noted(request, watch.as_ref()))
        } else {
            self.persist(site, || self.grant_plainly(request))
        }
    }

    fn grant_plainly(&self, request: Request) -> Result<Grant<B>, Error> {
        match self.terms.as_ref().map_or(&[][..], |terms| &terms.apart) {
            [] => self.core().alloc(&self.lane, request),
            apart => self.core().serve_apart(&self.lane, request, apart),
        }
    }

    fn grant_noted(&self, request: Request, watch: Option<&Watch>) -> Result<Grant<B>, Error> {
        let core = self.core();
        let (front, padded) = core.with_red_zones(request)?;
        let charge = core.charge(self.budget_account(), request.size)?;
        let granted = self.grant_plainly(padded).map_err(|mut error| {
            if let Error::OutOfMemory(report) = &mut error {
                report.requested = request.size;
            }
            error
        });
        let (mut block, start) = Allocation::of(granted?);
        let mut note = self.new_note(start + front, request.size, request.site);
        note.guarded = core.arm(&block, start + front, request.size)?;
        note.watched = watch.and_then(|watch| watch.start(request));
        block.annotate(note)?;
        charge.keep();
        core.observe_allocation(&block);
        Ok(ManuallyDrop::new(block).to_grant(start + front))
    }
}
