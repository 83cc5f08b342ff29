//! Outputs that a scope makes, reuses and hands over.

use crate::rig::*;
use device_buddy::{
    Pool,
    backend::Wgpu,
    interop::wgpu::{Binding, CommandScope, ScopeError},
};
use std::{sync::mpsc, thread, time::Duration};

on_adapter!(
    a_long_chain_holds_little_more_than_is_live_at_once,
    random_chains_compute_what_the_host_does,
    an_output_never_shows_old_bytes,
    released_memory_is_nobody_elses_before_the_submission,
    misuse_of_outputs_is_refused,
    a_kept_output_counts_against_the_scopes_budget,
    a_scope_does_not_wait_for_what_it_can_do_without,
);

/// `y += 2 x`, where a shorter `x` is repeated.
fn spread(wgpu: &Wgpu) -> wgpu::ComputePipeline {
    pipeline(
        wgpu,
        "@group(0) @binding(0) var<storage, read> x: array<u32>;
         @group(0) @binding(1) var<storage, read_write> y: array<u32>;
         @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
             if id.x < arrayLength(&y) { y[id.x] += 2 * x[id.x % arrayLength(&x)]; }
         }",
    )
}

fn a_long_chain_holds_little_more_than_is_live_at_once(wgpu: &Wgpu) {
    let (pool, spread) = (Pool::builder(wgpu.clone()).build().unwrap(), spread(wgpu));
    let (len, mut calls) = (1024, None);
    for _ in 0..4 {
        let mut scope = CommandScope::new(&pool).unwrap();
        let mut last = scope.hold(pool.alloc_from_slice(&ramp(len, 1)).unwrap()).unwrap();
        for len in [4 * len, 4 * len, len].repeat(6) {
            let next = scope.output::<u32>(len).unwrap();
            scope.dispatch(&spread, &[last.read_only(), next], groups(len)).unwrap();
            scope.release(std::mem::replace(&mut last, next)).unwrap();
        }
        let y = scope.keep::<u32>(last).unwrap();
        scope.submit().unwrap();
        assert_eq!(y.into_buffer().unwrap().read_to_vec().unwrap(), ramp(len, 1 << 18));
        assert_eq!(pool.stats().backend_calls, *calls.get_or_insert(pool.stats().backend_calls));
    }
    let stats = pool.stats();
    assert!(stats.peak_requested_bytes <= 10 * 4 * len, "{stats:?}");
    assert_eq!((stats.staged_bytes, stats.live_bytes), (0, 0));
}

fn random_chains_compute_what_the_host_does(wgpu: &Wgpu) {
    let spread = spread(wgpu);
    for seed in 0..12 {
        let builder = if seed % 2 == 0 { builder(wgpu) } else { Pool::builder(wgpu.clone()) };
        let pool = builder.limit(2 * MIB).red_zones(seed % 3 == 0).build().unwrap();
        let (mut rng, mut scope) =
            (fastrand::Rng::with_seed(seed), CommandScope::new(&pool).unwrap());
        let (mut live, mut kept) = (Vec::<(Binding, Vec<u32>)>::new(), Vec::new());
        for _ in 0..120 {
            let len = rng.choice([64, 128, 1000, rng.clone().usize(1..3000)]).unwrap();
            let [from, to] = [(); 2].map(|()| rng.usize(..live.len().max(1)));
            match rng.u8(..10) {
                _ if live.len() < 2 => {
                    let values = ramp(len, rng.u32(1..9));
                    live.push((
                        scope.hold(pool.alloc_from_slice(&values).unwrap()).unwrap(),
                        values,
                    ));
                }
                0..2 => live.push((scope.output::<u32>(len).unwrap(), vec![0; len])),
                2..4 => scope.release(live.swap_remove(from).0).unwrap(),
                4 => {
                    let (binding, values) = live.swap_remove(from);
                    kept.push((scope.keep::<u32>(binding).unwrap(), values));
                }
                5 => {
                    let (copy, values) =
                        (scope.output::<u32>(live[from].1.len()).unwrap(), live[from].1.clone());
                    scope.copy(copy, live[from].0).unwrap();
                    live.push((copy, values));
                }
                _ if from != to => {
                    let [(x, xs), (y, ys)] = live.get_disjoint_mut([from, to]).unwrap();
                    scope.dispatch(&spread, &[x.read_only(), *y], groups(ys.len())).unwrap();
                    for (y, x) in ys.iter_mut().zip(xs.iter().cycle()) {
                        *y = y.wrapping_add(x.wrapping_mul(2));
                    }
                }
                _ => {}
            }
        }
        kept.extend(live.into_iter().map(|(it, values)| (scope.keep(it).unwrap(), values)));
        scope.submit().unwrap();
        for (result, values) in kept {
            assert!(result.into_buffer().unwrap().read_to_vec().unwrap() == values, "seed {seed}");
        }
        assert_eq!((pool.stats().live_bytes, pool.check_buffers()), (0, Ok(())));
    }
}

