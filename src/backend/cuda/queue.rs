//! A stream that a pool allocates for.

use super::{
    driver::{Contained, Context},
    forerunners::Forerunners,
    stream::Stream,
};
use cudarc::driver::CudaStream;
use std::sync::Arc;

/// A CUDA stream as a pool holds it; [`Pool::on_stream`](crate::Pool::on_stream) makes one from an
/// `&Arc<CudaStream>`.
#[derive(Clone, Debug)]
pub struct CudaQueue {
    pub(crate) owner: Arc<Contained<Arc<CudaStream>>>,
    pub(super) stream: Stream,
    /// Set in the handle of a graph pool.
    pub(super) graph_pool: Option<Arc<Forerunners>>,
}

impl CudaQueue {
    /// For the per-thread stream: that of the calling thread.
    pub(super) fn on_this_thread(&self) -> Self {
        Self { stream: self.stream.on_this_thread(), ..self.clone() }
    }
}

impl From<&Arc<CudaStream>> for CudaQueue {
    fn from(owner: &Arc<CudaStream>) -> Self {
        Arc::clone(owner).into()
    }
}

impl From<Arc<CudaStream>> for CudaQueue {
    fn from(owner: Arc<CudaStream>) -> Self {
        let stream = Stream::new(Context::of(owner.context()), owner.cu_stream());
        Self { owner: Arc::new(Contained::new(owner)), stream, graph_pool: None }
    }
}
