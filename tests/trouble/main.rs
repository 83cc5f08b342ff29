//! A pool in trouble: short of memory, misused, or on a device that fails.

#[macro_use]
#[path = "../behaviour/rig.rs"]
#[allow(dead_code, unused_macros, reason = "shared with the behaviour suite")]
mod rig;
#[path = "../behaviour/probe.rs"]
#[allow(dead_code, reason = "shared with the behaviour suite")]
mod probe;
#[macro_use]
mod stray;

mod admission;
mod budgets;
mod callback;
#[cfg(feature = "cuda")]
mod cuda;
mod environment;
mod events;
mod failures;
mod growable;
mod holders;
mod isolation;
mod limits;
mod moving;
mod pages;
mod poison;
mod reasons;
mod red_zones;
mod waiting;
