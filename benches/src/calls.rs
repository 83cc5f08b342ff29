//! The driver's calls, one by one and with no pool, for the probes and the timings.

use crate::Outcome;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg, result, sys,
};
use std::{
    ptr::null_mut,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

/// The code that a call returned, and how long it took.
pub type Answer = (u32, Duration);

/// A long kernel.
#[derive(Debug)]
pub struct Spin(CudaFunction);

impl Spin {
    /// Loads the kernel for `context`.
    pub fn load(context: &Arc<CudaContext>) -> Outcome<Self> {
        Ok(Self(context.load_module(stand_in_cuda::SPIN_PTX.into())?.load_function("spin")?))
    }

    /// Keeps `stream` busy for `time`.
    pub fn launch(&self, stream: &CudaStream, time: Duration) -> Result<(), DriverError> {
        let nanoseconds = time.as_nanos() as u64;
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel takes one `u64` and touches no memory.
        unsafe { stream.launch_builder(&self.0).arg(&nanoseconds).launch(one) }.map(drop)
    }
}

/// A function that cudarc binds only for some versions of CUDA, if this driver has it.
///
/// # Safety
///
/// `F` is the function's type.
pub unsafe fn look_up<F: Copy>(name: &str) -> Option<F> {
    static DRIVER: LazyLock<Option<libloading::Library>> = LazyLock::new(|| {
        // SAFETY: cudarc has loaded this library already, so no initialiser runs.
        let load = |name| unsafe { libloading::Library::new(name) }.ok();
        ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter().find_map(load)
    });
    // SAFETY: the caller gives the function's type, and the library is never unloaded.
    unsafe { DRIVER.as_ref()?.get::<F>(name) }.ok().map(|function| *function)
}

/// The code of `cuStreamGetCaptureInfo`, and the graph that `stream` is captured into.
pub fn capture_info(stream: &CudaStream) -> (u32, sys::CUgraph) {
    type Ask = unsafe extern "C" fn(
        sys::CUstream,
        *mut u32,
        *mut u64,
        *mut sys::CUgraph,
        usize,
        usize,
    ) -> u32;
    let (mut status, mut id, mut graph) = (0, 0, null_mut());
    // SAFETY: the type is that of `cuda.h`, whose last two results are optional.
    static ASK: LazyLock<Option<Ask>> =
        LazyLock::new(|| unsafe { look_up("cuStreamGetCaptureInfo_v2") });
    let code = ASK.map_or(500, |ask| {
        // SAFETY: the stream is alive, and the call writes the three results.
        unsafe { ask(stream.cu_stream(), &mut status, &mut id, &mut graph, 0, 0) }
    });
    (code, graph)
}

/// The properties of plain memory on device 0.
pub fn device_memory() -> sys::CUmemAllocationProp {
    let mut words = [0u32; size_of::<sys::CUmemAllocationProp>() / 4];
    // Pinned, and located on a device. The fields' names differ between versions of CUDA.
    (words[0], words[2]) = (1, 1);
    // SAFETY: those two are valid variants, and zero is valid in every other field.
    unsafe { std::mem::transmute(words) }
}

/// Makes each call that takes, maps or returns memory or handles once, in an order that leaves
/// nothing behind. `around` gets the call's name and makes it. A call that fails is made again bare.
pub fn each_call(
    size: usize,
    mut around: impl FnMut(&'static str, &mut dyn FnMut() -> Answer) -> Outcome<u32>,
) -> Outcome {
    macro_rules! step {
        ($function:ident($($argument:expr),*)) => {{
            let mut call = || {
                let start = Instant::now();
                // SAFETY: each step below uses only what the steps before it have made.
                (unsafe { sys::$function($($argument),*) } as u32, start.elapsed())
            };
            let name = stringify!($function).trim_end_matches("_v2");
            if around(name, &mut call)? != 0 && call().0 != 0 {
                return Err(format!("{name} failed").into());
            }
        }};
    }
    let (mut address, mut host, mut memory, mut free, mut total) = (0, null_mut(), 0, 0, 0);
    let (mut stream, mut event) = (null_mut(), null_mut());
    let kind = device_memory();
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: kind.location, flags };

    step!(cuMemAlloc_v2(&mut address, size));
    step!(cuMemFree_v2(address));
    step!(cuMemHostAlloc(&mut host, size, sys::CU_MEMHOSTALLOC_PORTABLE));
    step!(cuMemFreeHost(host));
    step!(cuMemAddressReserve(&mut address, size, 0, 0, 0));
    step!(cuMemCreate(&mut memory, size, &kind, 0));
    step!(cuMemMap(address, size, 0, memory, 0));
    step!(cuMemSetAccess(address, size, &access, 1));
    step!(cuMemRelease(memory));
    step!(cuMemUnmap(address, size));
    step!(cuMemAddressFree(address, size));
    step!(cuMemGetInfo_v2(&mut free, &mut total));
    step!(cuStreamCreate(&mut stream, 1));
    step!(cuEventCreate(&mut event, 2));
    step!(cuEventRecord(event, stream));
    step!(cuStreamWaitEvent(stream, event, 0));
    step!(cuEventSynchronize(event));
    step!(cuStreamSynchronize(stream));
    step!(cuEventQuery(event));
    step!(cuStreamQuery(stream));
    step!(cuEventDestroy_v2(event));
    step!(cuStreamDestroy_v2(stream));
    step!(cuCtxSynchronize());
    Ok(())
}

/// Ends the capture of `stream`, and says whether it was still valid.
pub fn end_capture(stream: &CudaStream) -> bool {
    // SAFETY: the stream is alive, and the graph is not used again.
    unsafe {
        result::stream::end_capture(stream.cu_stream()).and_then(|it| result::graph::destroy(it))
    }
    .is_ok()
}

/// The calls so far that have taken or returned device memory or addresses.
pub fn memory_calls(driver: &stand_in_cuda::StandIn) -> u64 {
    const NAMES: &str = "cuMemAlloc_v2 cuMemFree_v2 cuMemAddressReserve cuMemAddressFree \
        cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess";
    NAMES.split(' ').map(|name| driver.calls_to(name)).sum()
}
