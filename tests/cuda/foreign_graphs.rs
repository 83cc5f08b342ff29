//! Graphs that are captured with cudarc's own `begin_capture`.

use crate::{graphs::*, rig::*};
use cudarc::driver::{CudaGraph, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg, sys};
use device_buddy::{
    Buffer, Pool, Steps,
    backend::{Backend, Cuda},
    workspace::{MemoryGroup, Slot},
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

pub fn captured(stream: &Arc<CudaStream>, record: impl FnOnce() -> Outcome) -> CudaGraph {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let recorded = record();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    recorded.unwrap();
    graph.unwrap().unwrap()
}

/// A real driver lets go of a graph's buffers on a thread of its own.
#[track_caller]
fn assert_soon_live<B: Backend>(pool: &Pool<B>, blocks: usize) {
    let start = Instant::now();
    while pool.stats().live_blocks != blocks && start.elapsed() < Duration::from_secs(5) {
        thread::yield_now();
    }
    assert_eq!(pool.stats().live_blocks, blocks);
}

pub type Work = fn(&Arc<CudaStream>, &Saxpy, &Buffer<f32, Cuda>, &mut Buffer<f32, Cuda>) -> Outcome;

/// Each way to make a zeroed `y` equal to `x`.
pub const WAYS: [Work; 6] = [
    |stream, saxpy, x, y| saxpy.add_plainly(stream, x, y),
    |stream, saxpy, x, y| saxpy.add(stream, x.view(..)?, y.view_mut(..)?),
    |stream, _, x, y| Ok(x.memcpy_dtod(stream, y)?),
    |stream, _, x, y| Ok(stream.memcpy_dtod(&readable(x), y)?),
    |stream, saxpy, x, y| {
        let side = stream.fork()?;
        saxpy.add_plainly(&side, x, y)?;
        Ok(stream.join(&side)?)
    },
    |stream, _, x, y| {
        let side = stream.fork()?;
        side.memcpy_dtod(&readable(x), y)?;
        Ok(stream.join(&side)?)
    },
];

#[test]
fn a_graph_keeps_its_buffers_until_its_launches_have_ended() {
    for (work, is_at_home) in WAYS.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        with_each_stream(|stream| {
            let context = stream.context();
            let home = if is_at_home { stream.clone() } else { context.new_stream().unwrap() };
            let (pool, saxpy) = (pool_on(&home), Saxpy::load(context));
            let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
            let graph = captured(stream, || work(stream, &saxpy, &x, &mut y).map(|()| drop(x)));
            let mut later = vec![filled(&pool, 7.0)];
            stall(stream);
            graph.launch().unwrap();
            assert_eq!(pool.stats().live_blocks, 3);
            drop(graph);
            later.push(filled(&pool, 7.0));

            stream.synchronize().unwrap();
            assert_all(&y, 1.0);
            later.iter().for_each(|buffer| assert_all(buffer, 7.0));
            drop((later, y));
            assert_soon_live(&pool, 0);
        });
    }
}

#[test]
fn a_graph_keeps_pinned_buffers_and_the_host_waits_for_its_launch() {
    with_each_stream(|stream| {
        let (pool, staging) = (pool_on(stream), pinned_pool());
        let ones = staging.alloc_from_slice(&[1.0f32; LEN]).unwrap();
        let (mut x, mut back) = (filled(&pool, 0.0), staging.alloc_zeroed::<f32>(LEN).unwrap());
        let graph = captured(stream, || {
            stream.memcpy_htod(&ones, &mut x)?;
            Ok(x.memcpy_dtoh(stream, &mut back)?)
        });
        drop((ones, x));
        let twos = staging.alloc_from_slice(&[2.0f32; LEN]).unwrap();
        stall(stream);
        graph.launch().unwrap();
        assert_all(&back, 1.0);
        drop((graph, back, twos));
        assert_soon_live(&staging, 0);
    });
}

#[test]
fn a_use_elsewhere_follows_the_launches_on_a_pools_stream() {
    with_each_stream(|stream| {
        let pool = pool_on(&stream.context().new_stream().unwrap());
        let (_holds_it, saxpy) = (pool.on_stream(stream).unwrap(), Saxpy::load(stream.context()));
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        let graph = captured(stream, || saxpy.add_plainly(stream, &x, &mut y));
        for sum in [1.0, 2.0] {
            graph.launch().unwrap();
            assert_all(&y, sum);
        }
    });
}

