//! wgpu's rules and limits, each with its way round.

use crate::rig::*;
use device_buddy::{
    Error, Reason,
    backend::Wgpu,
    interop::wgpu::{CommandScope, ScopeError},
};

on_adapter!(
    wgpu_refuses_a_copy_within_a_chunk_and_ours_is_staged,
    wgpu_refuses_a_chunk_that_is_read_only_and_writable,
    three_ways_avoid_staging_a_shared_chunk_each_time,
    buffers_are_kept_apart_from_several_and_reuse_their_chunks,
    keeping_apart_in_a_loop_reuses_one_block,
    keeping_apart_respects_the_limit_and_the_other_terms,
    a_small_limit_holds_several_chunks,
    a_chunk_that_has_gone_keeps_nothing_away,
    the_devices_limits_are_respected,
);

fn wgpu_refuses_a_copy_within_a_chunk_and_ours_is_staged(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let x = pool.alloc_from_slice(&ramp(64, 1)).unwrap();
    let mut y = pool.alloc_zeroed::<u32>(64).unwrap();
    for is_raw in [true, false] {
        let mut scope = CommandScope::new(&pool).unwrap();
        let (source, target) = (scope.read(&x).unwrap(), scope.write(&mut y).unwrap());
        if is_raw {
            // SAFETY: only the given ranges are used, in this scope.
            let recorded = unsafe {
                scope.with_raw([source, target], |encoder, [from, to]| {
                    encoder.copy_buffer_to_buffer(
                        from.buffer,
                        from.offset,
                        to.buffer,
                        to.offset,
                        256,
                    );
                })
            };
            let message = recorded.and(scope.submit()).unwrap_err().to_string();
            assert!(message.contains("same buffer"), "{message}");
        } else {
            scope.copy(target, source).and(scope.submit()).unwrap();
        }
        assert_eq!(y.read_to_vec().unwrap(), ramp(64, (!is_raw).into()));
    }
}

fn wgpu_refuses_a_chunk_that_is_read_only_and_writable(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let mut scope = CommandScope::new(&pool).unwrap();
    // As writable bindings they get past the scope's own check.
    let both = [(); 2].map(|()| scope.temporary::<u32>(64, &[]).unwrap());
    let outcome = scope.dispatch(&axpy(wgpu, "read"), &both, [1; 3]).and(scope.submit());
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("conflicting usages"), "{message}");
}

fn three_ways_avoid_staging_a_shared_chunk_each_time(wgpu: &Wgpu) {
    let (pool, reading, writing) = (pool(wgpu), axpy(wgpu, "read"), axpy(wgpu, "read_write"));
    let mut x = pool.alloc_from_slice(&ramp(64, 1)).unwrap();
    let mut near = pool.alloc_zeroed::<u32>(64).unwrap();
    let mut far = pool.apart_from(&x).alloc_zeroed::<u32>(64).unwrap();
    assert!(x.handle() == near.handle() && x.handle() != far.handle());

    let mut scope = CommandScope::new(&pool).unwrap();
    let [input, beside, apart] = [&mut x, &mut near, &mut far].map(|it| scope.write(it).unwrap());
    scope.dispatch(&reading, &[input.read_only(), apart], [1; 3]).unwrap();
    let copy = scope.staged(input, &[beside]).unwrap();
    scope.dispatch(&reading, &[copy, beside], [1; 3]).unwrap();
    scope.dispatch(&writing, &[input, beside], [1; 3]).unwrap();
    scope.submit().unwrap();
    assert_eq!(far.read_to_vec().unwrap(), ramp(64, 2));
    assert_eq!(near.read_to_vec().unwrap(), ramp(64, 4));
    assert_eq!(pool.stats().staged_bytes, 256);
}

fn buffers_are_kept_apart_from_several_and_reuse_their_chunks(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let a = pool.alloc_zeroed::<u8>(100).unwrap();
    let b = pool.apart_from(&a).alloc_zeroed::<u8>(100).unwrap();
    let (neither, mut random) = (pool.apart_from(&a).apart_from(&b), fastrand::Rng::with_seed(1));
    let _anchor = neither.alloc_bytes(1).unwrap();
    for _ in 0..200 {
        let (size, align) = (random.usize(1..100 * KIB), 1 << random.u32(..16));
        // This leaves a block of just that size in the thread's cache.
        drop(pool.alloc_bytes(size).unwrap());
        let c = neither.alloc_aligned::<u8>(size, align).unwrap();
        assert!(c.handle() != a.handle() && c.handle() != b.handle());
        assert!(c.address().is_multiple_of(align));
    }
    pool.check().unwrap();
    assert_eq!(pool.stats().chunks, 3);
}

