//! PyTorch's memory snapshots: a pickle of plain values.

mod export;
mod import;
mod opcodes;
mod origin;
mod pickler;
#[cfg(test)]
mod tests;
mod unpickler;
mod values;

pub use export::write_snapshot;
pub use import::Snapshot;
pub use opcodes::PROTO;
