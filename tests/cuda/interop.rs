//! Pooled buffers in cudarc's copies, launches and cuBLAS.

use crate::rig::*;
use cudarc::{
    cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N},
    driver::{DeviceSlice, LaunchConfig, PushKernelArg},
};
use device_buddy::{Pool, backend::Host, interop::cudarc::OnStream};
use half::f16;

#[test]
fn copies_go_to_and_from_the_host_and_cudarcs_own_slices() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let stream = context().default_stream();
    let mut pooled = pool_on(&stream).alloc_zeroed::<i32>(3).unwrap();
    assert_eq!((pooled.num_bytes(), pooled.stream()), (12, &stream));

    stream.memcpy_htod(&[1, 2, 3], &mut pooled).unwrap();
    let mut native = pooled.clone_dtod(&stream).unwrap();
    assert_eq!(stream.clone_dtoh(&native).unwrap(), [1, 2, 3]);

    stream.memcpy_htod(&[4, 5, 6], &mut native).unwrap();
    stream.memcpy_dtod(&native, &mut pooled).unwrap();
    let mut host = [0; 3];
    pooled.memcpy_dtoh(&stream, &mut host).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(host, [4, 5, 6]);
}

#[test]
fn host_buffers_serve_as_the_host_side() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let stream = context().default_stream();
    let host = Pool::builder(Host::new()).build().unwrap();
    let values = [0.5, -3.0].map(f16::from_f32);
    let mut device = pool_on(&stream).alloc_zeroed::<f16>(2).unwrap();
    stream.memcpy_htod(&host.alloc_from_slice(&values).unwrap(), &mut device).unwrap();
    let mut back = host.alloc_zeroed(2).unwrap();
    device.memcpy_dtoh(&stream, &mut back).unwrap();
    assert_eq!(*back, values);
}

#[test]
fn the_pools_own_copies_are_done_with_pinned_memory_when_they_return() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    // SAFETY: it is filled before it is read.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(4) }.unwrap();
    let host = pinned.as_mut_slice().unwrap();
    host.fill(1);
    let buffer = pool_on(&context.default_stream()).alloc_from_slice(host).unwrap();
    host.fill(2);
    buffer.read_into(host).unwrap();
    assert_eq!(host, [1; 4]);
}

#[test]
fn views_and_shared_ranges_reach_only_their_own_elements() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let stream = context().default_stream();
    let mut buffer = pool_on(&stream).alloc_from_slice(&[1u16, 2, 3, 4, 5, 6]).unwrap();
    stream.memset_zeros(&mut buffer.view_mut(1..3).unwrap()).unwrap();
    let (front, mut back) = buffer.split_mut_at(4).unwrap();
    front.view(2..).unwrap().memcpy_dtod(&stream, &mut back).unwrap();
    assert_eq!(stream.clone_dtoh(&readable(&front)).unwrap(), [1, 0, 0, 4]);
    let tail = buffer.into_shared().share(3..).unwrap();
    assert_eq!(tail.clone_dtoh(&stream).unwrap(), [4, 0, 4]);
}

#[test]
fn empty_buffers_pass_through_cudarc() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let mut empty = pool_on(&context.default_stream()).alloc_zeroed::<f32>(0).unwrap();
    let side = context.new_stream().unwrap();
    side.memset_zeros(&mut empty).unwrap();
    assert_eq!(side.clone_dtoh(&readable(&empty)).unwrap(), [0.0f32; 0]);
    assert_eq!(empty.clone_dtoh(&side).unwrap(), [0.0f32; 0]);
}

#[test]
fn the_launch_builder_takes_every_kind_of_buffer() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let stream = context().new_stream().unwrap();
    let (pool, saxpy) = (pool_on(&stream), Saxpy::load(stream.context()));
    macro_rules! saxpy {
        ($a:literal, $x:expr, $y:expr) => {{
            let mut launch = stream.launch_builder(&saxpy.0);
            launch.arg(&$a).arg($x).arg($y).arg(&2u32);
            // SAFETY: the arguments match the kernel, and hold two values of this stream's pool.
            unsafe { launch.launch(LaunchConfig::for_num_elems(2)) }.unwrap();
        }};
    }
    let x = pool.alloc_from_slice(&[1.0f32, 2.0, 3.0]).unwrap();
    let mut y = pool.alloc_zeroed::<f32>(4).unwrap();

    saxpy!(2.0f32, &x, &mut y);
    assert_eq!(y.read_to_vec().unwrap(), [2.0, 4.0, 0.0, 0.0]);
    let (mut front, mut back) = y.split_mut_at(2).unwrap();
    let view = x.view(1..).unwrap();
    saxpy!(10.0f32, &view, &mut back);
    saxpy!(1.0f32, &back, &mut front);
    let shared = x.into_shared().share(1..).unwrap();
    saxpy!(100.0f32, &shared, &mut back);
    assert_eq!(y.read_to_vec().unwrap(), [22.0, 34.0, 220.0, 330.0]);
}

