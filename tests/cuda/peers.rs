//! Memory that other devices and processes reach.

use crate::rig::*;
use cudarc::driver::{CudaContext, result, sys};
use device_buddy::{
    Growth, Pool,
    backend::{BackendError, Cuda, Sharing},
};
use std::sync::Arc;

#[test]
fn a_peers_kernel_reaches_every_part_of_the_pool() {
    for growth in GROWTHS {
        let Some(_gpu) = Gpu::acquire() else { return };
        let Some(far) = other_context() else { return };
        let (home, stream) = (context().default_stream(), far.new_stream().unwrap());
        let open = || Cuda::builder(&home).peer(&far).peer(&far).peer(home.context()).build();
        let backend = match open().and_then(|_| open()) {
            Err(BackendError::Unsupported(_)) => return eprintln!("skipped: no peer access"),
            backend => backend.unwrap(),
        };
        let pool = Pool::builder(backend).growth(growth).chunk_size(2 * MIB).build().unwrap();
        let x = filled(&pool, 1.0);
        let mut grown = pool.alloc_zeroed::<f32>(MIB).unwrap();
        let mut y = grown.view_mut(MIB - LEN..).unwrap();
        Saxpy::load(&far).add(&stream, &x, &mut y).unwrap();
        assert_eq!(y.read_to_vec().unwrap(), [1.0; LEN]);
    }
}

#[test]
fn a_peer_that_cannot_be_reached_is_refused() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    gpu.stand_in().unwrap().set_peer_access_supported(false);
    let builder = Cuda::builder(&context().default_stream()).peer(&other_context().unwrap());
    assert!(matches!(builder.build(), Err(BackendError::Unsupported(_))));
}

#[test]
fn every_mapping_has_the_creation_flags() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let builder = || Cuda::builder(&context().default_stream());
    let shared = builder().sharing(Sharing::FileDescriptor);
    for (builder, flags) in
        [(builder(), (0, false)), (shared, (1, false)), (builder().rdma(true), (0, true))]
    {
        let pool = Pool::builder(builder.build().unwrap()).build().unwrap();
        for buffer in [1, 4 * MIB, 4 * MIB].map(|size| pool.alloc_bytes(size).unwrap()) {
            assert_eq!(
                gpu.stand_in().unwrap().creation_flags(buffer.address() as u64),
                Some(flags)
            );
        }
    }
}

#[test]
fn a_peer_that_comes_into_use_later_reaches_the_pool_unasked() {
    for (growth, is_plain) in GROWTHS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let Some(_gpu) = Gpu::acquire() else { return };
        let pool = builder_on(&context().default_stream()).growth(growth).build().unwrap();
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 1.0));
        let Some(far) = reaching_peer() else { return };
        let (saxpy, stream) = (Saxpy::load(&far), far.new_stream().unwrap());
        match is_plain {
            true => saxpy.add_plainly(&stream, &x, &mut y).unwrap(),
            false => saxpy.add(&stream, &x, &mut y).unwrap(),
        }
        assert_all(&y, 2.0);
    }
}

/// The second device's context, if it can reach the first one's memory.
fn reaching_peer() -> Option<Arc<CudaContext>> {
    let (far, mut can) = (other_context()?, 0);
    // SAFETY: the call writes one integer.
    unsafe { sys::cuDeviceCanAccessPeer(&mut can, far.cu_device(), 0) }.result().unwrap();
    (can != 0).then_some(far)
}

#[test]
fn a_peer_writes_by_address_as_nccl_does() {
    for (growth, starts_first) in [(Growth::Range, false), (Growth::Chunks, true)] {
        let Some(_gpu) = Gpu::acquire() else { return };
        let _early = starts_first.then(other_context);
        let pool = builder_on(&context().default_stream()).growth(growth).build().unwrap();
        let x = pool.alloc_from_slice(&[1.0f32; LEN]).unwrap();
        pool.stream().synchronize().unwrap();
        let Some(stream) = reaching_peer().map(|far| far.default_stream()) else { return };
        // SAFETY: the buffer has that many bytes, and nothing else uses it meanwhile.
        unsafe { result::memset_d8_async(x.address() as u64, 0, x.size(), stream.cu_stream()) }
            .and_then(|()| stream.synchronize())
            .unwrap();
        assert_all(&x, 0.0);
    }
}

#[test]
fn no_context_starts_on_a_device_that_is_left_alone() {
    for growth in GROWTHS {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let (driver, home) = (gpu.stand_in().unwrap(), context().default_stream());
        assert_all(&filled(&builder_on(&home).growth(growth).build().unwrap(), 1.0), 1.0);
        assert_eq!(driver.calls_to("cuDevicePrimaryCtxRetain"), 1);
    }
}

#[test]
fn a_peer_that_is_refused_or_unwanted_costs_the_pool_nothing() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, home) = (gpu.stand_in().unwrap(), context().default_stream());
    let peer_writes = |pool: &Pool<Cuda>| {
        let x = pool.alloc_from_slice(&[1u8]).unwrap();
        let far = other_context().unwrap().default_stream();
        // SAFETY: the buffer has one byte, and the stand-in refuses a fill that has no access.
        let filled = unsafe { result::memset_d8_async(x.address() as u64, 0, 1, far.cu_stream()) };
        far.synchronize().unwrap();
        (pool.growth(), filled.is_ok() && driver.take_violations().is_empty())
    };
    let alone = Pool::builder(Cuda::builder(&home).all_peers(false).build().unwrap());
    assert_eq!(peer_writes(&alone.build().unwrap()), (Growth::Range, false));
    driver.set_peer_access_supported(false);
    assert_eq!(peer_writes(&pool_on(&home)), (Growth::Range, false));
    assert_eq!(driver.take_violations().len(), 2);
}
