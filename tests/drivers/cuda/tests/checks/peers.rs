//! Access from another device, and the flags that physical memory is created with.

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, sys};

use crate::rig::*;

#[test]
fn peer_access_opens_plain_allocations_one_way() {
    let Some(rig) = Rig::new() else { return };
    let (plain, pooled) = (allocate(4).unwrap(), allocate_on(&rig.a, 4).unwrap());
    let start = reserve(PAGE, 0).unwrap();
    back(start, PAGE);
    let peer = CudaContext::new(1).unwrap();
    let (far, stream) = (allocate(4).unwrap(), peer.default_stream());
    rig.refused(fill(&stream, plain, 1, 1), "in the memory of device 0");

    rig.refused(enable_peer(&peer), "its own peer");
    enable_peer(&rig.context).unwrap();
    assert_eq!(code(enable_peer(&rig.context)), 704);
    fill(&stream, plain, 1, 1).unwrap();
    rig.refused(fill(&stream, start, 1, 1), "not granted to device 1");
    rig.refused(fill(&stream, pooled, 1, 1), "in the memory of device 0");
    rig.refused(fill(&rig.a, far, 1, 1), "in the memory of device 1");

    free(far).unwrap();
    drop((stream, peer));
    let reborn = CudaContext::new(1).unwrap();
    rig.refused(fill(&reborn.default_stream(), plain, 1, 1), "in the memory of device 0");
    rig.finish(&[plain, pooled]);
    tear_down(start, PAGE);
}

#[test]
fn a_peers_kernel_needs_its_own_grant_on_each_mapping() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(2 * PAGE, 0).unwrap();
    let second = start + PAGE as u64;
    back(start, PAGE);
    back(second, PAGE);
    let peer = CudaContext::new(1).unwrap();
    let saxpy = peer.load_module(SAXPY_PTX.into()).unwrap().load_function("saxpy").unwrap();
    let stream = peer.default_stream();
    let launch = || {
        let mut launch = stream.launch_builder(&saxpy);
        launch.arg(&1.0f32).arg(&start).arg(&second).arg(&1u32);
        // SAFETY: the arguments match the kernel, and the stand-in checks the addresses.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.map(drop)
    };
    grant_all(start, PAGE, &[(0, READ_WRITE), (1, READ)]).unwrap();
    rig.refused(launch(), "not granted to device 1");
    grant_all(second, PAGE, &[(0, READ), (1, READ_WRITE)]).unwrap();
    launch().unwrap();
    peer.synchronize().unwrap();
    rig.refused(fill(&rig.a, second, 1, 1), "not granted to device 0");
    tear_down(start, 2 * PAGE);
}

#[test]
fn peer_access_can_be_unsupported() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(PAGE, 0).unwrap();
    back(start, PAGE);
    let _peer = CudaContext::new(1).unwrap();
    assert_eq!([can_access(0, 1), can_access(1, 0), can_access(0, 0)], [Ok(1), Ok(1), Ok(0)]);
    assert_eq!(code(can_access(0, 2)), 101);
    rig.driver().set_peer_access_supported(false);
    assert_eq!(can_access(1, 0), Ok(0));
    assert_eq!(code(enable_peer(&rig.context)), 217);
    assert_eq!(code(grant(start, PAGE, 1, READ)), 101);
    grant(start, PAGE, 0, READ).unwrap();
    tear_down(start, PAGE);
}

#[test]
fn creation_flags_are_offered_and_remembered() {
    let Some(rig) = Rig::new() else { return };
    for attribute in [
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
    ] {
        assert_eq!(rig.context.attribute(attribute), Ok(1));
    }
    let create = |types, rdma: bool| {
        let mut properties = properties(0);
        properties.requestedHandleTypes = sys::CUmemAllocationHandleType(types);
        properties.allocFlags.gpuDirectRDMACapable = rdma.into();
        create_with(PAGE, &properties, 0)
    };
    assert_eq!(code(create(2, false)), 801);
    for (types, rdma) in [(0, false), (1, false), (0, true), (1, true)] {
        let (start, handle) = (reserve(PAGE, 0).unwrap(), create(types, rdma).unwrap());
        assert_eq!(rig.driver().creation_flags(start), None);
        map(start, PAGE, 0, handle).unwrap();
        release(handle).unwrap();
        assert_eq!(rig.driver().creation_flags(start + 5), Some((types, rdma)));
        tear_down(start, PAGE);
    }
}
