//! What the benchmarks on a GPU share.

use crate::Outcome;
use cudarc::driver::{CudaContext, result, sys};
use device_buddy::backend::Cuda;
use std::sync::Arc;

/// The first device, which may be the stand-in. Says which it is, or why there is none.
pub fn any_device() -> Outcome<Option<Arc<CudaContext>>> {
    match Cuda::open(0) {
        Ok(cuda) => {
            println!("device: {}", cuda.stream().context().name()?);
            Ok(Some(Arc::clone(cuda.stream().context())))
        }
        Err(error) => {
            println!("This benchmark needs a GPU, and there is none: {error}.");
            Ok(None)
        }
    }
}

/// The stand-in's times mean nothing.
pub fn is_stand_in(context: &CudaContext) -> Outcome<bool> {
    Ok(context.name()?.contains("stand-in"))
}

/// How much the driver's own pool keeps at a synchronize.
pub fn set_release_threshold(context: &CudaContext, mut bytes: u64) -> Outcome {
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the attribute is a `u64`.
    unsafe {
        let pool = result::device::get_mem_pool(context.cu_device())?;
        Ok(result::mem_pool::set_attribute(pool, attribute, (&raw mut bytes).cast())?)
    }
}
