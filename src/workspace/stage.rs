//! The step that a pack or a lease is in, and what it has handed out in that step.

use super::{Refusal, layout::Placed};
use std::cell::RefCell;

/// Up to this many slots and arguments need no heap.
const INLINE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// Views borrow the stage's owner, so none is left when that is borrowed exclusively. That is the one
/// moment when loans end, which is why views need no guards.
#[derive(Debug)]
pub(super) struct Stage {
    step: usize,
    loans: RefCell<Loans>,
}

#[derive(Debug)]
struct Loans {
    first: [Option<Access>; INLINE],
    rest: Vec<Option<Access>>,
}

impl Stage {
    pub fn new() -> Self {
        Self { step: 0, loans: RefCell::new(Loans { first: [None; INLINE], rest: Vec::new() }) }
    }

    pub fn step(&self) -> usize {
        self.step
    }

    pub fn end_loans(&mut self) {
        let loans = self.loans.get_mut();
        loans.first = [None; INLINE];
        loans.rest.clear();
    }

    pub fn next_step(&mut self) {
        self.end_loans();
        self.step = self.step.saturating_add(1);
    }

    pub fn is_live(&self, temporary: &Placed) -> bool {
        temporary.steps.contains(&self.step)
    }

    /// Notes a loan, unless it or an earlier one of the same index is writable.
    pub fn lend(&self, index: usize, access: Access) -> Result<(), Refusal> {
        let Loans { first, rest } = &mut *self.loans.borrow_mut();
        let loan = first.get_mut(index).unwrap_or_else(|| {
            rest.resize(rest.len().max(index - INLINE + 1), None);
            &mut rest[index - INLINE]
        });
        match (*loan, access) {
            (None, _) | (Some(Access::Read), Access::Read) => *loan = Some(access),
            _ => return Err(Refusal::Borrowed),
        }
        Ok(())
    }
}
