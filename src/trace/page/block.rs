//! One allocation.

use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Block {
    /// The event that allocated it, which no other block shares.
    pub born: u64,
    pub address: u64,
    pub size: u64,
    pub origin: Option<Arc<str>>,
}
