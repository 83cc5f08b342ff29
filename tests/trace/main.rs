//! Reading logs, and replaying them through a pool.

#![cfg(feature = "trace")]

#[path = "../common/mod.rs"]
mod common;
mod places;
mod reader;
mod replay;
mod verify;
