//! What the pool knows of a block beyond its descriptor. Only blocks that need it have a note, so the
//! rest pay nothing.

use super::{
    Error,
    allocation::Allocation,
    budget::Account,
    checked::Guarded,
    core::Core,
    observer::{PoolEvent, unique_address},
    state::IdOf,
    steps::Watched,
};
use crate::{backend::Backend, block::Site};
use hashbrown::HashMap;
use std::sync::Arc;

pub(super) type Notes<B> = HashMap<IdOf<B>, Note<B>, ahash::RandomState>;

pub(super) struct Note<B: Backend> {
    pub label: Option<Arc<str>>,
    pub site: Site,
    /// The buffer's. It is 0 in a note that `set_label` made, as happens only in a pool with no observer.
    pub address: usize,
    /// What the user asked for, and what `budget` is charged.
    pub bytes: usize,
    pub budget: Option<Arc<Account>>,
    pub guarded: Option<Guarded<B>>,
    pub watched: Option<Watched>,
}

impl<B: Backend> Allocation<B> {
    /// Gives a block that has no note one, whose bytes its budget has been charged.
    #[inline]
    pub(super) fn annotate(&mut self, note: Note<B>) -> Result<(), Error> {
        let (id, tag) = (self.block.id, self.block.tag);
        let mut state = self.home().pool.core().state.lock();
        state.heap.retag(id, tag, tag.noted())?;
        note.budget.as_ref().inspect(|budget| budget.count_buffer(1));
        state.notes.insert(id, note);
        drop(state);
        self.block.tag = tag.noted();
        Ok(())
    }

    /// `site` stands in for where the block was asked for, if that is not known.
    pub(crate) fn set_label(&mut self, label: Arc<str>, site: Site) -> Result<(), Error> {
        if !self.has_block() {
            return Ok(());
        }
        if self.block.tag.is_planned() {
            self.label_planned(&label);
            return Ok(());
        }
        let core = self.home().pool.core();
        let mut state = core.state.lock();
        if let Some(note) = state.notes.get_mut(&self.block.id) {
            note.label = Some(Arc::clone(&label));
            let address = unique_address::<B>(self.block.tag, note.address);
            drop(state);
            core.observe(|| PoolEvent::Labelled { address, label: &label });
            return Ok(());
        }
        drop(state);
        // SAFETY: the block is live.
        let record = unsafe { self.block.record() };
        let (site, bytes) = (record.site().unwrap_or(site), record.unverified_requested());
        self.annotate(Note {
            label: Some(label),
            address: 0,
            site,
            bytes,
            budget: None,
            guarded: None,
            watched: None,
        })
    }
}

impl<B: Backend> Core<B> {
    /// Takes the note of a block that is being freed, and pays its budget back.
    #[inline]
    pub fn take_note(&self, id: IdOf<B>) -> Option<Note<B>> {
        // Whoever inspects live blocks finds them by their notes.
        let _inspection = self.config.checks.reads_memory().then(|| self.quarantine.lock());
        let mut state = self.state.lock();
        let note = state.notes.remove(&id)?;
        if let Some(budget) = &note.budget {
            budget.refund(note.bytes);
            budget.count_buffer(-1);
        }
        drop(state);
        note.watched.as_ref().inspect(|watched| watched.end());
        Some(note)
    }

    /// The same for a checked block that is known only by its buffer's address.
    pub fn take_note_at(&self, address: usize) -> Option<Note<B>> {
        let is_there =
            |note: &Note<B>| note.guarded.as_ref().is_some_and(|it| it.0.address == address);
        let id = self.state.lock().notes.iter().find(|(_, note)| is_there(note)).map(|(&id, _)| id);
        self.take_note(id?)
    }

    /// Changes what a growable block is charged, unless its budget refuses.
    pub fn recharge(&self, block: &Allocation<B>, bytes: usize) -> Result<(), Error> {
        let mut state = self.state.lock();
        let Some(note) = state.notes.get_mut(&block.block.id) else { return Ok(()) };
        if let Some(budget) = &note.budget {
            let more = bytes.saturating_sub(note.bytes);
            if let Err(full) = budget.charge(more, bytes) {
                drop(state);
                return Err(self.over_budget(&full, more, bytes));
            }
            budget.refund(note.bytes.saturating_sub(bytes));
        }
        note.bytes = bytes;
        Ok(())
    }

    /// Lets the budget's peak see a higher charge, once the block has really grown.
    pub fn confirm_charge(&self, block: &Allocation<B>) {
        let state = self.state.lock();
        let budget = state.notes.get(&block.block.id).and_then(|note| note.budget.as_ref());
        budget.inspect(|budget| budget.count_buffer(0));
    }
}