#[test]
fn a_graph_keeps_a_lent_buffer_however_the_loan_and_the_capture_overlap() {
    for (starts_within, ends_within) in [(true, true), (true, false), (false, true), (false, false)]
    {
        for is_tracking in [true, false] {
            with_each_stream(|stream| {
                // A capture cannot use a slice whose events were recorded before it.
                let is_used = starts_within || !is_tracking;
                if !is_tracking {
                    // SAFETY: the slice is used on one stream.
                    unsafe { stream.context().disable_event_tracking() };
                }
                let pool = pool_on(stream);
                let (mut x, mut y) = (Some(filled(&pool, 1.0)), filled(&pool, 0.0));
                // SAFETY: the slice ends in `take_back`, and is copied once, whole.
                let mut lend = || x.take().map(|x| unsafe { x.lend() }.unwrap());
                let mut loan = if starts_within { None } else { lend() };
                let graph = captured(stream, || {
                    loan = loan.take().or_else(&mut lend);
                    match is_used {
                        true => stream.memcpy_dtod(&loan.as_ref().unwrap().0, &mut y)?,
                        false => stream.memset_zeros(&mut y)?,
                    }
                    loan.take_if(|_| ends_within)
                        .map(|(slice, loan)| loan.take_back(slice).unwrap());
                    Ok(())
                });
                loan.map(|(slice, loan)| loan.take_back(slice).unwrap());
                let _later = filled(&pool, 7.0);
                graph.launch().unwrap();
                assert_all(&y, if is_used { 1.0 } else { 0.0 });
            });
        }
    }
}

#[test]
fn a_graph_keeps_a_slice_that_is_lent_off_the_captured_stream() {
    with_each_stream(|stream| {
        // SAFETY: the slice is used on one stream, after its buffer's work has ended.
        unsafe { stream.context().disable_event_tracking() };
        let (pool, elsewhere) = (pool_on(stream), pool_on(&stream.context().new_stream().unwrap()));
        let mut seen = filled(&pool, 0.0);
        let x = filled(&elsewhere, 1.0);
        let (mut graph, ()) =
            capture(&pool, |_| Ok(lent(&x, |slice| stream.memcpy_dtod(slice, &mut seen))??));
        drop(x);
        let _later = filled(&elsewhere, 7.0);
        launch(&mut graph);
        assert_all(&seen, 1.0);

        let mut x = elsewhere.alloc_from_slice(&[1.0f32; LEN]).unwrap();
        elsewhere.stream().synchronize().unwrap();
        // SAFETY: the slice stays where it is, and is only filled.
        let mut fill = || unsafe { x.with_cuda_slice_mut(|slice| stream.memset_zeros(slice)) };
        let graph = captured(stream, || Ok(fill()??));
        drop(x);
        let later = elsewhere.alloc_from_slice(&[7.0f32; LEN]).unwrap();
        graph.launch().and_then(|()| stream.synchronize()).unwrap();
        assert_all(&later, 7.0);
    });
}

#[test]
fn a_pool_that_is_dropped_in_a_capture_leaves_it_valid_and_leaks_nothing() {
    for (growth, is_used) in GROWTHS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        with_each_stream(|stream| {
            let pool = builder_on(stream).growth(growth).build().unwrap();
            let (mut x, mut other) = (filled(&pool, 1.0), filled(&pool_on(stream), 1.0));
            let graph = captured(stream, || {
                stream.memset_zeros(if is_used { &mut x } else { &mut other })?;
                drop((x, pool));
                Ok(())
            });
            graph.launch().unwrap();
            assert_all(&other, if is_used { 1.0 } else { 0.0 });
        });
    }
}

#[test]
fn a_graph_keeps_a_workspace_and_a_planned_step_past_their_pool() {
    with_each_stream(|stream| {
        let pool = pool_on(&stream.context().new_stream().unwrap()).on_stream(stream).unwrap();
        let group = MemoryGroup::new().slot("slot", Slot::temporary::<f32>(LEN));
        let regions = group.allocate(&pool.on_stream(stream.fork().unwrap()).unwrap(), 1).unwrap();
        let lease = regions.acquire(&pool).unwrap();
        let mut steps = Steps::new(&pool).unwrap();
        for _ in 0..2 {
            drop(filled(steps.begin().unwrap(), 1.0));
        }
        let mut planned = filled(steps.begin().unwrap(), 1.0);
        let graph = captured(stream, || {
            stream.memset_zeros(&mut lease.write::<f32>("slot")?)?;
            Ok(stream.memset_zeros(&mut planned)?)
        });
        drop((planned, steps));
        drop(lease);
        drop(regions);
        let later = [7.0; 4].map(|value| filled(&pool, value));
        graph.launch().unwrap();
        later.iter().for_each(|buffer| assert_all(buffer, 7.0));
    });
}

