//! What the pool's work costs in driver calls and host waits.

use crate::{
    foreign_graphs::captured,
    graphs::{capture, launch},
    rig::*,
};
use cudarc::driver::{CudaSlice, CudaStream, LaunchConfig, PushKernelArg};

#[test]
fn warm_allocation_and_drop_make_no_driver_call() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    for home in [context.default_stream(), context.new_stream().unwrap()] {
        for growth in GROWTHS {
            let pool = builder_on(&home).growth(growth).build().unwrap();
            let step = || drop([100, MIB, 5 * MIB, 0].map(|size| pool.alloc_bytes(size).unwrap()));
            step();
            let calls = driver.calls();
            (0..10).for_each(|_| step());
            assert_eq!(driver.calls(), calls);
        }
    }
}

#[test]
fn work_on_the_home_stream_needs_no_new_event_and_no_wait() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let saxpy = Saxpy::load(&context);
    for home in [context.default_stream(), context.new_stream().unwrap()] {
        let pool = pool_on(&home);
        home.memset_zeros(&mut pool.alloc_zeroed::<f32>(8).unwrap()).unwrap();
        home.synchronize().unwrap();
        let costs = || (driver.calls_to("cuEventCreate"), driver.host_waits());
        let before = costs();
        let [mut x, mut y] = [8; 2].map(|len| pool.alloc_zeroed::<f32>(len).unwrap());
        home.memset_zeros(&mut x).unwrap();
        saxpy.add(&home, &x, &mut y).unwrap();
        x.copy_from(&y).unwrap();
        let calls = driver.calls();
        drop((x, y));
        assert_eq!((costs(), driver.calls(), driver.pending_work()), (before, calls, 5));
    }
}

#[test]
fn the_host_does_not_wait_for_a_created_stream() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    let waits = driver.host_waits();
    for _ in 0..3 {
        side.memset_zeros(&mut pool.alloc_zeroed::<u8>(MIB).unwrap()).unwrap();
    }
    assert_eq!((driver.host_waits(), driver.pending_work()), (waits, 6));
}

#[test]
fn the_host_waits_for_copies_with_host_buffers() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, stream) = (gpu.stand_in().unwrap(), context().default_stream());
    let host = device_buddy::Pool::builder(device_buddy::backend::Host::new()).build().unwrap();
    let (mut host, mut x) =
        (host.alloc_zeroed::<f32>(LEN).unwrap(), filled(&pool_on(&stream), 1.0));
    let before = driver.calls_to("cuStreamSynchronize");
    stream.memcpy_htod(&host, &mut x).unwrap();
    assert_eq!(driver.pending_work(), 0);
    x.memcpy_dtoh(&stream, &mut host).unwrap();
    assert_eq!(driver.calls_to("cuStreamSynchronize"), before + 2);
}

#[test]
fn readers_do_not_wait_for_each_other() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    let [source, mut copy] = [7u8, 0].map(|value| pool.alloc_from_slice(&[value]).unwrap());
    source.memcpy_dtod(&side, &mut copy).unwrap();
    assert_eq!((source.read_to_vec().unwrap(), driver.pending_work()), (vec![7], 1));
}

#[test]
fn a_huge_block_goes_back_once_its_work_has_ended() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, home) = (gpu.stand_in().unwrap(), context().default_stream());
    let pool = builder_on(&home).huge_threshold(4 * MIB).build().unwrap();
    drop(pool.alloc_zeroed::<u8>(4 * MIB).unwrap());
    drop(pool.alloc_bytes(1).unwrap());
    assert_eq!((driver.used_memory(0), driver.host_waits()), (6 * MIB, 0));
    home.synchronize().unwrap();
    drop(pool.alloc_bytes(MIB).unwrap());
    assert_eq!((driver.used_memory(0), pool.stats().reserved_bytes), (2 * MIB, 2 * MIB));
}

fn add_slices(saxpy: &Saxpy, stream: &CudaStream, x: &CudaSlice<f32>, y: &mut CudaSlice<f32>) {
    let mut launch = stream.launch_builder(&saxpy.0);
    launch.arg(&1.0f32).arg(x).arg(y).arg(&(LEN as u32));
    // SAFETY: the arguments match the kernel, and hold at least `LEN` values.
    unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.unwrap();
}

/// The driver calls of `work` once it is warm.
pub fn calls_of(driver: &stand_in_cuda::StandIn, mut work: impl FnMut()) -> u64 {
    (0..8).for_each(|_| work());
    let before = driver.calls();
    (0..8).for_each(|_| work());
    (driver.calls() - before).div_ceil(8)
}

