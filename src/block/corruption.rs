//! Reports of damaged descriptors.

/// A descriptor that cannot be trusted. Its block is never handed out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the block at {address:#x} is corrupt: {fault}")]
#[non_exhaustive]
pub struct Corruption {
    /// The payload address of the block whose descriptor is damaged.
    pub address: usize,
    /// What was wrong with it.
    pub fault: Fault,
}

/// What was wrong with a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The guard over the buddy links failed. It comes first in memory.
    #[error("its front guard failed, as after a write past the end of the block before it")]
    FrontGuard,
    /// The guard over the address, sizes and state failed. It lies just before the payload.
    #[error("its back guard failed, as after a write before the start of its payload")]
    BackGuard,
    /// The guards hold, but for an earlier state of the block.
    #[error("its descriptor was replaced by an older copy")]
    Outdated,
    /// It was freed while it was not live.
    #[error("it was freed twice")]
    DoubleFree,
    /// The invariant walk found the allocator's own records at odds. This is a bug in this crate.
    #[error("{0}")]
    Invariant(&'static str),
}
