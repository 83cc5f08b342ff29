//! What the CUDA tests share.

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use device_buddy::{
    Buffer, Growth, Pool, PoolBuilder, View, ViewMut,
    backend::{Cuda, Pinned},
    interop::cudarc::OnStream,
};
use std::sync::Arc;

pub use stand_in_cuda::Gpu;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub const LEN: usize = 64;
pub const MIB: usize = 1 << 20;
pub const GROWTHS: [Growth; 2] = [Growth::Range, Growth::Chunks];
pub const CUDA_ERROR_UNKNOWN: u32 = 999;

pub fn context() -> Arc<CudaContext> {
    CudaContext::new(0).unwrap()
}

/// The second device's context, if there is one.
pub fn other_context() -> Option<Arc<CudaContext>> {
    if CudaContext::device_count().unwrap() < 2 {
        eprintln!("skipped in part: there is only one device");
        return None;
    }
    Some(CudaContext::new(1).unwrap())
}

pub fn builder_on(home: &Arc<CudaStream>) -> PoolBuilder<Cuda> {
    Pool::builder(Cuda::on_stream(home).unwrap()).chunk_size(2 * MIB)
}

pub fn pool_on(home: &Arc<CudaStream>) -> Pool<Cuda> {
    builder_on(home).build().unwrap()
}

pub fn pinned_pool() -> Pool<Pinned> {
    Pool::builder(Pinned::open(0).unwrap()).build().unwrap()
}

/// Leaves the write pending on the home stream, which `alloc_from_slice` would not.
pub fn filled(pool: &Pool<Cuda>, value: f32) -> Buffer<f32, Cuda> {
    let mut buffer = pool.alloc_zeroed(LEN).unwrap();
    pool.stream().memcpy_htod(&[value; LEN], &mut buffer).unwrap();
    buffer
}

#[track_caller]
pub fn assert_all<B: device_buddy::backend::Backend>(buffer: &Buffer<f32, B>, value: f32) {
    assert_eq!(buffer.read_to_vec().unwrap(), [value; LEN]);
}

/// The example's kernel: `y = a x + y`.
pub struct Saxpy(pub CudaFunction);

impl Saxpy {
    pub fn load(context: &Arc<CudaContext>) -> Self {
        let module =
            context.load_module(include_str!("../../examples/common/saxpy.ptx").into()).unwrap();
        Self(module.load_function("saxpy").unwrap())
    }

    /// Queues `y += x` on any stream.
    pub fn add<'a>(
        &self,
        stream: &'a CudaStream,
        x: impl Into<View<'a, f32, Cuda>>,
        y: impl Into<ViewMut<'a, f32, Cuda>>,
    ) -> Outcome {
        let (x, y) = (x.into(), y.into());
        let len = x.len().min(y.len()) as u32;
        let (x, y) = (OnStream::read(x, stream)?, OnStream::write(y, stream)?);
        let mut launch = stream.launch_builder(&self.0);
        launch.arg(&1.0f32).arg(&x).arg(&y).arg(&len);
        // SAFETY: the arguments match the kernel, and both buffers hold `len` values.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
        Ok(())
    }
}
