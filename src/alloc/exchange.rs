//! Whether growable buffers and ordinary blocks take each other's idle pages while the pool could still grow.
//!
//! Moving pages saves memory when one kind of buffer follows the other. But a workload that uses both in turn would move them
//! back and forth in every step. So once a side that has given pages has to grow again, each keeps its own.

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Blocks,
    Growables,
}

#[derive(Clone, Copy, Default)]
pub enum Exchange {
    #[default]
    Open,
    OnlyTo(Side),
    Closed,
}

impl Exchange {
    /// The state once `side` has had to grow, and whether it may take the other's idle pages for that.
    pub fn after_need_of(self, side: Side) -> (Self, bool) {
        match self {
            Self::Open => (self, true),
            Self::OnlyTo(taker) if taker == side => (self, true),
            _ => (Self::Closed, false),
        }
    }
}
