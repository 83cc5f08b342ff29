//! Shared setup, and raw driver calls that skip cudarc's own ordering and checks.

use std::fmt::Debug;
use std::sync::Arc;
use std::{mem, thread};

pub use cudarc::driver::sys::CUstreamCaptureMode::{
    CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as THREAD_LOCAL,
};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError, result, sys};
use stand_in_cuda::{Gpu, StandIn};

pub type Outcome<T = ()> = Result<T, DriverError>;

pub const PAGE: usize = 2 << 20;
pub const FRESH: u8 = 0xA5;

/// Two non-blocking streams on device 0 of the stand-in.
pub struct Rig {
    pub a: Arc<CudaStream>,
    pub b: Arc<CudaStream>,
    pub context: Arc<CudaContext>,
    pub gpu: Gpu,
}

impl Rig {
    pub fn new() -> Option<Self> {
        let gpu = Gpu::acquire_stand_in()?;
        let context = CudaContext::new(0).unwrap();
        let (a, b) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        Some(Self { a, b, context, gpu })
    }

    pub fn driver(&self) -> &StandIn {
        self.gpu.stand_in().unwrap()
    }

    /// Asserts that there was exactly one violation, which mentions `text`.
    #[track_caller]
    pub fn caught(&self, text: &str) {
        assert_mentions(&self.driver().take_violations(), &[text]);
    }

    #[track_caller]
    pub fn refused<T: Debug>(&self, outcome: Outcome<T>, text: &str) {
        outcome.expect_err(text);
        self.caught(text);
    }

    #[track_caller]
    pub fn silent(&self) {
        assert_mentions(&self.driver().take_violations(), &[]);
    }

    /// Waits for all work, then frees.
    pub fn finish(&self, addresses: &[u64]) {
        self.context.synchronize().unwrap();
        addresses.iter().for_each(|&address| free(address).unwrap());
    }
}

#[track_caller]
pub fn assert_mentions(findings: &[String], texts: &[&str]) {
    let matches = findings.iter().zip(texts).all(|(finding, text)| finding.contains(text));
    assert!(matches && findings.len() == texts.len(), "wanted {texts:?}, found {findings:?}");
}

/// Defines wrappers that are safe only because these tests run them on the stand-in.
macro_rules! raw_calls {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        pub fn $name($($parameter: $type),*) -> $result {
            // SAFETY: the stand-in checks every handle and device address, and each host pointer
            // comes from a reference or from a live pinned allocation.
            unsafe { $body }
        }
    )*};
}

raw_calls! {
    fn allocate(len: usize) -> Outcome<u64> { result::malloc_sync(len) }
    fn free(address: u64) -> Outcome { result::free_sync(address) }
    fn allocate_on(stream: &CudaStream, len: usize) -> Outcome<u64> {
        result::malloc_async(stream.cu_stream(), len)
    }
    fn free_on(stream: &CudaStream, address: u64) -> Outcome {
        result::free_async(address, stream.cu_stream())
    }
    fn fill(stream: &CudaStream, to: u64, byte: u8, len: usize) -> Outcome {
        result::memset_d8_async(to, byte, len, stream.cu_stream())
    }
    fn copy(stream: &CudaStream, to: u64, from: u64, len: usize) -> Outcome {
        result::memcpy_dtod_async(to, from, len, stream.cu_stream())
    }
    fn upload(stream: &CudaStream, to: u64, bytes: &[u8]) -> Outcome {
        result::memcpy_htod_async(to, bytes, stream.cu_stream())
    }
    fn download(stream: &CudaStream, from: u64, len: usize) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; len];
        result::memcpy_dtoh_async(&mut bytes, from, stream.cu_stream()).map(|()| bytes)
    }
    fn query(stream: &CudaStream) -> sys::CUresult { sys::cuStreamQuery(stream.cu_stream()) }
    fn try_stream_id(stream: &CudaStream) -> Outcome<u64> {
        let mut id = 0;
        sys::cuStreamGetId(stream.cu_stream(), &mut id).result().map(|()| id)
    }

    fn exchange_mode(mode: sys::CUstreamCaptureMode) -> sys::CUstreamCaptureMode {
        let mut mode = mode;
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
        mode
    }
    fn launch_on(stream: &CudaStream, executable: sys::CUgraphExec) -> Outcome {
        result::graph::launch(executable, stream.cu_stream())
    }

    fn can_access(device: i32, peer: i32) -> Outcome<i32> {
        let mut answer = -1;
        sys::cuDeviceCanAccessPeer(&mut answer, device, peer).result().map(|()| answer)
    }
    fn enable_peer(peer: &CudaContext) -> Outcome {
        sys::cuCtxEnablePeerAccess(peer.cu_ctx(), 0).result()
    }

    fn pin(len: usize) -> Outcome<*mut u8> { result::malloc_host(len, 0).map(|host| host.cast()) }
    fn unpin(host: *mut u8) -> Outcome { result::free_host(host.cast()) }
    fn peek(host: *mut u8) -> u8 { host.read() }
    fn poke(host: *mut u8, byte: u8) -> () { host.write(byte) }
    fn upload_from(stream: &CudaStream, to: u64, host: *mut u8, len: usize) -> Outcome {
        sys::cuMemcpyHtoDAsync_v2(to, host.cast(), len, stream.cu_stream()).result()
    }
    fn download_to(stream: &CudaStream, host: *mut u8, from: u64, len: usize) -> Outcome {
        sys::cuMemcpyDtoHAsync_v2(host.cast(), from, len, stream.cu_stream()).result()
    }

    fn properties(device: i32) -> sys::CUmemAllocationProp {
        let mut properties: sys::CUmemAllocationProp = mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        // The id's field name depends on the CUDA version; its place does not.
        properties.location = mem::transmute::<[i32; 2], sys::CUmemLocation>([1, device]);
        properties
    }
    fn granularity() -> Outcome<usize> {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut bytes = 0;
        sys::cuMemGetAllocationGranularity(&mut bytes, &properties(0), minimum).result()?;
        Ok(bytes)
    }
    fn reserve(len: usize, alignment: usize) -> Outcome<u64> {
        let mut start = 0;
        sys::cuMemAddressReserve(&mut start, len, alignment, 0, 0).result().map(|()| start)
    }
    fn unreserve(start: u64, len: usize) -> Outcome { sys::cuMemAddressFree(start, len).result() }
    fn create_with(len: usize, properties: &sys::CUmemAllocationProp, flags: u64) -> Outcome<u64> {
        let mut handle = 0;
        sys::cuMemCreate(&mut handle, len, properties, flags).result().map(|()| handle)
    }
    fn release(handle: u64) -> Outcome { sys::cuMemRelease(handle).result() }
    fn map(start: u64, len: usize, offset: usize, handle: u64) -> Outcome {
        sys::cuMemMap(start, len, offset, handle, 0).result()
    }
    fn unmap(start: u64, len: usize) -> Outcome { sys::cuMemUnmap(start, len).result() }
    fn grant_all(start: u64, len: usize, grants: &[(i32, sys::CUmemAccess_flags)]) -> Outcome {
        let describe =
            |&(device, flags)| sys::CUmemAccessDesc { location: properties(device).location, flags };
        let list: Vec<_> = grants.iter().map(describe).collect();
        sys::cuMemSetAccess(start, len, list.as_ptr(), list.len()).result()
    }
}

