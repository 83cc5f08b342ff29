//! The public handles of a pool. They are thin: the work is done in `alloc` and `features`.

mod admission;
mod budget;
mod builder;
mod graph_heap;
mod handle;
mod inspect;
mod limit;
mod raw;
mod sleep;
mod steps;
mod stream_view;
mod streams;
mod threads;

pub use admission::Admission;
pub use budget::Budget;
pub use builder::{Growth, PoolBuilder};
pub use graph_heap::{GraphHeap, GraphPoolState, Restored, ThreadCapture};
pub use handle::Pool;
pub use limit::Limit;
pub use raw::NamedStream;
pub use sleep::Contents;
pub use steps::{StepStats, Steps};
pub use stream_view::StreamView;
pub use streams::Fences;
