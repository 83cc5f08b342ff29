//! Buffers as plain kernel arguments, on any stream.

use crate::rig::*;
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg, result};
use device_buddy::{Pool, backend::Cuda};
use std::{sync::Arc, thread};

type Make = fn(&Arc<CudaContext>) -> Arc<CudaStream>;

const CREATED: Make = |context| context.new_stream().unwrap();

/// Runs `test` for each kind of home stream and each kind of other stream.
fn with_each_pair(test: impl Fn(Pool<Cuda>, Arc<CudaStream>, Saxpy)) {
    let kinds = [CREATED, CudaContext::default_stream, CudaContext::per_thread_stream];
    let through_another_wrapper: Make = |_| CREATED(&context());
    for home in kinds {
        for side in kinds.into_iter().chain([through_another_wrapper]) {
            let Some(_gpu) = Gpu::acquire() else { return };
            let context = context();
            test(tight_pool_on(&home(&context)), side(&context), Saxpy::load(&context));
            context.check_err().unwrap();
        }
    }
}

#[test]
fn a_launch_follows_the_home_stream_and_precedes_the_blocks_reuse() {
    with_each_pair(|pool, side, saxpy| {
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 1.0));
        saxpy.add_plainly(&side, &x, &mut y).unwrap();
        drop(side);
        assert_all(&recycle(&pool, x, 500.0), 500.0);
        assert_all(&y, 2.0);
    });
}

#[test]
fn buffers_pass_between_launches_of_both_forms_on_three_streams() {
    with_each_pair(|pool, side, saxpy| {
        let streams = [pool.stream().clone(), CREATED(side.context()), side];
        let mut random = fastrand::Rng::with_seed(7);
        let mut buffers = [1.0; 3].map(|value| filled(&pool, value));
        let mut model = [[1.0f32; 2]; 3];
        for _ in 0..40 {
            let (from, stream) = (random.usize(..3), &streams[random.usize(..3)]);
            let to = (from + random.usize(1..3)) % 3;
            let [x, y] = buffers.get_disjoint_mut([from, to]).unwrap();
            let halves = [0..1, 1..2, 0..2][random.usize(..3)].clone();
            let part = halves.start * LEN / 2..halves.end * LEN / 2;
            let (x, y) = (x.view(part.clone()).unwrap(), y.view_mut(part).unwrap());
            match random.bool() {
                true => saxpy.add_plainly(stream, x, y).unwrap(),
                false => saxpy.add(stream, x, y).unwrap(),
            }
            halves.for_each(|half| model[to][half] += model[from][half]);
        }
        for (buffer, halves) in buffers.iter().zip(model) {
            assert_eq!(buffer.read_to_vec().unwrap(), halves.map(|it| [it; LEN / 2]).concat());
        }
    });
}

#[test]
fn every_reading_stream_precedes_the_reuse_although_they_share_a_handle() {
    with_each_pair(|pool, side, saxpy| {
        let (x, mut sums) = (filled(&pool, 1.0), [0.0; 6].map(|value| filled(&pool, value)));
        let (in_turn, at_once) = sums.split_at_mut(3);
        let add = |sum| saxpy.add_plainly(&CREATED(side.context()), &x, sum).unwrap();
        in_turn.iter_mut().for_each(add);
        thread::scope(|scope| at_once.iter_mut().for_each(|sum| _ = scope.spawn(|| add(sum))));
        assert_all(&recycle(&pool, x, 2.0), 2.0);
        sums.iter().for_each(|sum| assert_all(sum, 1.0));
    });
}

#[test]
fn a_launch_that_is_made_late_is_not_overtaken() {
    with_each_pair(|pool, side, saxpy| {
        let (x, mut y, len) = (filled(&pool, 1.0), filled(&pool, 0.0), LEN as u32 / 2);
        let (mut front, mut back) = y.split_mut_at(LEN / 2).unwrap();
        saxpy.add_plainly(&side, &x, &mut front).unwrap();
        let mut late = pool.stream().launch_builder(&saxpy.0);
        late.arg(&1.0f32).arg(&x).arg(&mut front).arg(&len);
        saxpy.add_plainly(&side, &x, &mut back).unwrap();
        stall(pool.stream());
        // SAFETY: the arguments match the kernel, and hold `len` values.
        unsafe { late.launch(LaunchConfig::for_num_elems(len)) }.unwrap();
        saxpy.add_plainly(&side, &front, &mut back).unwrap();
        assert_eq!(y.read_to_vec().unwrap(), [[2.0; LEN / 2], [3.0; LEN / 2]].concat());
    });
}

#[test]
fn a_launch_follows_work_that_reached_the_buffer_by_its_address() {
    with_each_pair(|pool, side, saxpy| {
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        let address = x.address() as u64;
        saxpy.add_plainly(&side, &x, &mut y).unwrap();
        side.synchronize().unwrap();
        stall(pool.stream());
        // SAFETY: the buffer has that many bytes, and nothing is reading it.
        unsafe { result::memset_d8_async(address, 0, x.size(), pool.stream().cu_stream()) }
            .unwrap();
        saxpy.add_plainly(&side, &x, &mut y).unwrap();
        assert_all(&y, 1.0);
    });
}

#[test]
fn a_stream_that_a_pool_holds_is_ordered_with_tracking_off() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    // SAFETY: this test makes no `CudaSlice`.
    unsafe { context.disable_event_tracking() };
    let (pool, saxpy) = (tight_pool_on(&CREATED(&context)), Saxpy::load(&context));
    let side = pool.on_stream(CREATED(&context)).unwrap();
    let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 1.0));
    saxpy.add_plainly(side.stream(), &x, &mut y).unwrap();
    assert_all(&recycle(&pool, x, 500.0), 500.0);
    assert_all(&y, 2.0);
}

#[test]
fn pooled_arguments_mix_with_cudarcs_own() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, side) = (tight_pool_on(&context.default_stream()), CREATED(&context));
    let (saxpy, x) = (Saxpy::load(&context), side.clone_htod(&[1.0f32; LEN]).unwrap());
    let mut y = filled(&pool, 1.0);
    let mut launch = side.launch_builder(&saxpy.0);
    launch.arg(&1.0f32).arg(&x).arg(&mut y).arg(&(LEN as u32));
    stall(&side);
    // SAFETY: the arguments match the kernel, and hold `LEN` values.
    unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.unwrap();
    assert_all(&y, 2.0);
}
