//! Memory that other devices and processes reach.

use crate::rig::*;
use device_buddy::{
    Pool,
    backend::{BackendError, Cuda, Sharing},
};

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