#[test]
fn checked_mode_leaves_a_capture_on_another_stream_valid() {
    for is_held in [true, false] {
        with_each_stream(|stream| {
            let builder = builder_on(&stream.context().new_stream().unwrap());
            let pool = builder.poison(true).red_zones(true).quarantine(0).build().unwrap();
            let _held = is_held.then(|| pool.on_stream(stream).unwrap());
            let [mut x, before, freed] = [1.0; 3].map(|value| filled(&pool, value));
            let graph = captured(stream, || {
                drop(before);
                stream.memset_zeros(&mut x)?;
                drop(freed);
                _ = pool.check_buffers();
                Ok(())
            });
            graph.launch().and_then(|()| stream.synchronize()).unwrap();
            assert_all(&x, 0.0);
        });
    }
}

#[test]
fn checked_mode_leaves_a_capture_valid_that_no_pool_has_seen() {
    with_each_stream(|stream| {
        let builder = builder_on(&stream.context().new_stream().unwrap());
        let pool = builder.poison(true).red_zones(true).build().unwrap();
        let [_live, _] = [1.0; 2].map(|value| filled(&pool, value));
        captured(stream, || {
            _ = (pool.check_buffers(), pool.trim());
            Ok(())
        });
    });
}

#[test]
fn waiting_for_the_backend_covers_uses_on_streams_that_no_pool_has_been_given() {
    for work in &WAYS[..4] {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let (driver, context) = (gpu.stand_in().unwrap(), context());
        let [home, unseen, side] = [(); 3].map(|()| context.new_stream().unwrap());
        let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
        let [x, mut y, mut z] = [1.0; 3].map(|value| filled(&pool, value));
        let _graph = captured(&unseen, || Ok(unseen.memset_zeros(&mut z)?));
        work(&side, &saxpy, &x, &mut y).unwrap();
        drop((side, y));
        pool.backend().synchronize().unwrap();
        assert_eq!(driver.pending_work(), 0);
    }
}

/// A pool whose whole limit is kept by a dropped graph with a pending launch.
fn kept_full(stream: &Arc<CudaStream>) -> Pool<Cuda> {
    let pool = tight_pool_on(stream);
    let mut all = pool.alloc_zeroed::<u8>(2 * MIB).unwrap();
    let graph = captured(stream, || Ok(stream.memset_zeros(&mut all)?));
    drop(all);
    assert!(!pool.backend().wait_for_released(), "the graph can still be launched");
    stall(stream);
    graph.launch().unwrap();
    pool
}

#[test]
fn the_backend_waits_for_the_last_launch_of_a_dropped_graph() {
    with_each_stream(|stream| {
        let pool = kept_full(stream);
        assert!(pool.backend().wait_for_released());
        pool.alloc_bytes(2 * MIB).unwrap();
        assert!(!pool.backend().wait_for_released());
    });
}

#[test]
fn a_request_at_the_limit_waits_for_the_last_launch_of_a_dropped_graph() {
    with_each_stream(|stream| _ = kept_full(stream).alloc_bytes(2 * MIB).unwrap());
}

#[test]
fn cudarc_does_not_order_its_own_slices_after_a_launch_either() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let context = context();
    let [stream, side] = [(); 2].map(|()| context.new_stream().unwrap());
    // SAFETY: the slice is not used before the capture.
    let mut slice = unsafe { stream.alloc::<f32>(LEN) }.unwrap();
    let graph = captured(&stream, || Ok(stream.memset_zeros(&mut slice)?));
    let driver = gpu.stand_in().unwrap();
    let records = driver.calls_to("cuEventRecord");
    graph.launch().unwrap();
    assert_eq!(driver.calls_to("cuEventRecord"), records);
    // The slice's events stand for a node of the graph, and cannot be waited for.
    _ = side.memset_zeros(&mut slice);
    assert_ne!(driver.take_violations(), [""; 0]);
    _ = (context.check_err(), context.synchronize());
    drop(slice);
    driver.take_violations();
    driver.take_leaks();
}