#[test]
fn a_launch_makes_no_more_calls_than_with_cudarcs_slices() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (saxpy, side) = (Saxpy::load(&context), context.new_stream().unwrap());
    for home in [context.default_stream(), context.new_stream().unwrap()] {
        let (pool, given) = (pool_on(&home), context.new_stream().unwrap());
        let _holds_it = pool.on_stream(&given).unwrap();
        for stream in [&home, &side, &given, &context.per_thread_stream()] {
            let [x, mut y] = [LEN; 2].map(|len| home.alloc_zeros::<f32>(len).unwrap());
            let theirs = calls_of(driver, || add_slices(&saxpy, stream, &x, &mut y));
            let [x, mut y] = [1.0; 2].map(|value| filled(&pool, value));
            let plain = calls_of(driver, || saxpy.add_plainly(stream, &x, &mut y).unwrap());
            let explicit = calls_of(driver, || saxpy.add(stream, &x, &mut y).unwrap());
            // Each `OnStream` follows any earlier stream with that handle, unless a pool has been given this one.
            let most = if std::ptr::eq(stream, &side) { theirs + 4 } else { theirs };
            assert!(plain <= theirs && explicit <= most, "{plain} and {explicit} against {theirs}");
        }
    }
}

#[test]
fn nor_does_a_buffer_that_is_written_on_several_streams_in_turn() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (saxpy, all) = (Saxpy::load(&context), [(); 41].map(|()| context.new_stream().unwrap()));
    for streams in [&all[..2], &all[1..5], &all[1..]] {
        let [x, mut y] = [LEN; 2].map(|len| all[0].alloc_zeros::<f32>(len).unwrap());
        let theirs =
            calls_of(driver, || streams.iter().for_each(|it| add_slices(&saxpy, it, &x, &mut y)));
        let pool = pool_on(&all[0]);
        let [x, mut y] = [1.0; 2].map(|value| filled(&pool, value));
        let ours = calls_of(driver, || {
            streams.iter().for_each(|it| saxpy.add_plainly(it, &x, &mut y).unwrap())
        });
        assert!(ours <= theirs, "{ours} against {theirs}");
    }
}

#[test]
fn nor_does_a_buffer_that_live_graphs_write() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
    let [x, mut y] = [1.0, 0.0].map(|value| filled(&pool, value));
    let mut graphs = [(); 4].map(|()| capture(&pool, |_| saxpy.add(&home, &x, &mut y)).0);
    for graph in &mut graphs {
        launch(graph);
        let calls = calls_of(driver, || saxpy.add_plainly(&side, &x, &mut y).unwrap());
        assert!(calls <= 12, "{calls}");
    }
    assert_all(&y, 4.0 * 17.0);
}

#[test]
fn a_graph_of_cudarcs_costs_one_wait_for_its_stream() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
    let [mut x, mut y] = [1.0, 0.0].map(|value| filled(&pool, value));
    let _graph = captured(&home, || Ok(home.memset_zeros(&mut x)?));
    let calls = calls_of(driver, || saxpy.add_plainly(&side, &x, &mut y).unwrap());
    assert!(calls <= 14, "{calls}");
}

#[test]
fn with_no_event_tracking_a_buffer_adds_one_call_to_a_launch() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    // SAFETY: there are no slices.
    unsafe { context.disable_event_tracking() };
    let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
    for stream in [&home, &side] {
        let [x, mut y] = [1.0; 2].map(|value| pool.alloc_from_slice(&[value; LEN]).unwrap());
        home.synchronize().unwrap();
        assert_eq!(calls_of(driver, || saxpy.add_plainly(stream, &x, &mut y).unwrap()), 2 + 2);
        stream.synchronize().unwrap();
    }
}

#[test]
fn a_buffer_from_a_producer_to_a_consumer_makes_fewer_calls_than_cudarcs() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let [producer, consumer] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&producer), Saxpy::load(&context));
    let mut sum = consumer.alloc_zeros::<f32>(LEN).unwrap();
    let theirs = calls_of(driver, || {
        add_slices(&saxpy, &consumer, &producer.alloc_zeros(2 * MIB).unwrap(), &mut sum);
    });
    let mut sum = filled(&pool, 0.0);
    for (is_plain, keeps_up) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut hand_over = || {
            let x = pool.alloc_zeroed(2 * MIB).unwrap();
            match is_plain {
                true => saxpy.add_plainly(&consumer, &x, &mut sum).unwrap(),
                false => saxpy.add(&consumer, &x, &mut sum).unwrap(),
            }
            keeps_up.then(|| driver.run_pending());
        };
        let ours = calls_of(driver, &mut hand_over);
        assert!(ours < theirs, "{ours} against {theirs}");
        let created = driver.calls_to("cuEventCreate");
        hand_over();
        assert_eq!(driver.calls_to("cuEventCreate"), created);
    }
}
