//! What the pool's work costs in driver calls and host waits.

use crate::rig::*;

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
fn work_on_the_home_stream_needs_no_event_and_no_wait() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let saxpy = Saxpy::load(&context);
    for home in [context.default_stream(), context.new_stream().unwrap()] {
        let pool = pool_on(&home);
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
    stream.memcpy_dtoh(&x, &mut host).unwrap();
    assert_eq!(driver.calls_to("cuStreamSynchronize"), before + 2);
}

#[test]
fn readers_do_not_wait_for_each_other() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    let [source, mut copy] = [7u8, 0].map(|value| pool.alloc_from_slice(&[value]).unwrap());
    side.memcpy_dtod(&source, &mut copy).unwrap();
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
