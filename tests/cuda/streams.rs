//! Memory that one stream has used reaches another only after that work.

use crate::rig::*;
use cudarc::driver::{CudaContext, CudaStream};
use device_buddy::{Error, interop::cudarc::OnStream};
use std::{sync::Arc, thread};

type Make = fn(&Arc<CudaContext>) -> Arc<CudaStream>;

const CREATED: Make = |context| context.new_stream().unwrap();

/// Runs `test` for each kind of home stream, with cudarc's event tracking on and off.
fn with_each_home(test: impl Fn(&Arc<CudaStream>)) {
    for is_tracking in [true, false] {
        for (name, home) in [("default", CudaContext::default_stream as Make), ("created", CREATED)]
        {
            let Some(_gpu) = Gpu::acquire() else { return };
            println!("home stream: {name}; tracking: {is_tracking}");
            let context = context();
            if !is_tracking {
                // SAFETY: these tests make no `CudaSlice`.
                unsafe { context.disable_event_tracking() };
            }
            test(&home(&context));
            context.check_err().unwrap();
        }
    }
}

/// The same, with each kind of second stream on the same device.
fn with_each_pair(test: impl Fn(&Arc<CudaStream>, Arc<CudaStream>)) {
    let sides: [(_, Make); 4] = [
        ("created", CREATED),
        ("default", CudaContext::default_stream),
        ("per-thread", CudaContext::per_thread_stream),
        ("created through another wrapper of the context", |_| CREATED(&context())),
    ];
    for (name, side) in sides {
        println!("other stream: {name}");
        with_each_home(|home| {
            let side = side(home.context());
            stall(&side);
            test(home, side);
        });
    }
}

#[test]
fn a_freed_block_is_reused_only_after_a_write_elsewhere() {
    with_each_pair(|home, side| {
        let pool = tight_pool_on(home);
        let mut first = filled(&pool, 1.0);
        side.memcpy_htod(&[2.0; LEN], &mut first).unwrap();
        let second = recycle(&pool, first, 3.0);
        side.synchronize().unwrap();
        assert_all(&second, 3.0);
    });
}

#[test]
fn a_freed_block_is_reused_only_after_a_read_elsewhere() {
    with_each_pair(|home, side| {
        let pool = tight_pool_on(home);
        let (source, mut copy) = (filled(&pool, 1.0), filled(&pool, 0.0));
        side.memcpy_dtod(&readable(&source), &mut copy).unwrap();
        assert_all(&recycle(&pool, source, 2.0), 2.0);
        assert_all(&copy, 1.0);
    });
}

#[test]
fn freeing_by_hand_or_by_address_orders_the_same_way() {
    with_each_pair(|home, side| {
        let pool = tight_pool_on(home);
        let [mut by_hand, mut by_address] = [1.0; 2].map(|value| filled(&pool, value));
        side.memset_zeros(&mut by_hand).unwrap();
        by_hand.free().unwrap();
        let first = filled(&pool, 2.0);
        side.memset_zeros(&mut by_address).unwrap();
        // SAFETY: the block is ours, and `into_raw` has made the home stream wait for its work.
        unsafe { pool.free_raw(by_address.into_raw()) }.unwrap();
        assert_all(&filled(&pool, 3.0), 3.0);
        assert_all(&first, 2.0);
    });
}

