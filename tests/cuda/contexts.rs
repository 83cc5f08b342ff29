//! Opening a device, and leaving the caller's context alone.

use crate::rig::*;
use cudarc::driver::{CudaContext, result};
use device_buddy::{
    Error, Growth, Pool,
    backend::{Backend, BackendError, Cuda},
};
use std::{
    ptr,
    sync::{Arc, Mutex, Weak},
    thread,
};

#[test]
fn an_ordinal_past_the_last_device_is_a_typed_error() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let count = CudaContext::device_count().unwrap() as usize;
    for ordinal in [count, 1 << 32, usize::MAX] {
        assert_eq!(Cuda::open(ordinal).err(), Some(BackendError::NoDevice(ordinal)));
        // SAFETY: the context is alive, and the ordinal is refused before it is relied on.
        let raw = unsafe { Cuda::from_raw(ordinal, context.cu_ctx(), ptr::null_mut()) };
        assert_eq!(raw.err(), Some(BackendError::NoDevice(ordinal)));
    }
    assert_eq!(Cuda::open(count - 1).unwrap().stream().context().ordinal(), count - 1);
}

#[test]
fn a_driver_with_no_device_is_a_typed_error() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let driver = gpu.stand_in().unwrap();
    driver.set_device_count(0);
    assert_eq!(Cuda::open(0).err(), Some(BackendError::NoDevice(0)));
    const CUDA_ERROR_STUB_LIBRARY: u32 = 34;
    driver.fail_next("cuInit", CUDA_ERROR_STUB_LIBRARY);
    assert!(matches!(Cuda::open(0), Err(BackendError::NoDriver(_))));
}

#[test]
fn a_device_without_virtual_memory_grows_by_chunks() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let driver = gpu.stand_in().unwrap();
    let builder = || Pool::builder(Cuda::open(0).unwrap());
    assert_eq!(builder().build().unwrap().growth(), Growth::Range);

    driver.set_vmm_supported(false);
    assert!(matches!(builder().growth(Growth::Range).build(), Err(Error::Config(_))));
    let pool = builder().build().unwrap();
    assert_eq!(pool.alloc_from_slice(&[1u8]).unwrap().read_to_vec().unwrap(), [1]);
    assert_eq!((pool.growth(), driver.calls_to("cuMemAlloc")), (Growth::Chunks, 1));
}

#[test]
fn a_pool_allocates_for_no_stream_of_another_device() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let Some(far) = other_context() else { return };
    let refused = pool_on(&context().default_stream()).on_stream(far.default_stream());
    assert!(matches!(refused, Err(Error::Backend(BackendError::Unsupported(_)))));
}

#[test]
fn raw_handles_stay_their_owners() {
    /// A wrapper that outlives its pool is never dropped, by design. This tells a leak checker so.
    static UNDROPPED: Mutex<Vec<Weak<CudaContext>>> = Mutex::new(Vec::new());

    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    for stream in [context.default_stream(), context.new_stream().unwrap()] {
        for keeps_wrapper in [false, true] {
            // SAFETY: the context and the stream outlive all that is made from them here.
            let backend = unsafe { Cuda::from_raw(0, context.cu_ctx(), stream.cu_stream()) };
            let pool = Pool::builder(backend.unwrap()).build().unwrap();
            let wrapper = keeps_wrapper.then(|| pool.backend().stream().clone());
            UNDROPPED.lock().unwrap().extend(wrapper.iter().map(|it| Arc::downgrade(it.context())));
            let mut buffer = pool.alloc_zeroed::<u8>(2).unwrap();
            stream.memcpy_htod(&[1, 2], &mut buffer).unwrap();
            assert_eq!(buffer.read_to_vec().unwrap(), [1, 2]);
            drop((pool, buffer, wrapper));
            assert_eq!(stream.clone_dtoh(&stream.clone_htod(&[3]).unwrap()).unwrap(), [3]);
        }
    }
}

#[test]
fn a_fence_keeps_its_context() {
    let Some(_gpu) = Gpu::acquire_stand_in() else { return };
    let pool = pool_on(&context().default_stream());
    let context = Arc::downgrade(pool.stream().context());
    drop(pool.alloc_zeroed::<u8>(1).unwrap());
    let fence = pool.backend().fence(pool.home_stream()).unwrap().expect("the fill is pending");
    drop(pool);
    assert_ne!(context.strong_count(), 0);
    drop(fence);
    assert_eq!(context.strong_count(), 0);
}

#[test]
fn a_thread_with_no_context_can_use_the_pool() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let pool = pool_on(&context().default_stream());
    let read = thread::spawn(move || pool.alloc_from_slice(&[9u8])?.read_to_vec());
    assert_eq!(read.join().unwrap(), Ok(vec![9]));
}

#[test]
fn the_callers_context_stays_current() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let Some(callers) = other_context() else { return };
    let still_current = |after: &str| {
        assert_eq!(result::ctx::get_current().unwrap(), Some(callers.cu_ctx()), "after {after}");
    };
    for growth in GROWTHS {
        let builder = Pool::builder(Cuda::open(0).unwrap());
        still_current("opening");
        let pool = builder.growth(growth).huge_threshold(4 * MIB).build().unwrap();
        let mut buffer = pool.alloc_from_slice(&[1u8]).unwrap();
        drop(pool.alloc_zeroed::<u8>(65 * MIB).unwrap());
        buffer.read_to_vec().unwrap();
        pool.trim().unwrap();
        still_current("the pool's own work");

        let side = pool.backend().stream().context().new_stream().unwrap();
        side.memset_zeros(&mut buffer).unwrap();
        drop(side);
        callers.bind_to_thread().unwrap();
        drop(buffer);
        still_current("freeing a buffer that another stream used");
        drop(pool);
        still_current("dropping the pool");
    }
}
