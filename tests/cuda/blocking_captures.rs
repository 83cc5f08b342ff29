//! A capture of a blocking stream, such as a per-thread one, bars the legacy stream. It may begin at any moment, so the
//! pool has to reach the memory of other threads and of the legacy stream without it.

use crate::{raw_streams::Raw, rig::*};
use cudarc::driver::{CudaContext, result, sys};
use device_buddy::{Pool, backend::Cuda};
use std::{sync::Arc, thread};

const ALL: usize = 2 * MIB - 4096;

fn per_thread(context: &Arc<CudaContext>) -> Raw {
    Raw::borrowed(context, 2)
}

/// Each way to leave a freed block with work pending on a stream that only the legacy stream names.
const FREES: [fn(&Pool<Cuda>); 5] = [
    |pool| drop(pool.alloc_zeroed::<u8>(ALL).unwrap()),
    |pool| {
        let buffer = pool.alloc_zeroed::<u8>(ALL).unwrap();
        per_thread(pool.stream().context()).fill(buffer.address(), ALL, 1);
    },
    |pool| {
        let stream = per_thread(pool.stream().context());
        stream.free(pool, stream.filled(pool, ALL, 1));
    },
    |pool| {
        let address = pool.alloc_raw(ALL).unwrap();
        per_thread(pool.stream().context()).fill(address, ALL, 1);
        // SAFETY: the block is this test's, and its work is on its home stream.
        unsafe { pool.free_raw(address) }.unwrap();
    },
    |pool| {
        let legacy = pool.on_stream(pool.stream().context().default_stream()).unwrap();
        drop(legacy.alloc_zeroed::<u8>(ALL).unwrap());
    },
];

/// Each call that needs that block's memory.
const NEEDS: [fn(Pool<Cuda>); 3] = [
    |pool| drop(pool.alloc_zeroed::<u8>(ALL).expect("the freed block is within reach")),
    |pool| _ = pool.trim(),
    drop,
];

/// Runs `need` with a capture beginning just before its driver call number `call`. False if it makes fewer.
fn survives(free: fn(&Pool<Cuda>), need: fn(Pool<Cuda>), call: u64) -> bool {
    let Some(gpu) = Gpu::acquire_stand_in() else { return false };
    let (driver, context) = (gpu.stand_in().unwrap(), context());
    let pool = tight_pool_on(&context.per_thread_stream());
    thread::scope(|all| all.spawn(|| free(&pool)).join().unwrap());
    let captured = result::stream::create(result::stream::StreamKind::Default).unwrap();

    let before = driver.calls();
    driver.capture_before(call, captured.addr());
    need(pool);
    driver.clear_faults();
    let has_raced = driver.calls() >= before + call;
    // SAFETY: the stream and the graph are this test's, and are not used again.
    unsafe {
        if has_raced {
            let graph = result::stream::end_capture(captured).expect("the capture stays valid");
            sys::cuGraphDestroy(graph).result().unwrap();
        }
        result::stream::destroy(captured).unwrap();
    }
    has_raced
}

#[test]
fn reaching_for_freed_memory_breaks_no_capture_that_begins_meanwhile() {
    for free in FREES {
        for need in NEEDS {
            (1..).take_while(|&call| survives(free, need, call)).for_each(drop);
        }
    }
}

#[test]
fn work_by_address_on_a_buffer_that_another_thread_drops_precedes_the_next_owner() {
    let _gpu = Gpu::acquire();
    let pool = tight_pool_on(&context().per_thread_stream());
    let work = || {
        let buffer = pool.alloc_zeroed::<u8>(ALL).unwrap();
        per_thread(pool.stream().context()).fill(buffer.address(), ALL, 1);
        buffer
    };
    drop(thread::scope(|all| all.spawn(work).join().unwrap()));
    assert!(pool.alloc_zeroed::<u8>(ALL).unwrap().read_to_vec().unwrap() == vec![0; ALL]);
}
