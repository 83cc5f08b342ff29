//! GPU and host buffers from pooled memory.
//!
//! ```
//! use device_buddy::{Pool, backend::Host};
//!
//! let pool = Pool::builder(Host::new()).limit(8 << 30).build()?;
//! let mut x = pool.alloc_zeroed::<f32>(1 << 20)?;
//! x[0] = 1.0;
//! # Ok::<(), device_buddy::Error>(())
//! ```
//!
//! - A [`Pool`] takes memory from a [`backend`] and hands out [`Buffer`]s, which return to it on drop.
//! - An [`Arena`] is the same allocator for memory that you own: it hands out offsets.
//! - [`Steps`] serve a repeating workload from a [`plan`], at fixed addresses and with no waste.
//! - A [`workspace`] gives an operator its scratch memory and prepared weights, with no allocation per run.
//! - Every block has a guarded [`Descriptor`], so damage is reported as [`Corruption`] rather than
//!   followed.
//!
//! The package has a [manual](https://docs.rs/crate/device-buddy/latest/source/docs/) in `docs/`, and
//! whole programs in `examples/`: a KV cache, a training loop, a pipeline of shaders and more.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` (default) | `backend::Cuda` and `interop::cudarc`. Builds with no toolkit; the driver is loaded at run time |
//! | `wgpu` | `backend::Wgpu` and `interop::wgpu`: Vulkan, Metal and DirectX 12, through wgpu 31 |
//! | `allocator-api2` | Its `Allocator` trait for host pools, so that `Vec`, `Box` and `hashbrown` maps live in one |
//! | `trace` | `trace`: recording pools; reading and replaying RMM logs and PyTorch snapshots; the planner's CSV files |
//! | `runtime` | `runtime`: device managers, and an executor of graphs that admits runs by their memory |
//! | `serde` | Its traits for [`Stats`], [`Descriptor`] and the other plain figures |
//! | `cli` | The `device-buddy` command |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod alloc;
mod arena;
pub mod backend;
mod block;
mod buffer;
mod error;
mod features;
pub mod interop;
#[cfg(doctest)]
mod manual;
pub mod plan;
mod pool;
#[cfg(doctest)]
mod ruled_out;
#[cfg(feature = "runtime")]
pub mod runtime;
mod sync;
#[cfg(feature = "trace")]
pub mod trace;
pub mod workspace;

pub use alloc::{BudgetUsage, BufferKind, ChunkId, Observer, PoolEvent, Stats};
pub use arena::{Arena, ArenaError, Block};
pub use block::{BlockKind, BlockState, Corruption, Descriptor, Fault};
pub use buffer::{Buffer, Growable, SharedBuffer, Uninit, View, ViewMut};
#[doc(no_inline)]
pub use bytemuck::Pod;
pub use error::{
    BadFree, BadRestore, CastError, Error, Holding, LeakReport, Misuse, MisuseKind, OutOfMemory,
    Reason, Shortage,
};
pub use features::StepTrace;
pub use pool::{
    Admission, Budget, Contents, Fences, GraphHeap, GraphPoolState, Growth, Limit, NamedStream,
    Pool, PoolBuilder, Restored, StepStats, Steps, StreamView, ThreadCapture,
};

impl<B: backend::Backend> Pool<B> {
    /// Starts setting up a pool over `backend`.
    pub fn builder(backend: B) -> PoolBuilder<B> {
        // This is the one place where the pool hears of the recorder, which is its client.
        #[cfg(feature = "trace")]
        return PoolBuilder::new(backend, trace::observer_from_environment);
        #[cfg(not(feature = "trace"))]
        PoolBuilder::new(backend, || Ok(None))
    }
}
