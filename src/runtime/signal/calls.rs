//! Calling users' code, which may call back into the runtime.

use crate::{
    runtime::{RuntimeError, error::contain_callback},
    sync::local,
};
use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
};

type Callback = Box<dyn FnOnce()>;

local! {
    static IS_NEEDED: Cell<bool> = Cell::new(false);
}

local! {
    /// `Some` while this thread is in [`call_in_turn`].
    static BACKLOG: RefCell<Option<VecDeque<Callback>>> = RefCell::new(None);
}

/// Fails on a thread that what it would wait for may need.
pub fn may_block() -> Result<(), RuntimeError> {
    match IS_NEEDED.try_with(Cell::get) {
        Ok(true) => Err(RuntimeError::WouldDeadlock),
        _ => Ok(()),
    }
}

/// Runs `work`, in which [`may_block`] fails. Never unwinds.
pub fn call(work: impl FnOnce()) {
    let before = IS_NEEDED.try_with(|is_needed| is_needed.replace(true));
    contain_callback(work);
    _ = before.map(|before| IS_NEEDED.with(|is_needed| is_needed.set(before)));
}

/// The same, but within another such call it only lines `work` up behind that one. So callbacks that
/// each ask for the next result can go on for ever on one stack.
pub fn call_in_turn(work: impl FnOnce() + 'static) {
    match BACKLOG.try_with(|backlog| backlog.borrow().is_some()) {
        Ok(true) => {
            BACKLOG.with(|it| it.borrow_mut().get_or_insert_default().push_back(Box::new(work)))
        }
        Ok(false) => BACKLOG.with(|backlog| {
            backlog.replace(Some(VecDeque::new()));
            call(work);
            std::iter::from_fn(|| backlog.borrow_mut().as_mut()?.pop_front()).for_each(call);
            backlog.take();
        }),
        Err(_) => call(work),
    }
}
