//! How slots, arguments and inner operators are named.

use hashbrown::HashMap;
use std::fmt;

/// Names a slot, an argument or an inner operator: `"tiles"`, or `("input", 3)` for one of many.
///
/// Each operator has ids of its own, so those of nested operators never clash.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id {
    name: &'static str,
    index: Option<usize>,
}

pub(super) type IdMap<T> = HashMap<Id, T, ahash::RandomState>;

impl From<&'static str> for Id {
    fn from(name: &'static str) -> Self {
        Self { name, index: None }
    }
}

impl From<(&'static str, usize)> for Id {
    fn from((name, index): (&'static str, usize)) -> Self {
        Self { name, index: Some(index) }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.index.map_or(Ok(()), |index| write!(f, "[{index}]"))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id({self})")
    }
}
