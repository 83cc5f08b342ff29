//! A pool that gives its pages back and keeps its addresses.

use super::{capture, launch, rig::*};
use crate::rig::refusal;
use device_buddy::{
    Buffer, Contents, Error, Growth, Pool,
    backend::{BackendError, Cuda},
    interop::cudarc::OnStream,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

fn sleep(pool: &Pool<Cuda>, contents: Contents) -> Result<usize, Error> {
    // SAFETY: these tests have one thread, and queue no work by address.
    unsafe { pool.sleep(contents) }
}

fn assert_every(buffer: &Buffer<f32, Cuda>, value: f32) {
    assert_eq!(buffer.read_to_vec().unwrap().into_iter().find(|&it| it != value), None);
}

#[test]
fn buffers_and_graphs_work_as_before_with_their_contents_saved_or_zero() {
    for (contents, kept) in [(Contents::Save, 1.0), (Contents::Discard, 0.0)] {
        let Some(gpu) = Gpu::acquire() else { return };
        let context = context();
        let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
        let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
        let (mut x, mut y) = (filled(&pool, 2.0), filled(&pool, 1.0));
        let mut cache = pool.alloc_growable::<f32>(64 * MIB).unwrap();
        cache.extend_from_slice(&vec![5.0; MIB]).unwrap();
        let (mut graph, ()) = capture(&pool, || saxpy.add(&home, &x, &mut y));
        saxpy.add(&side, &x, &mut y).unwrap();
        drop(pool.alloc_bytes(20 * MIB).unwrap());

        let reserved = pool.stats().reserved_bytes;
        assert_eq!(sleep(&pool, contents), Ok(reserved));
        assert_eq!((pool.stats().reserved_bytes, pool.stats().sleeping_bytes), (0, 6 * MIB));
        gpu.stand_in().inspect(|driver| assert_eq!(driver.used_memory(0), 0));
        pool.check().unwrap();
        pool.wake().unwrap();

        assert_all(&y, 3.0 * kept);
        assert_every(&cache.into_buffer(), 5.0 * kept);
        x.write_from(&[4.0; LEN]).unwrap();
        launch(&mut graph);
        assert_all(&y, 3.0 * kept + 4.0);
    }
}

#[test]
fn nothing_reaches_a_sleeping_buffer() {
    let Some(gpu) = Gpu::acquire() else { return };
    let (context, asleep) = (context(), Some(Error::Asleep));
    let home = context.new_stream().unwrap();
    let (pool, other) =
        (builder_on(&home).red_zones(true).poison(true).build().unwrap(), pool_on(&home));
    let (mut x, y, mut awake) = (filled(&pool, 1.0), filled(&pool, 1.0), filled(&other, 1.0));
    let mut cache = pool.alloc_growable::<f32>(MIB).unwrap();
    cache.reserve(LEN).unwrap();
    let (mut graph, _z) = capture(&pool, || Ok(pool.alloc_zeroed::<u8>(1)?));
    sleep(&pool, Contents::Discard).unwrap();

    let errors = [
        x.read_to_vec().err(),
        x.set_zero().err(),
        x.write_from(&[0.0; LEN]).err(),
        awake.copy_from(&x).err(),
        x.memcpy_dtoh(&home, &mut vec![0.0; LEN]).err(),
        lent(&x, |_| ()).err(),
        OnStream::read(&x, &home).err(),
        cache.push(1.0).err(),
        cache.reserve(2 * LEN).err(),
        pool.alloc_bytes(4 * LEN).err(),
        pool.trim().err(),
        pool.check_buffers().err(),
        // SAFETY: the launch is refused.
        unsafe { graph.launch() }.err(),
    ];
    errors.iter().enumerate().for_each(|(at, error)| assert_eq!(*error, asleep, "call {at}"));
    assert!(home.memset_zeros(&mut x).is_err());
    // cudarc was given a null address.
    gpu.stand_in().inspect(|driver| _ = driver.take_violations());
    let launch = || Saxpy::load(&context).add_plainly(&home, &y, &mut awake);
    assert!(catch_unwind(AssertUnwindSafe(launch)).is_err());
    drop((y, cache));
    pool.wake().and_then(|()| pool.check_buffers()).unwrap();
    assert_eq!(x.free(), Ok(()));
}

#[test]
fn a_wake_that_finds_too_little_memory_keeps_none_and_can_be_tried_again() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, home) = (gpu.stand_in().unwrap(), context().default_stream());
    let pool = pool_on(&home);
    let buffers = [1.0, 2.0].map(|value| pool.alloc_from_slice(&vec![value; 2 * MIB]).unwrap());
    sleep(&pool, Contents::Save).unwrap();
    driver.set_memory(0, 12 * MIB);
    assert_eq!(refusal(pool.wake()).requested, 16 * MIB);
    assert_eq!((pool.is_asleep(), driver.used_memory(0)), (true, 0));
    driver.set_memory(0, 16 * MIB);
    pool.wake().unwrap();
    buffers.iter().zip([1.0, 2.0]).for_each(|(buffer, value)| assert_every(buffer, value));
}

#[test]
fn any_driver_call_may_fail_through_sleep_and_wake() {
    for code in [CUDA_ERROR_UNKNOWN, 2] {
        for k in 1.. {
            let Some(gpu) = Gpu::acquire_stand_in() else { return };
            let pool =
                builder_on(&context().new_stream().unwrap()).limit(64 * MIB).build().unwrap();
            let (x, driver) =
                (pool.alloc_from_slice(&vec![7.0; MIB]).unwrap(), gpu.stand_in().unwrap());
            let calls = driver.calls();
            driver.fail_call(k, code);
            _ = sleep(&pool, Contents::Save).and_then(|_| pool.wake());
            driver.clear_faults();
            if driver.calls() < calls + k {
                break;
            }
            assert_eq!(pool.stats().reserved_bytes, driver.used_memory(0), "call {k}");
            pool.wake().unwrap();
            assert_every(&x, 7.0);
        }
    }
}

#[test]
fn a_pool_of_chunks_cannot_sleep() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let pool = builder_on(&context().default_stream()).growth(Growth::Chunks).build().unwrap();
    assert!(matches!(
        sleep(&pool, Contents::Save),
        Err(Error::Backend(BackendError::Unsupported(_)))
    ));
    assert_all(&filled(&pool, 1.0), 1.0);
}