#[test]
fn a_launch_on_the_home_stream_follows_work_elsewhere() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let [home, writer, reader] = [(); 3].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
    let [mut x, mut y, mut old_y] =
        [0.0f32, 5.0, 0.0].map(|it| pool.alloc_from_slice(&[it]).unwrap());
    writer.memcpy_htod(&[2.0], &mut x).unwrap();
    reader.memcpy_dtod(&readable(&y), &mut old_y).unwrap();

    let mut launch = home.launch_builder(&saxpy.0);
    launch.arg(&3.0f32).arg(&x).arg(&mut y).arg(&1u32);
    // SAFETY: the arguments match the kernel, and hold one value of this stream's pool.
    unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
    assert_eq!([y, old_y].map(|it| it.read_to_vec().unwrap()), [[11.0], [5.0]]);
}

#[test]
fn a_kernel_on_another_stream_can_fill_an_uninitialised_buffer() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    let (saxpy, x) = (Saxpy::load(&context), pool.alloc_from_slice(&[4.0f32]).unwrap());
    // The kernel adds to its output, so it is given a block whose last owner is zeroing it.
    let address = pool.alloc_zeroed::<f32>(1).unwrap().address();
    let mut y = pool.alloc_uninit::<f32>(1).unwrap();
    assert_eq!(y.address(), address);
    {
        let (x, y) = (OnStream::read(&x, &side).unwrap(), OnStream::fill(&mut y, &side).unwrap());
        let mut launch = side.launch_builder(&saxpy.0);
        launch.arg(&2.0f32).arg(&x).arg(&y).arg(&1u32);
        // SAFETY: the arguments match the kernel, and hold one value each.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
    }
    // SAFETY: the kernel writes its one element.
    assert_eq!(unsafe { y.assume_init() }.read_to_vec().unwrap(), [8.0]);
}

#[test]
fn cublas_multiplies_pooled_matrices_on_any_stream() {
    let Some(_gpu) = Gpu::acquire() else { return };
    if !Gpu::has_cublas() {
        return eprintln!("skipped: the real driver has no cuBLAS");
    }
    let context = context();
    let home = context.default_stream();
    let pool = pool_on(&home);
    for stream in [home, context.new_stream().unwrap()] {
        // By columns: A is [1 2; 3 4] and B is [5 6; 7 8].
        let both = pool.alloc_from_slice(&[1.0f32, 3.0, 2.0, 4.0, 5.0, 7.0, 6.0, 8.0]).unwrap();
        let both = both.into_shared();
        let (a, b) = (both.share(..4).unwrap(), both.view(4..).unwrap());
        let mut c = pool.alloc_zeroed::<f32>(4).unwrap();
        let (transa, transb, [m, n, k, lda, ldb, ldc]) = (CUBLAS_OP_N, CUBLAS_OP_N, [2; 6]);
        let config = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 1.0, ldc };
        let blas = CudaBlas::new(stream).unwrap();
        // SAFETY: each buffer holds a 2 by 2 matrix.
        unsafe { blas.gemm(config, &a.as_device_ptr(), &b.as_device_ptr(), &mut c) }.unwrap();
        drop((a, both));
        let _reuse = pool.alloc_zeroed::<f32>(8).unwrap();
        assert_eq!(c.read_to_vec().unwrap(), [19.0, 43.0, 22.0, 50.0]);
    }
}

#[test]
fn a_copy_out_of_a_buffer_has_the_buffers_length() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    let [x, _neighbour] = [1.0, 2.0].map(|value| filled(&pool, value));
    let expected = [[1.0; LEN], [9.0; LEN]].concat();

    let mut host = vec![9.0; 2 * LEN];
    let mut slice = side.clone_htod(&host).unwrap();
    x.memcpy_dtoh(&side, &mut host).unwrap();
    x.memcpy_dtod(&side, &mut slice).unwrap();
    assert_eq!([&side.clone_dtoh(&slice).unwrap(), &host], [&expected; 2]);

    for too_short in
        [x.memcpy_dtoh(&side, &mut [0.0]), x.memcpy_dtod(&side, &mut slice.slice_mut(..1))]
    {
        assert!(matches!(
            too_short,
            Err(device_buddy::Error::LengthMismatch { from: LEN, to: 1, .. })
        ));
    }
}

#[test]
fn a_copy_to_another_devices_slice_precedes_the_blocks_reuse() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let Some(far) = other_context().map(|it| it.new_stream().unwrap()) else { return };
    let pool = tight_pool_on(&context().default_stream());
    let x = filled(&pool, 1.0);
    let copy = x.clone_dtod(&far).unwrap();
    assert_all(&recycle(&pool, x, 2.0), 2.0);
    assert_eq!(far.clone_dtoh(&copy).unwrap(), [1.0; LEN]);
}
