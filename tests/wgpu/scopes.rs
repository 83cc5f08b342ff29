//! Shaders through a command scope, what it retains, and its misuse.

use crate::rig::*;
use device_buddy::{
    Error,
    backend::{BackendError, Wgpu},
    interop::wgpu::{CommandScope, ScopeError},
};
use wgpu::BufferUsages;

on_adapter!(
    dispatches_pass_their_results_on,
    a_pass_takes_uniforms_and_further_groups,
    a_shader_reaches_nothing_beyond_its_binding,
    held_and_shared_buffers_are_not_reused_until_the_submission,
    a_dropped_or_forgotten_scope_does_nothing,
    a_temporary_is_zero_whatever_was_there,
    raw_handles_serve_other_commands,
    misuse_is_refused_and_the_scope_goes_on,
    what_wgpu_refuses_is_an_error_and_nothing_runs,
    a_fill_that_fails_halfway_is_never_submitted,
);

fn dispatches_pass_their_results_on(wgpu: &Wgpu) {
    let (pool, axpy, len) = (pool(wgpu), axpy(wgpu, "read"), 10_000);
    let _lead = pool.alloc_bytes(1000).unwrap();
    let x = pool.alloc_from_slice(&ramp(len, 1)).unwrap();
    let mut z = pool.alloc_from_slice(&ramp(len, 3)).unwrap();
    assert_ne!(x.address(), 0);
    let mut scope = CommandScope::new(&pool).unwrap();
    let (input, output) = (scope.read(&x).unwrap(), scope.write(&mut z).unwrap());
    let middle = scope.temporary::<u32>(len, &[input, output]).unwrap();
    scope.dispatch(&axpy, &[input, middle], groups(len)).unwrap();
    scope.dispatch(&axpy, &[middle.read_only(), output], groups(len)).unwrap();
    scope.submit().unwrap();
    assert_eq!(z.read_to_vec().unwrap(), ramp(len, 7));
    assert_eq!(pool.stats().live_blocks, 3);
}

fn own_buffer(wgpu: &Wgpu, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    wgpu.device().create_buffer(&descriptor)
}

fn a_pass_takes_uniforms_and_further_groups(wgpu: &Wgpu) {
    let scale = pipeline(
        wgpu,
        "@group(0) @binding(0) var<uniform> factor: u32;
         @group(0) @binding(1) var<storage, read_write> y: array<u32>;
         @group(1) @binding(0) var<uniform> addend: u32;
         @compute @workgroup_size(1) fn main() { y[0] = y[0] * factor + addend; }",
    );
    let own = own_buffer(wgpu, 4, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
    let group = wgpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &scale.get_bind_group_layout(1),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: own.as_entire_binding() }],
    });
    let pool = pool(wgpu);
    let constants = pool.alloc_from_slice(&[10u32, 3]).unwrap();
    let mut y = pool.apart_from(&constants).alloc_from_slice(&[4u32]).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let (constants, imported) =
        (scope.read(&constants).unwrap(), scope.import(own.slice(..)).unwrap());
    scope.copy(imported, constants.part(4..).unwrap()).unwrap();
    let bindings = [constants, scope.write(&mut y).unwrap()];
    let twice = |pass: &mut wgpu::ComputePass<'_>| {
        pass.set_bind_group(1, &group, &[]);
        (0..2).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
    };
    scope.compute_pass(&scale, &bindings, twice).unwrap();
    scope.submit().unwrap();
    assert_eq!(y.read_to_vec().unwrap(), [433]);
}

fn a_shader_reaches_nothing_beyond_its_binding(wgpu: &Wgpu) {
    let pry = pipeline(
        wgpu,
        "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
         @compute @workgroup_size(1) fn main() {
             var seen = 0u;
             for (var i = 64u; i < 256; i++) { seen |= y[i]; }
             for (var i = 64u; i < 256; i++) { y[i] = 0; }
             y[0] = seen | 1;
         }",
    );
    let pool = pool(wgpu);
    let mut y = pool.alloc_zeroed::<u32>(64).unwrap();
    let secret = pool.alloc_from_slice(&[6u32; 64]).unwrap();
    assert_eq!((secret.handle(), secret.address()), (y.handle(), y.address() + 256));
    let mut scope = CommandScope::new(&pool).unwrap();
    let binding = scope.write(&mut y).unwrap();
    scope.dispatch(&pry, &[binding], [1; 3]).unwrap();
    scope.submit().unwrap();
    assert_eq!((y.read_to_vec().unwrap()[0], secret.read_to_vec().unwrap()), (1, vec![6; 64]));
}

