//! Checked mode: catching a kernel's or a pointer's stray writes, which descriptors cannot see.

mod misuse;
mod probe;
mod quarantine;
mod settings;
mod zones;

pub use misuse::{Misuse, MisuseKind};
pub(super) use probe::Guarded;
pub(super) use quarantine::Quarantine;
pub(super) use settings::Checks;
pub(super) use zones::Verdict;
