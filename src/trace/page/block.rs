//! One allocation.

use crate::trace::step::Origin;

#[derive(Clone, Debug)]
pub struct Block {
    /// The event that allocated it. Only the blocks from before the recording share one.
    pub born: u64,
    /// `None` if the pool had run out of memory by then.
    pub address: Option<u64>,
    pub size: u64,
    pub origin: Origin,
}