fn held_and_shared_buffers_are_not_reused_until_the_submission(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let shared = pool.alloc_from_slice(&[1u32; 64]).unwrap().into_shared();
    let owned = pool.alloc_from_slice(&[2u32; 64]).unwrap();
    let mut out = pool.alloc_zeroed::<u32>(128).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let (first, second) = (scope.share(&shared).unwrap(), scope.hold(owned).unwrap());
    drop(shared);
    let both = scope.write(&mut out).unwrap();
    scope.copy(both.part(..256).unwrap(), first).unwrap();
    scope.copy(both.part(256..).unwrap(), second).unwrap();
    scope.zero(second).unwrap();

    pool.trim().unwrap();
    let later = [(); 2].map(|()| pool.alloc_from_slice(&[9u32; 64]).unwrap());
    assert_eq!(pool.stats().live_blocks, 5);
    scope.submit().unwrap();
    assert_eq!(pool.stats().live_blocks, 3);
    assert_eq!(out.read_to_vec().unwrap(), [[1; 64], [2; 64]].concat());
    later.iter().for_each(|buffer| assert_eq!(buffer.read_to_vec().unwrap(), [9; 64]));
}

fn a_dropped_or_forgotten_scope_does_nothing(wgpu: &Wgpu) {
    let ends: [(fn(CommandScope<'_>), usize); 2] =
        [(|it| drop(it), 1), (|it| std::mem::forget(it), 2)];
    for (end, live) in ends {
        let pool = pool(wgpu);
        let mut first = pool.alloc_from_slice(&[1u32; 64]).unwrap();
        let (address, mut scope) = (first.address(), CommandScope::new(&pool).unwrap());
        let binding = scope.write(&mut first).unwrap();
        scope.zero(binding).unwrap();
        scope.temporary::<u32>(64, &[]).unwrap();
        end(scope);
        assert_eq!(pool.stats().live_blocks, live);

        drop(first);
        let second = pool.alloc_from_slice(&[2u32; 64]).unwrap();
        assert_eq!(second.address(), address);
        let mut next = CommandScope::new(&pool).unwrap();
        next.read(&second).unwrap();
        assert_eq!(next.zero(binding), Err(ScopeError::OtherScope));
        next.submit().unwrap();
        assert_eq!(second.read_to_vec().unwrap(), [2; 64]);
    }
}

fn a_temporary_is_zero_whatever_was_there(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let mut out = pool.alloc_from_slice(&[1u8; 7]).unwrap();
    drop(pool.alloc_from_slice(&[5u8; 7]).unwrap());
    let mut scope = CommandScope::new(&pool).unwrap();
    let (zeros, target) = (scope.temporary::<u8>(7, &[]).unwrap(), scope.write(&mut out).unwrap());
    scope.copy(target, zeros).unwrap();
    scope.submit().unwrap();
    assert_eq!(out.read_to_vec().unwrap(), [0; 7]);
}

fn raw_handles_serve_other_commands(wgpu: &Wgpu) {
    assert_fails!(wgpu.clone().with_usages(BufferUsages::MAP_READ), BackendError::Unsupported(_));
    assert_fails!(wgpu.clone().with_usages(BufferUsages::BLAS_INPUT), BackendError::Other(_));
    let pool = pool(&wgpu.clone().with_usages(BufferUsages::VERTEX).unwrap());
    let mut x = pool.alloc_from_slice(&[1u32, 2, 3]).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let middle = scope.write(x.view_mut(1..2).unwrap()).unwrap();
    // SAFETY: only the given range is used, in this scope.
    let usage = unsafe {
        assert_fails!(
            scope.with_raw([middle.part(..0).unwrap()], |_, _| ()),
            ScopeError::Empty { .. }
        );
        scope.with_raw([middle], |encoder, [raw]| {
            encoder.clear_buffer(raw.buffer, raw.offset, raw.size.map(u64::from));
            raw.buffer.usage()
        })
    };
    assert!(usage.unwrap().contains(BufferUsages::VERTEX | BufferUsages::STORAGE));
    scope.submit().unwrap();
    assert_eq!(x.read_to_vec().unwrap(), [1, 0, 3]);
}

fn misuse_is_refused_and_the_scope_goes_on(wgpu: &Wgpu) {
    let abroad = pool(&device_with(Default::default())).alloc_zeroed::<u32>(64).unwrap();
    let (pool, axpy) = (pool(wgpu), axpy(wgpu, "read"));
    let (x, none) =
        (pool.alloc_from_slice(&ramp(128, 1)).unwrap(), pool.alloc_zeroed::<u32>(0).unwrap());
    let mut y = pool.apart_from(&x).alloc_zeroed::<u32>(128).unwrap();
    let stray = CommandScope::new(&pool).unwrap().read(&x).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let (input, output) = (scope.read(&x).unwrap(), scope.write(&mut y).unwrap());
    let (empty, part) = (scope.read(&none).unwrap(), |range| output.part(range).unwrap());

    assert_fails!(scope.read(&abroad), ScopeError::OtherDevice);
    assert_fails!(output.part(1..513), Error::OutOfBounds { .. });
    assert_fails!(scope.zero(input), ScopeError::ReadOnly);
    assert_fails!(scope.copy(input, output), ScopeError::ReadOnly);
    assert_fails!(scope.copy(output, stray), ScopeError::OtherScope);
    assert_fails!(scope.staged(input, &[stray]), ScopeError::OtherScope);
    assert_fails!(scope.copy(part(0..8), input), ScopeError::Pool(Error::LengthMismatch { .. }));
    assert_fails!(scope.copy(part(0..8), part(7..15)), ScopeError::Overlap);
    assert_fails!(
        scope.temporary::<u32>(usize::MAX, &[]),
        ScopeError::Pool(Error::TooLarge { .. })
    );
    assert_eq!(scope.copy(part(4..4), empty), Ok(()));

    let mut dispatch = |bindings: &[_]| scope.dispatch(&axpy, bindings, groups(128));
    assert_fails!(dispatch(&[stray, output]), ScopeError::OtherScope);
    assert_fails!(dispatch(&[empty, output]), ScopeError::Empty { index: 0, .. });
    assert_fails!(dispatch(&[input, part(0..0)]), ScopeError::Empty { index: 1, .. });
    assert_fails!(dispatch(&[output, output]), ScopeError::Overlap);
    assert_fails!(dispatch(&[input]), ScopeError::Pool(Error::Backend(BackendError::Other(_))));
    dispatch(&[input, output]).unwrap();
    scope.submit().unwrap();
    assert_eq!(y.read_to_vec().unwrap(), ramp(128, 2));
}

fn what_wgpu_refuses_is_an_error_and_nothing_runs(wgpu: &Wgpu) {
    let (pool, own) = (pool(wgpu), own_buffer(wgpu, 4, BufferUsages::STORAGE));
    let mut x = pool.alloc_from_slice(&[1u32]).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let (pooled, imported) = (scope.write(&mut x).unwrap(), scope.import(own.slice(..)).unwrap());
    scope.zero(pooled).unwrap();
    scope.copy(imported, pooled).unwrap();
    let message = scope.submit().unwrap_err().to_string();
    assert!(message.contains("COPY_DST"), "{message}");
    assert_eq!(x.read_to_vec().unwrap(), [1]);
}

fn a_fill_that_fails_halfway_is_never_submitted(_: &Wgpu) {
    // Its whole words can be cleared, but the shader for the rest has no room.
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 16, ..Default::default() };
    let pool = pool(&device_with(limits));
    let mut x = pool.alloc_from_slice(&[1u8; 12]).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let most = scope.write(x.view_mut(1..).unwrap()).unwrap();
    let failure = scope.zero(most);
    assert_fails!(&failure, ScopeError::Pool(Error::Backend(BackendError::Unsupported(_))));
    assert_eq!(scope.submit(), failure);
    assert_eq!(x.read_to_vec().unwrap(), [1; 12]);
}
