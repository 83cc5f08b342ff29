//! PyTorch's memory snapshots: a pickle of plain values.

mod export;
mod import;
mod opcodes;
mod pickler;
mod unpickler;
mod values;

pub use export::write_snapshot;
pub use import::Snapshot;
pub use opcodes::PROTO;