#[test]
fn a_pool_under_pressure_on_another_thread_invalidates_no_capture() {
    let Some(gpu) = Gpu::acquire() else { return };
    let context = context();
    let [stream, reader] = [(); 2].map(|()| context.new_stream().unwrap());
    let pool = builder_on(&stream).limit(4 * MIB).build().unwrap();
    let (other, is_done) =
        (pool.on_stream(context.new_stream().unwrap()).unwrap(), AtomicBool::new(false));
    let mut x = filled(&pool, 1.0);
    let survived = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                _ = other.alloc_bytes(3 * MIB);
            }
        });
        let rounds = scope.spawn(|| {
            for round in 0..2000 {
                if let Ok(mut block) = pool.alloc_zeroed::<u8>(MIB)
                    && round % 2 == 0
                {
                    reader.memset_zeros(&mut block).unwrap();
                }
                captured(&stream, || Ok(stream.memset_zeros(&mut x)?));
            }
        });
        let outcome = rounds.join();
        is_done.store(true, Relaxed);
        outcome
    });
    assert!(survived.is_ok());
    // A whole capture can pass while the pool marks the stream. Asking about that mark fails harmlessly.
    let mut violations = gpu.stand_in().map_or_else(Vec::new, |driver| driver.take_violations());
    violations
        .retain(|it| !(it.starts_with("cuEventQuery") && it.ends_with("recorded in a capture")));
    assert_eq!(violations, [""; 0]);
}

#[test]
fn a_read_that_cannot_follow_a_launch_is_refused_until_the_next_capture_has_ended() {
    with_each_stream(|stream| {
        let (pool, staging) = (pool_on(stream), pinned_pool());
        let (mut x, mut back) = (filled(&pool, 1.0), staging.alloc_zeroed::<f32>(LEN).unwrap());
        let graph = captured(stream, || Ok(x.memcpy_dtoh(stream, &mut back)?));
        graph.launch().unwrap();
        captured(stream, || {
            assert_eq!(back.read_to_vec(), Err(CAPTURING));
            Ok(stream.memset_zeros(&mut x)?)
        });
        assert_all(&back, 1.0);
    });
}

#[test]
fn a_pools_graph_follows_the_launches_of_one_that_writes_its_input() {
    for is_captured_first in [true, false] {
        with_each_stream(|stream| {
            let pool = pool_on(&stream.context().new_stream().unwrap());
            let (_holds_it, saxpy) =
                (pool.on_stream(stream).unwrap(), Saxpy::load(stream.context()));
            let [x, mut y, mut z] = [1.0, 0.0, 0.0].map(|value| filled(&pool, value));
            let mut read = |y: &_| capture(&pool, |it| saxpy.add_plainly(it.stream(), y, &mut z)).0;
            let early = is_captured_first.then(|| read(&y));
            let writer = captured(stream, || saxpy.add_plainly(stream, &x, &mut y));
            let mut reader = early.unwrap_or_else(|| read(&y));
            writer.launch().unwrap();
            launch(&mut reader);
            assert_all(&z, 1.0);
        });
    }
}

#[test]
fn the_pool_grows_for_the_buffers_that_a_capture_keeps() {
    with_each_stream(|stream| {
        let (pool, saxpy) = (pool_on(stream), Saxpy::load(stream.context()));
        let (ones, mut sum) = (filled(&pool, 1.0), filled(&pool, 0.0));
        let graph = captured(stream, || {
            (0..8).try_for_each(|_| {
                // SAFETY: the graph writes these values before it reads them.
                let mut layer = unsafe { pool.alloc_uninit::<f32>(MIB)?.assume_init() };
                ones.memcpy_dtod(stream, &mut layer)?;
                saxpy.add_plainly(stream, &layer, &mut sum)
            })
        });
        graph.launch().unwrap();
        assert_all(&sum, 8.0);
    });
}