fn an_output_never_shows_old_bytes(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let mut scope = CommandScope::new(&pool).unwrap();
    let ones = pool.alloc_from_slice(&[1u8; 256]).unwrap();
    let old = pool.apart_from(&ones).alloc_from_slice(&[1u8; 256]).unwrap();
    let [ones, old] = [ones, old].map(|it| scope.hold(it).unwrap());
    scope.release(old).unwrap();
    let output = scope.output::<u8>(256).unwrap();
    scope.copy(output.part(..3).unwrap(), ones.part(..3).unwrap()).unwrap();
    let kept = scope.keep::<u8>(output).unwrap();
    scope.submit().unwrap();
    assert_eq!(
        kept.into_buffer().unwrap().read_to_vec().unwrap(),
        [&[1; 3][..], &[0; 253]].concat()
    );
    assert_eq!(pool.stats().peak_live_bytes, 512);
}

fn released_memory_is_nobody_elses_before_the_submission(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let mut scope = CommandScope::new(&pool).unwrap();
    let held = scope.hold(pool.alloc_from_slice(&[1u8; 256]).unwrap()).unwrap();
    scope.zero(held).and(scope.release(held)).unwrap();
    let other = pool.alloc_from_slice(&[7u8; 256]).unwrap();
    scope.submit().unwrap();
    assert_eq!(other.read_to_vec().unwrap(), [7; 256]);
}

fn misuse_of_outputs_is_refused(wgpu: &Wgpu) {
    let pool = builder(wgpu).limit(2 * MIB).build().unwrap();
    let x = pool.alloc_zeroed::<u32>(64).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let borrowed = scope.read(&x).unwrap();
    let [gone, output, odd, huge] =
        [256, 256, 6, 4 * MIB].map(|size| scope.output::<u8>(size).unwrap());
    scope.release(gone).unwrap();
    assert_fails!(scope.release(gone), ScopeError::Released);
    assert_fails!(scope.copy(output, gone), ScopeError::Released);
    assert_fails!(scope.dispatch(&spread(wgpu), &[borrowed, huge], [1; 3]), ScopeError::Pool(_));
    assert_fails!(scope.keep::<u8>(borrowed), ScopeError::NotOwned);
    assert_fails!(scope.keep::<u8>(output.part(4..).unwrap()), ScopeError::NotOwned);
    assert_fails!(scope.keep::<u32>(odd), ScopeError::Pool(_));
    let kept = scope.keep::<u8>(output).unwrap();
    assert_fails!(scope.keep::<u8>(output), ScopeError::NotOwned);
    drop(scope);
    assert_fails!(kept.into_buffer(), ScopeError::NotSubmitted);
    assert_eq!(pool.stats().live_blocks, 1);
}

fn a_kept_output_counts_against_the_scopes_budget(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let [alice, bob] = ["alice", "bob"].map(|name| pool.budget(name, MIB));
    let mut scope = CommandScope::new(&bob).unwrap();
    let held = scope.hold(alice.alloc_zeroed::<u8>(KIB).unwrap()).unwrap();
    let output = scope.release(held).and(scope.temporary::<u8>(KIB, &[])).unwrap();
    let _kept = (scope.keep::<u8>(output).unwrap(), scope.submit().unwrap());
    assert_eq!([alice, bob].map(|it| it.usage().requested_bytes), [0, KIB]);
}

fn a_scope_does_not_wait_for_what_it_can_do_without(wgpu: &Wgpu) {
    let (pool, spread) = (builder(wgpu).limit(2 * MIB).build().unwrap(), spread(wgpu));
    let (done, result) = mpsc::channel();
    thread::spawn(move || {
        let mut scope = CommandScope::new(&pool.waiting(Duration::MAX)).unwrap();
        let x = scope.hold(pool.alloc_from_slice(&ramp(64, 1)).unwrap()).unwrap();
        let y = scope.output::<u32>(64).unwrap();
        scope.dispatch(&spread, &[x.read_only(), y], [1; 3]).unwrap();
        let y = (scope.keep::<u32>(y).unwrap(), scope.submit().unwrap()).0;
        done.send(y.into_buffer().unwrap().read_to_vec().unwrap())
    });
    assert_eq!(result.recv_timeout(Duration::from_secs(30)).unwrap(), ramp(64, 2));
}
