//! Dispatches of buffers that wgpu cannot bind where they lie.

use crate::rig::*;
use device_buddy::{
    Pool,
    backend::Wgpu,
    interop::wgpu::{CommandScope, ScopeError},
};

on_adapter!(
    an_upload_and_an_output_need_no_staging,
    the_cheaper_side_of_a_shared_chunk_is_staged,
    a_full_pool_still_dispatches,
    any_bytes_can_be_bound_and_their_neighbours_stay,
    an_imported_buffer_is_not_staged,
);

fn an_upload_and_an_output_need_no_staging(wgpu: &Wgpu) {
    let (pool, axpy) = (Pool::builder(wgpu.clone()).build().unwrap(), axpy(wgpu, "read"));
    let _small_output = pool.alloc_zeroed::<u32>(1).unwrap();
    for len in [64, 1000, 400_000, 64, 300_000] {
        let x = pool.alloc_from_slice(&ramp(len, 1)).unwrap();
        pool.trim().unwrap();
        let mut y = pool.alloc_zeroed::<u32>(len).unwrap();
        let mut scope = CommandScope::new(&pool).unwrap();
        let bindings = [scope.read(&x).unwrap(), scope.write(&mut y).unwrap()];
        scope.dispatch(&axpy, &bindings, groups(len)).and(scope.submit()).unwrap();
        assert!(y.read_to_vec().unwrap() == ramp(len, 2));
    }
    assert_eq!(pool.stats().staged_bytes, 0);
}

/// Adds twice a ramp of `read` values to one of `written` in the same chunk, and gives the bytes that were staged.
fn staged_bytes(pool: &Pool<Wgpu>, read: usize, written: usize) -> u64 {
    let [x, mut y] = [read, written].map(|len| pool.alloc_from_slice(&ramp(len, 1)).unwrap());
    assert_eq!(x.handle(), y.handle());
    let (mut scope, before) = (CommandScope::new(pool).unwrap(), pool.stats().staged_bytes);
    let bindings = [scope.read(&x).unwrap(), scope.write(&mut y).unwrap()];
    scope.dispatch(&axpy(pool.backend(), "read"), &bindings, groups(written)).unwrap();
    scope.submit().unwrap();
    assert_eq!(y.read_to_vec().unwrap(), ramp(written, 3));
    pool.stats().staged_bytes - before
}

fn the_cheaper_side_of_a_shared_chunk_is_staged(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    assert_eq!(staged_bytes(&pool, 100, 64), 400);
    // An output is copied in and out.
    assert_eq!(staged_bytes(&pool, 10_000, 64), 2 * 256);
}

fn a_full_pool_still_dispatches(wgpu: &Wgpu) {
    let pool = builder(wgpu).limit(2 * MIB).build().unwrap();
    assert_eq!(staged_bytes(&pool, 64, 64), 256);
    assert_eq!(pool.stats().peak_reserved_bytes, 2 * MIB);
}

fn any_bytes_can_be_bound_and_their_neighbours_stay(wgpu: &Wgpu) {
    let copy = pipeline(
        wgpu,
        "@group(0) @binding(0) var<storage, read> x: array<u32>;
         @group(0) @binding(1) var<storage, read_write> y: array<u32>;
         @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) at: u32) {
             if at < arrayLength(&y) { y[at] = select(0, x[at], at < arrayLength(&x)); }
         }",
    );
    let (pool, mut rng) = (pool(wgpu), fastrand::Rng::with_seed(1));
    let x = pool.alloc_from_slice(&noise(600, 1)).unwrap();
    let (mut expected, mut y) = (noise(600, 2), pool.alloc_from_slice(&noise(600, 2)).unwrap());
    let mut scope = CommandScope::new(&pool).unwrap();
    let (input, output) = (scope.read(&x).unwrap(), scope.write(&mut y).unwrap());
    for _ in 0..60 {
        let [from, to] =
            [(); 2].map(|()| rng.usize(..300)).map(|start| start..start + rng.usize(1..200));
        let bindings = [input.part(from.clone()).unwrap(), output.part(to.clone()).unwrap()];
        scope.dispatch(&copy, &bindings, [1; 3]).unwrap();
        let padded = noise(600, 1)[from].to_vec().into_iter().chain(std::iter::repeat(0));
        expected[to].iter_mut().zip(padded).for_each(|(byte, value)| *byte = value);
    }
    scope.submit().unwrap();
    assert_eq!(y.read_to_vec().unwrap(), expected);
}

fn an_imported_buffer_is_not_staged(wgpu: &Wgpu) {
    let (usage, axpy) = (wgpu::BufferUsages::STORAGE, axpy(wgpu, "read"));
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: 1024, usage, mapped_at_creation: false };
    let (own, mut scope) =
        (wgpu.device().create_buffer(&descriptor), CommandScope::new(&pool(wgpu)).unwrap());
    let [x, y, odd] = [0..256, 256..512, 513..517].map(|it| scope.import(own.slice(it)).unwrap());
    let refused = scope.dispatch(&axpy, &[x.read_only(), y], [1; 3]);
    assert_fails!(refused, ScopeError::SharedChunk { read: 0, written: 1, .. });
    assert_fails!(
        scope.dispatch(&axpy, &[x, odd], [1; 3]),
        ScopeError::Unaligned { offset: 513, .. }
    );
    scope.submit().unwrap();
}