pub fn grant(start: u64, len: usize, device: i32, flags: sys::CUmemAccess_flags) -> Outcome {
    grant_all(start, len, &[(device, flags)])
}

pub fn stream_id(stream: &CudaStream) -> u64 {
    try_stream_id(stream).unwrap()
}

/// Ends a capture and instantiates its graph.
pub fn end(stream: &Arc<CudaStream>) -> Outcome<CudaGraph> {
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).map(Option::unwrap)
}

/// Captures `work` in relaxed mode, which must succeed.
#[track_caller]
pub fn capture(stream: &Arc<CudaStream>, work: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(RELAXED).unwrap();
    work();
    end(stream).unwrap()
}

/// Runs `work` on a new thread with the rig's context, and waits for that thread to exit.
pub fn elsewhere<T: Send>(rig: &Rig, work: impl FnOnce() -> T + Send) -> T {
    let context = &rig.context;
    let bound = || {
        context.bind_to_thread().unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(bound).join().unwrap())
}

pub const READ: sys::CUmemAccess_flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
pub const READ_WRITE: sys::CUmemAccess_flags =
    sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

pub fn create(len: usize) -> Outcome<u64> {
    create_with(len, &properties(0), 0)
}

/// Maps `len` new bytes as one usable piece whose handle is already released.
pub fn back(start: u64, len: usize) {
    let handle = create(len).unwrap();
    map(start, len, 0, handle).unwrap();
    release(handle).unwrap();
    grant(start, len, 0, READ_WRITE).unwrap();
}

pub fn tear_down(start: u64, len: usize) {
    unmap(start, len).unwrap();
    unreserve(start, len).unwrap();
}

#[track_caller]
pub fn code<T: Debug>(outcome: Outcome<T>) -> u32 {
    outcome.unwrap_err().0 as u32
}

pub const SAXPY_PTX: &str = "
.version 7.0
.target sm_52
.address_size 64

.visible .entry saxpy(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n)
{
    .reg .pred %past_end;
    .reg .u32 %block, %width, %lane, %index, %count;
    .reg .u64 %offset, %from, %to;
    .reg .f32 %scale, %term, %sum;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %lane, %tid.x;
    mad.lo.u32 %index, %block, %width, %lane;
    ld.param.u32 %count, [n];
    setp.ge.u32 %past_end, %index, %count;
    @%past_end ret;

    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %from, [x];
    ld.param.u64 %to, [y];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.param.f32 %scale, [a];
    ld.f32 %term, [%from];
    ld.f32 %sum, [%to];
    fma.rn.f32 %sum, %scale, %term, %sum;
    st.f32 [%to], %sum;
    ret;
}
";
