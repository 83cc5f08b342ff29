//! One pool that allocates for several streams, the per-thread one among them.

use crate::rig::*;
use cudarc::driver::{LaunchConfig, PushKernelArg};
use device_buddy::{Error, Pool, backend::Cuda};
use std::{sync::mpsc, thread};

#[test]
fn a_block_reaches_a_third_stream_only_after_the_first_ones_work() {
    for growth in GROWTHS {
        let Some(gpu) = Gpu::acquire() else { return };
        let context = context();
        let [a, b, c] = [(); 3].map(|()| context.new_stream().unwrap());
        let on_a = builder_on(&a).growth(growth).limit(MIB).build().unwrap();
        let [on_b, on_c] = [&b, &c].map(|stream| on_a.on_stream(stream).unwrap());
        let waits = gpu.stand_in().map(|driver| driver.host_waits());

        a.memcpy_htod(&[0xaa; LEN], &mut on_a.alloc_zeroed::<u8>(MIB).unwrap()).unwrap();
        let mut x = on_c.alloc_zeroed::<u8>(MIB).unwrap();
        assert_eq!(gpu.stand_in().map(|driver| driver.host_waits()), waits);
        drop(std::mem::replace(&mut x, on_c.alloc_zeroed(0).unwrap()));
        assert!(matches!(on_b.alloc_bytes(2 * MIB), Err(Error::OutOfMemory(_))));
        x = on_a.alloc_zeroed(MIB).unwrap();
        a.memcpy_htod(&[0xcc; LEN], &mut x).unwrap();
        c.synchronize().unwrap();
        assert_eq!(x.view(..LEN).unwrap().read_to_vec().unwrap(), [0xcc; LEN]);
    }
}

#[test]
fn the_blocks_of_destroyed_streams_merge_and_the_streams_are_let_go() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let pool = builder_on(&context.default_stream()).limit(8 * MIB).build().unwrap();
    let streams = [(); 8].map(|()| context.new_stream().unwrap());
    drop(streams.each_ref().map(|it| pool.on_stream(it).unwrap().alloc_zeroed::<u8>(MIB).unwrap()));
    let streams = streams.map(|stream| std::sync::Arc::downgrade(&stream));
    drop(pool.alloc_zeroed::<u8>(8 * MIB).unwrap());
    assert_eq!(pool.trim(), Ok(8 * MIB));
    assert!(streams.iter().all(|stream| stream.strong_count() == 0));
}

#[test]
fn a_host_far_ahead_keeps_two_streams_overlapping_in_twice_the_memory() {
    const STEPS: usize = 100;
    let run = |has_two_streams: bool| {
        let gpu = Gpu::acquire_stand_in()?;
        let (driver, context) = (gpu.stand_in().unwrap(), context());
        let producer = pool_on(&context.new_stream().unwrap());
        let consumer = match has_two_streams {
            true => context.new_stream().unwrap(),
            false => producer.stream().clone(),
        };
        let waits = driver.host_waits();
        for _ in 0..STEPS {
            consumer.memset_zeros(&mut producer.alloc_zeroed::<u8>(8 * MIB).unwrap()).unwrap();
        }
        assert_eq!(driver.host_waits(), waits);
        Some((producer.stats().peak_reserved_bytes, driver.critical_path()))
    };
    let Some((one, two)) = run(false).zip(run(true)) else { return };
    assert_eq!((one, two), ((8 * MIB, 2 * STEPS), (16 * MIB, STEPS + 1)));
}

fn per_thread_pool() -> Pool<Cuda> {
    builder_on(&context().per_thread_stream()).limit(2 * MIB).build().unwrap()
}

#[test]
fn the_per_thread_stream_reuses_its_own_blocks_with_no_call() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, pool) = (gpu.stand_in().unwrap(), per_thread_pool());
    let step = || drop([100, MIB].map(|size| pool.alloc_bytes(size).unwrap()));
    step();
    let calls = driver.calls();
    step();
    assert_eq!(driver.calls(), calls);
}

#[test]
fn a_block_of_one_threads_stream_is_ordered_before_another_gets_it() {
    for (size, has_ended) in [(256, false), (256, true), (MIB, false), (MIB, true)] {
        let Some(_gpu) = Gpu::acquire() else { return };
        let pool = per_thread_pool();
        let ((freed, has_freed), (wake, sleep)) = (mpsc::channel(), mpsc::channel::<()>());
        let first = thread::spawn({
            let pool = pool.clone();
            move || {
                drop(pool.alloc_zeroed::<u8>(size).unwrap());
                freed.send(()).unwrap();
                _ = has_ended || sleep.recv().is_ok();
            }
        });
        has_freed.recv().unwrap();
        let first = if has_ended { first.join().map(|()| None).unwrap() } else { Some(first) };

        let mut all = pool.alloc_zeroed::<u8>(2 * MIB).unwrap();
        pool.stream().memcpy_htod(&[7], &mut all).unwrap();
        pool.stream().context().synchronize().unwrap();
        assert_eq!(all.view(..1).unwrap().read_to_vec().unwrap(), [7]);
        drop(wake);
        first.into_iter().for_each(|first| first.join().unwrap());
    }
}

#[test]
fn a_buffer_of_the_per_thread_stream_can_be_used_and_freed_on_any_thread() {
    let Some(gpu) = Gpu::acquire() else { return };
    let pool = per_thread_pool();
    let (stream, saxpy) = (pool.stream(), Saxpy::load(pool.stream().context()));
    let waits = gpu.stand_in().map(|driver| driver.host_waits());
    let x = thread::scope(|scope| scope.spawn(|| filled(&pool, 1.0)).join().unwrap());
    let mut y = filled(&pool, 0.0);
    // More threads than a buffer keeps apart.
    for _ in 0..12 {
        let add = || {
            let (mut launch, len) = (stream.launch_builder(&saxpy.0), LEN as u32);
            launch.arg(&1.0f32).arg(&x).arg(&mut y).arg(&len);
            // SAFETY: the arguments match the kernel, and the per-thread handle is their home.
            unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }.unwrap();
        };
        thread::scope(|scope| _ = scope.spawn(add));
    }
    let sum = pool.alloc_uninit(LEN).unwrap().init_from(&y).unwrap();
    thread::spawn(move || drop((x, y))).join().unwrap();
    assert_eq!(gpu.stand_in().map(|driver| driver.host_waits()), waits);

    assert!(pool.alloc_bytes(2 * MIB).is_err());
    let _successors = [9.0; 3].map(|value| filled(&pool, value));
    assert_all(&sum, 12.0);
}

#[test]
fn a_recorded_use_delays_the_blocks_reuse() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let pool = builder_on(&context.new_stream().unwrap()).limit(256).build().unwrap();
    let side = pool.on_stream(context.new_stream().unwrap()).unwrap();
    let (x, mut seen) = (filled(&pool, 1.0), side.stream().alloc_zeros::<f32>(LEN).unwrap());
    pool.stream().synchronize().unwrap();
    {
        use cudarc::driver::{DevicePtrMut, result::memcpy_dtod_async};
        let (to, _guard) = seen.device_ptr_mut(side.stream());
        // SAFETY: both sides hold `LEN` values, and the use is recorded below.
        unsafe { memcpy_dtod_async(to, x.address() as u64, x.size(), side.stream().cu_stream()) }
            .unwrap();
    }
    x.record_use(&side).unwrap();
    drop(x);
    assert_all(&filled(&pool, 2.0), 2.0);
    assert_eq!(side.stream().clone_dtoh(&seen).unwrap(), [1.0; LEN]);
}
