//! A shader cannot write to what was bound read-only.

use crate::rig::*;
use device_buddy::{
    backend::Wgpu,
    interop::wgpu::{CommandScope, ScopeError},
};
use std::sync::Arc;

on_adapter!(
    a_read_only_binding_is_refused_where_the_shader_can_write,
    the_refusal_names_the_binding_among_all_kinds,
    further_groups_do_not_hide_a_writable_binding,
    the_check_reaches_no_error_scope_of_the_user,
    pipelines_are_not_kept_alive_or_mistaken_for_each_other,
);

fn assert_refused(outcome: Result<(), ScopeError>, index: usize) {
    assert_fails!(outcome, ScopeError::DeclaredWritable { index: found, .. } if found == index);
}

fn a_read_only_binding_is_refused_where_the_shader_can_write(wgpu: &Wgpu) {
    let (pool, writing) = (pool(wgpu), axpy(wgpu, "read_write"));
    let x = pool.alloc_from_slice(&ramp(64, 1)).unwrap();
    let mut y = pool.apart_from(&x).alloc_zeroed::<u32>(64).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let (input, output) = (scope.read(&x).unwrap(), scope.write(&mut y).unwrap());
    let spare = scope.temporary::<u32>(64, &[input]).unwrap();
    // A dispatch that was accepted does not vouch for the next one.
    scope.dispatch(&writing, &[spare, output], [1; 3]).unwrap();
    assert_refused(scope.dispatch(&writing, &[input, output], [1; 3]), 0);
    assert_refused(scope.dispatch(&writing, &[output, input], [1; 3]), 1);
    scope.dispatch(&axpy(wgpu, "read"), &[input, output], [1; 3]).unwrap();
    scope.submit().unwrap();
    assert_eq!([x, y].map(|it| it.read_to_vec().unwrap()), [ramp(64, 1), ramp(64, 2)]);
}

fn the_refusal_names_the_binding_among_all_kinds(wgpu: &Wgpu) {
    let source = "
        @group(0) @binding(0) var<uniform> a: vec4<u32>;
        @group(0) @binding(1) var<storage, read> b: array<u32, 20000>;
        @group(0) @binding(2) var<storage, read_write> c: array<u32, 3000>;
        @compute @workgroup_size(1) fn main() { c[0] = a.x + b[0]; }";
    let (pool, pipeline) = (pool(wgpu), pipeline(wgpu, source));
    let mut scope = CommandScope::new(&pool).unwrap();
    let [a, b, c] = [4, 20000, 3000].map(|len| scope.temporary::<u32>(len, &[]).unwrap());
    let [a, b, c] = [a, b, c].map(|it| it.read_only());
    assert_refused(scope.dispatch(&pipeline, &[a, b, c], [1; 3]), 2);
    let c = scope.temporary::<u32>(3000, &[a]).unwrap();
    scope.dispatch(&pipeline, &[a, b, c], [1; 3]).and(scope.submit()).unwrap();
}

fn further_groups_do_not_hide_a_writable_binding(wgpu: &Wgpu) {
    for access in ["read", "read_write"] {
        let source = format!(
            "@group(0) @binding(0) var<storage, {access}> x: u32;
             @group(1) @binding(0) var<storage, read_write> y: u32;
             @compute @workgroup_size(1) fn main() {{ y = x; }}"
        );
        let (pool, pipeline) = (pool(wgpu), pipeline(wgpu, &source));
        let y = wgpu.device().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4,
            usage: wgpu::BufferUsages::STORAGE,
            mapped_at_creation: false,
        });
        let group = wgpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(1),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: y.as_entire_binding() }],
        });
        let mut scope = CommandScope::new(&pool).unwrap();
        let x = scope.temporary::<u32>(1, &[]).unwrap().read_only();
        let outcome = scope.compute_pass(&pipeline, &[x], |pass| {
            pass.set_bind_group(1, &group, &[]);
            pass.dispatch_workgroups(1, 1, 1);
        });
        if access == "read" {
            outcome.unwrap()
        } else {
            assert_refused(outcome, 0)
        }
        scope.submit().unwrap();
    }
}

/// With no scope, wgpu's default handler would panic in every other test here.
fn the_check_reaches_no_error_scope_of_the_user(wgpu: &Wgpu) {
    let (pool, writing) = (pool(wgpu), axpy(wgpu, "read_write"));
    let errors = wgpu.device().push_error_scope(wgpu::ErrorFilter::Validation);
    let mut scope = CommandScope::new(&pool).unwrap();
    let both = [(); 2].map(|()| scope.temporary::<u32>(64, &[]).unwrap().read_only());
    assert_refused(scope.dispatch(&writing, &both, [1; 3]), 0);
    assert!(pollster::block_on(errors.pop()).is_none());
}

fn pipelines_are_not_kept_alive_or_mistaken_for_each_other(wgpu: &Wgpu) {
    let (pool, mut random) = (pool(wgpu), fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        let is_read = random.bool();
        let pipeline = axpy(wgpu, if is_read { "read" } else { "read_write" });
        let mut scope = CommandScope::new(&pool).unwrap();
        let x = scope.temporary::<u32>(64, &[]).unwrap().read_only();
        let y = scope.temporary::<u32>(64, &[x]).unwrap();
        assert_eq!(scope.dispatch(&pipeline, &[x, y], [1; 3]).is_ok(), is_read);
        let weak = Arc::downgrade(&pipeline.as_core().unwrap());
        drop((scope, pipeline));
        assert_eq!(weak.strong_count(), 0);
    }
}