#[test]
fn one_buffer_passes_from_stream_to_stream() {
    with_each_pair(|home, side| {
        let (pool, saxpy) = (tight_pool_on(home), Saxpy::load(home.context()));
        let third = CREATED(home.context());
        let (mut x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        // Each step reads what the last one wrote, and writes what it read.
        for stream in [&side, &third, home, &third, &side, &side] {
            saxpy.add(stream, &x, &mut y).unwrap();
            std::mem::swap(&mut x, &mut y);
        }
        y.set_zero().unwrap();
        assert_all(&x, 13.0);
    });
}

#[test]
fn the_order_survives_merging_and_a_refused_request() {
    with_each_pair(|home, side| {
        let pool = builder_on(home).limit(MIB).build().unwrap();
        let third = CREATED(home.context());
        let [mut left, right] = [MIB / 2; 2].map(|size| pool.alloc_zeroed::<u8>(size).unwrap());
        side.memcpy_htod(&[0xaa; LEN], &mut left).unwrap();
        drop((left, right));
        assert!(matches!(pool.alloc_bytes(2 * MIB), Err(Error::OutOfMemory(_))));

        // SAFETY: only the bytes that the copy below writes are read.
        let mut whole = unsafe { pool.alloc_bytes(MIB).unwrap().assume_init() };
        third.memcpy_htod(&[0xcc; LEN], &mut whole).unwrap();
        side.synchronize().unwrap();
        assert_eq!(whole.view(..LEN).unwrap().read_to_vec().unwrap(), [0xcc; LEN]);
    });
}

#[test]
fn the_halves_of_a_buffer_can_be_on_two_streams() {
    with_each_pair(|home, side| {
        let (pool, third) = (tight_pool_on(home), CREATED(home.context()));
        let mut buffer = pool.alloc_zeroed::<u8>(4).unwrap();
        let (mut front, mut back) = buffer.split_mut_at(2).unwrap();
        side.memcpy_htod(&[1, 2], &mut front).unwrap();
        third.memcpy_htod(&[3, 4], &mut back).unwrap();
        assert_eq!(buffer.read_to_vec().unwrap(), [1, 2, 3, 4]);
    });
}

#[test]
fn streams_may_be_destroyed_before_their_buffers() {
    with_each_home(|home| {
        let pool = builder_on(home).limit(8 * MIB).build().unwrap();
        let held = [MIB; 8].map(|size| {
            let mut buffer = pool.alloc_zeroed::<u8>(size).unwrap();
            CREATED(home.context()).memset_zeros(&mut buffer).unwrap();
            buffer
        });
        drop(held);
        pool.alloc_zeroed::<u8>(8 * MIB).unwrap();
    });
}

#[test]
fn a_new_stream_with_an_old_handle_does_not_hide_the_old_work() {
    with_each_home(|home| {
        let (pool, _keeps_tracking_on) = (tight_pool_on(home), CREATED(home.context()));
        let (source, mut copies) = (filled(&pool, 1.0), [0.0; 3].map(|it| filled(&pool, it)));
        for copy in &mut copies {
            CREATED(home.context()).memcpy_dtod(&readable(&source), copy).unwrap();
        }
        assert_all(&recycle(&pool, source, 2.0), 2.0);
        copies.iter().for_each(|copy| assert_all(copy, 1.0));
    });
}

#[test]
fn threads_read_one_buffer_on_their_own_streams_and_end() {
    for make in [CudaContext::per_thread_stream as Make, CREATED] {
        with_each_home(|home| {
            let (pool, _keeps_tracking_on) = (tight_pool_on(home), CREATED(home.context()));
            let source = filled(&pool, 1.0);
            let mut copies = [0.0; 4].map(|value| filled(&pool, value));
            thread::scope(|scope| {
                for copy in &mut copies {
                    scope.spawn(|| source.memcpy_dtod(&make(home.context()), copy).unwrap());
                }
            });
            assert_all(&recycle(&pool, source, 2.0), 2.0);
            copies.iter().for_each(|copy| assert_all(copy, 1.0));
        });
    }
}

#[test]
fn the_per_thread_handle_is_another_stream_on_each_thread() {
    with_each_home(|home| {
        let (pool, saxpy) = (tight_pool_on(home), Saxpy::load(home.context()));
        let _keeps_tracking_on = CREATED(home.context());
        let per_thread = home.context().per_thread_stream();
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        for _ in 0..3 {
            thread::scope(|scope| _ = scope.spawn(|| saxpy.add(&per_thread, &x, &mut y).unwrap()));
        }
        assert_eq!(y.clone_dtoh(&per_thread).unwrap(), [3.0; LEN]);
    });
}

#[test]
fn a_use_on_one_threads_stream_does_not_hide_an_overlapping_one() {
    with_each_home(|home| {
        let (pool, saxpy) = (tight_pool_on(home), Saxpy::load(home.context()));
        let _keeps_tracking_on = CREATED(home.context());
        let per_thread = home.context().per_thread_stream();
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        // This thread's use begins before the other's, and is noted after it.
        let outer = OnStream::read(&x, &per_thread).unwrap();
        thread::scope(|scope| _ = scope.spawn(|| saxpy.add(&per_thread, &x, &mut y).unwrap()));
        drop(outer);
        assert_all(&recycle(&pool, x, 2.0), 2.0);
        assert_all(&y, 1.0);
    });
}

#[test]
fn a_stream_of_another_device_is_ordered_too() {
    for make in [CudaContext::default_stream as Make, CREATED] {
        with_each_home(|home| {
            let Some(far) = other_context().map(|context| make(&context)) else { return };
            let pool = builder_on(home)
                .growth(device_buddy::Growth::Chunks)
                .limit(2 * MIB)
                .build()
                .unwrap();
            let mut buffer = filled(&pool, 1.0);
            assert_eq!(buffer.clone_dtoh(&far).unwrap(), [1.0; LEN]);
            far.memcpy_htod(&[2.0; LEN], &mut buffer).unwrap();
            let successor = recycle(&pool, buffer, 3.0);
            far.synchronize().unwrap();
            assert_all(&successor, 3.0);
        });
    }
}

#[test]
fn a_copy_between_pools_is_ordered_on_both_sides() {
    let far_homes: [fn() -> Option<Arc<CudaContext>>; 2] = [|| Some(context()), other_context];
    for (far_context, growth) in far_homes.into_iter().flat_map(|it| GROWTHS.map(|g| (it, g))) {
        with_each_pair(|home, side| {
            let Some(far_home) = far_context().map(|context| CREATED(&context)) else { return };
            let [near, far] =
                [home, &far_home].map(|it| builder_on(it).growth(growth).limit(2 * MIB).build());
            let (near, far) = (near.unwrap(), far.unwrap());
            let (mut source, mut target) = (filled(&near, 1.0), filled(&far, 0.0));
            target.copy_from(&source).unwrap();
            side.memcpy_htod(&[2.0; LEN], &mut source).unwrap();
            let second = far.alloc_uninit(LEN).unwrap().init_from(&source).unwrap();
            assert_all(&recycle(&near, source, 3.0), 3.0);
            assert_all(&target, 1.0);
            assert_all(&second, 2.0);
        });
    }
}

#[test]
fn memory_goes_back_to_the_driver_only_after_all_work_on_it() {
    for growth in GROWTHS {
        with_each_pair(|home, side| {
            let pool = builder_on(home).growth(growth).huge_threshold(4 * MIB).build().unwrap();
            let use_and_drop =
                |size| side.memset_zeros(&mut pool.alloc_zeroed::<u8>(size).unwrap());
            use_and_drop(MIB).unwrap();
            assert_eq!(pool.trim(), Ok(2 * MIB));
            use_and_drop(4 * MIB).unwrap();
            use_and_drop(MIB).unwrap();
        });
    }
}