fn keeping_apart_in_a_loop_reuses_one_block(wgpu: &Wgpu) {
    let pool = device_buddy::Pool::builder(wgpu.clone()).build().unwrap();
    let input = pool.alloc_zeroed::<u8>(100).unwrap();
    let apart = pool.apart_from(&input);
    // They leave less of their chunk than a cache may hold.
    let _outputs = [MIB; 24].map(|size| apart.alloc_bytes(size).unwrap());
    let calls = pool.stats().backend_calls;
    (0..1000).for_each(|_| drop(apart.alloc_bytes(64 * KIB).unwrap()));
    assert_eq!((pool.stats().backend_calls, pool.thread_cached_bytes()), (calls, 64 * KIB));
}

fn keeping_apart_respects_the_limit_and_the_other_terms(wgpu: &Wgpu) {
    let pool = builder(wgpu).limit(4 * MIB).red_zones(true).build().unwrap();
    let a = pool.alloc_zeroed::<u8>(100).unwrap();
    let budget = pool.budget("outputs", KIB).apart_from(&a);
    let b = budget.alloc_zeroed::<u8>(KIB).unwrap();
    assert_ne!(a.handle(), b.handle());
    assert_fails!(budget.alloc_bytes(1), Error::OutOfMemory(report) if report.budget.is_some());
    assert_fails!(pool.apart_from(&a).apart_from(&b).alloc_bytes(1), Error::OutOfMemory(it) if it.reason == Reason::KeptApart);
    assert_eq!(pool.stats().peak_reserved_bytes, 4 * MIB);
    b.free().unwrap();
}

fn a_small_limit_holds_several_chunks(wgpu: &Wgpu) {
    for limit in [64 * KIB, 16 * MIB, 100 * MIB] {
        let mut pool = device_buddy::Pool::builder(wgpu.clone()).limit(limit).build().unwrap();
        let _buffers = [(); 8].map(|()| {
            let buffer = pool.alloc_zeroed::<u8>(100).unwrap();
            pool = pool.apart_from(&buffer);
            buffer
        });
        assert_eq!(pool.stats().chunks, 8);
    }
}

fn a_chunk_that_has_gone_keeps_nothing_away(wgpu: &Wgpu) {
    let (pool, other) = (pool(wgpu), pool(wgpu));
    let apart = pool.apart_from(&pool.alloc_zeroed::<u8>(1).unwrap());
    let apart = apart.apart_from(&other.alloc_zeroed::<u8>(1).unwrap());
    let apart = apart.apart_from(&pool.alloc_zeroed::<u8>(0).unwrap());
    assert_eq!(pool.trim(), Ok(2 * MIB));
    let (a, b) = (pool.alloc_bytes(1).unwrap(), apart.alloc_bytes(1).unwrap());
    assert_eq!(a.handle(), b.handle());
}

fn the_devices_limits_are_respected(_: &Wgpu) {
    let wgpu = device_with(wgpu::Limits {
        max_buffer_size: MIB as u64 + 3,
        max_storage_buffer_binding_size: 64 << 10,
        min_storage_buffer_offset_alignment: 256,
        min_uniform_buffer_offset_alignment: 256,
        ..Default::default()
    });
    let (pool, axpy, len) = (pool(&wgpu), axpy(&wgpu, "read"), MIB / 4);
    assert_fails!(pool.alloc_bytes(MIB + 1), Error::OutOfMemory(it) if it.reason == Reason::TooLarge);
    let x = pool.alloc_from_slice(&ramp(len, 1)).unwrap();
    let mut y = pool.alloc_zeroed::<u32>(len).unwrap();
    assert_eq!(pool.stats().reserved_bytes, 2 * MIB);

    let mut scope = CommandScope::new(&pool).unwrap();
    let whole = [scope.read(&x).unwrap(), scope.write(&mut y).unwrap()];
    let parts = |start, size| whole.map(|it| it.part(start..start + size).unwrap());
    let refused = scope.dispatch(&axpy, &parts(0, 64 * KIB + 4), [1; 3]);
    assert_fails!(refused, ScopeError::TooLarge { index: 0, limit: 65536, .. });
    for start in (0..MIB).step_by(64 * KIB) {
        scope.dispatch(&axpy, &parts(start, 64 * KIB), groups(16 * KIB)).unwrap();
    }
    scope.submit().unwrap();
    assert!(y.read_to_vec().unwrap() == ramp(len, 2));

    // The backend's own staging keeps to the limits too.
    let (x, mut y) = (x.cast::<u8>().unwrap(), y.cast::<u8>().unwrap());
    y.view_mut(1..).unwrap().copy_from(x.view(..MIB - 1).unwrap()).unwrap();
    assert!(y.view(1..).unwrap().read_to_vec().unwrap() == x.read_to_vec().unwrap()[..MIB - 1]);
}
