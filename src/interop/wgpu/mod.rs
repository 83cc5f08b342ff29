//! Pooled buffers in wgpu's dispatches and copies.
//!
//! A buffer is a range of a `wgpu::Buffer`, its **chunk**. wgpu shows nothing of work that has not been
//! submitted, so that work is recorded in a [`CommandScope`], which retains its buffers until then.
//!
//! Pipelines are wgpu's own, so depend on it too: `cargo add wgpu@31 --no-default-features`.
//!
//! wgpu lets no command both read and write one `wgpu::Buffer`. The pool keeps uploads and a scope's outputs apart, and
//! stages whatever still shares a chunk.

mod binding;
mod chunks;
mod dispatch;
mod error;
mod kept;
mod memory;
mod recorder;
mod scope;
mod spare;
mod staging;
mod values;

pub use binding::Binding;
pub use error::ScopeError;
pub use kept::Kept;
pub use scope::CommandScope;

use crate::{Pod, Pool, View, backend::Wgpu};

impl Wgpu {
    /// The device, for making pipelines.
    pub fn device(&self) -> &wgpu::Device {
        &self.gpu.device
    }
}

impl Pool<Wgpu> {
    /// The same pool, allocating in chunks other than that of `buffer`, so that one dispatch can read
    /// the one and write the other with nothing staged. Chain it to keep apart from several.
    ///
    /// The pool grows if no other chunk has room, so a limit has to hold more than one
    /// [chunk](crate::PoolBuilder::chunk_size). These requests are no part of a [planned step](crate::Steps).
    #[must_use]
    pub fn apart_from<'a, T: Pod>(&self, buffer: impl Into<View<'a, T, Wgpu>>) -> Self {
        self.apart_from_chunks(buffer.into().allocation.chunk_id())
    }
}