#[test]
fn a_launch_that_was_prepared_before_the_capture_fails_as_with_cudarcs_slices() {
    for is_at_home in [false, true] {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let context = context();
        let stream = context.new_stream().unwrap();
        let pool = pool_on(&if is_at_home { stream.clone() } else { context.default_stream() });
        let (saxpy, x, mut y) = (Saxpy::load(&context), filled(&pool, 1.0), filled(&pool, 2.0));
        let mut launch = stream.launch_builder(&saxpy.0);
        launch.arg(&1.0f32).arg(&x).arg(&mut y).arg(&(LEN as u32));
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        // SAFETY: the arguments match the kernel, and hold `LEN` values.
        assert!(unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.is_err());
        assert!(stream.end_capture(sys::CUgraphInstantiate_flags(0)).is_err());
        assert_eq!(gpu.stand_in().unwrap().take_violations().len(), 1);
        assert_all(&y, 2.0);
    }
}

#[test]
fn a_launch_costs_the_same_however_many_streams_and_graphs_have_used_its_buffers() {
    let costs = [20, 80].map(|count| {
        let gpu = Gpu::acquire_stand_in()?;
        let (driver, context) = (gpu.stand_in().unwrap(), context());
        let streams = Vec::from_iter((0..count).map(|_| context.new_stream().unwrap()));
        let (home, saxpy) = (context.new_stream().unwrap(), Saxpy::load(&context));
        let pool = pool_on(&home);
        let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
        let mut add = |stream: &CudaStream| saxpy.add_plainly(stream, &x, &mut y);
        let _graphs = Vec::from_iter((0..count).map(|_| captured(&home, || add(&home))));
        (0..count).for_each(|_| drop(capture(&pool, |_| add(&home))));
        context.synchronize().unwrap();
        let mut calls = 0;
        for stream in streams.iter().chain(&streams) {
            calls = driver.calls();
            add(stream).unwrap();
        }
        Some(driver.calls() - calls)
    });
    assert_eq!(costs[0], costs[1]);
}

#[test]
fn a_graph_follows_the_earlier_work_of_a_home_stream_that_is_forked_into_its_capture() {
    for (work, is_used_at_home) in WAYS[..4].iter().flat_map(|way| [(way, true), (way, false)]) {
        with_each_stream(|stream| {
            let (home, saxpy) =
                (stream.context().new_stream().unwrap(), Saxpy::load(stream.context()));
            let pool = pool_on(&home);
            let _holds_it = is_used_at_home.then(|| pool.on_stream(stream).unwrap());
            let (x, mut y) = (filled(&pool, 1.0), filled(&pool, 0.0));
            let graph = captured(stream, || {
                home.join(stream)?;
                work(if is_used_at_home { &home } else { stream }, &saxpy, &x, &mut y)?;
                Ok(stream.join(&home)?)
            });
            graph.launch().and_then(|()| stream.synchronize()).unwrap();
            assert_all(&y, 1.0);
        });
    }
}

#[test]
fn with_no_event_tracking_only_a_declaration_keeps_a_buffer_whose_use_spans_the_capture() {
    for (is_lent, is_declared) in [(true, true), (true, false), (false, true), (false, false)] {
        with_each_stream(|stream| {
            // SAFETY: the slice is used on one stream.
            unsafe { stream.context().disable_event_tracking() };
            let (pool, saxpy) = (pool_on(stream), Saxpy::load(stream.context()));
            let (x, mut y) = (filled(&pool, 1.0), stream.alloc_zeros::<f32>(LEN).unwrap());
            let capture = |launch: &mut LaunchArgs| {
                captured(stream, || {
                    is_declared.then(|| x.record_use(&pool)).transpose()?;
                    // SAFETY: the arguments match the kernel, and the graph is never launched.
                    Ok(unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }
                        .map(drop)?)
                })
            };
            let (builder, len) = (|| stream.launch_builder(&saxpy.0), LEN as u32);
            let _graph = match is_lent {
                true => lent(&x, |x| capture(builder().arg(&1f32).arg(x).arg(&mut y).arg(&len)))
                    .unwrap(),
                false => capture(builder().arg(&1f32).arg(&x).arg(&mut y).arg(&len)),
            };
            drop(x);
            assert_eq!(pool.stats().live_blocks, usize::from(is_declared));
        });
    }
}

#[test]
fn no_graph_keeps_a_slice_of_cudarcs() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let context = context();
    // SAFETY: the slice is used on one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let mut slice = stream.alloc_zeros::<f32>(LEN).unwrap();
    let graph = captured(&stream, || Ok(stream.memset_zeros(&mut slice)?));
    drop(slice);
    _ = graph.launch();
    assert_ne!(gpu.stand_in().unwrap().take_violations(), [""; 0]);
}
