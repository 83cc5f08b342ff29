//! What each binding of one scope stands for.

use super::{Binding, ScopeError, chunks::Place};
use crate::buffer::Extent;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) struct Value {
    pub size: usize,
    /// An output has none until its first use, and an empty buffer never has one. It may be larger than `size`.
    pub place: Option<Place>,
    /// Whether the scope may reuse the place once the value is released.
    pub is_owned: bool,
    /// Whether it stands for zeros that no command has written yet.
    pub is_fresh: bool,
}

pub(super) struct Values {
    /// A number that no other scope has.
    scope: u64,
    /// One that has been released is `None`.
    list: Vec<Option<Value>>,
}

impl Values {
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { scope: NEXT_ID.fetch_add(1, Relaxed), list: Vec::new() }
    }

    /// A writable binding for all of a new value.
    pub fn add(&mut self, value: Value) -> Binding {
        let (scope, bytes) = (self.scope, Extent::new(0, value.size));
        self.list.push(Some(value));
        Binding { scope, value: self.list.len() - 1, bytes, is_writable: true }
    }

    fn slot(&mut self, binding: Binding) -> Result<&mut Option<Value>, ScopeError> {
        (binding.scope == self.scope)
            .then(|| &mut self.list[binding.value])
            .ok_or(ScopeError::OtherScope)
    }

    pub fn get(&mut self, binding: Binding) -> Result<&mut Value, ScopeError> {
        self.slot(binding)?.as_mut().ok_or(ScopeError::Released)
    }

    pub fn remove(&mut self, binding: Binding) -> Result<Value, ScopeError> {
        self.slot(binding)?.take().ok_or(ScopeError::Released)
    }

    /// Where the bytes of `binding` are, unless it has none or they have no place yet.
    pub fn place_of(&mut self, binding: Binding) -> Result<Option<Place>, ScopeError> {
        let (whole, Extent { address, len, .. }) = (self.get(binding)?.place, binding.bytes);
        Ok(whole.filter(|_| len > 0).map(|it| Place { start: it.start + address, size: len, ..it }))
    }
}
