//! The buddy system: free bins, split, merge and the invariant walk.
//!
//! It has one owner, no locks and no device. [`Heap`] is the algorithm, over either store;
//! [`Arena`] is its public face.

#![forbid(unsafe_code)]

mod check;
mod chunk;
mod chunks;
mod damage;
mod free_list;
mod gaps;
mod heap;
mod holes;
mod offsets;
mod resize;
mod search;
mod sweep;
#[cfg(test)]
mod tests;
mod transfer;
mod walk;

pub(crate) use check::broken;
pub(crate) use chunk::Chunk;
pub(crate) use free_list::{FreeList, bin_of};
pub(crate) use heap::{Heap, MAX_BLOCKS, MAX_REQUEST, Miss, Placed, block_size};
pub(crate) use holes::{FreeSpan, Tile};
pub use offsets::{Arena, ArenaError, Block};
pub(crate) use search::padding;
