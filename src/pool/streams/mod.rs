//! Keeping memory that one stream may still use from any other.
//!
//! Each stream has a lane of free blocks, which it reuses with no event. A block changes lanes only
//! behind a fence. One that was also used on other streams waits in a queue before it is free at all.

mod fenced;
mod lane;
mod sharing;

pub(super) use fenced::{Bursts, Fenced};
pub(super) use lane::{Lane, LaneEntry, Role, SIDES, Side};
pub(super) use sharing::Seals;
