//! What the CUDA examples share.

use cudarc::driver::{CudaContext, CudaFunction, DriverError};
use device_buddy::backend::{BackendError, Cuda};
use std::sync::Arc;

/// The first GPU, or `None` and a message if there is none.
pub fn open_gpu() -> Result<Option<Cuda>, BackendError> {
    match Cuda::open(0) {
        Err(absent @ (BackendError::NoDriver(_) | BackendError::NoDevice(_))) => {
            println!("This example needs an NVIDIA GPU ({absent}).");
            Ok(None)
        }
        backend => backend.map(Some),
    }
}

/// `saxpy(a, x, y, len)` sets `y` to `a x + y`.
pub fn load_saxpy(context: &Arc<CudaContext>) -> Result<CudaFunction, DriverError> {
    context.load_module(include_str!("saxpy.ptx").into())?.load_function("saxpy")
}
