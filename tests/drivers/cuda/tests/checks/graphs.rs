//! Captured work runs at each launch, and is checked there.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::sys::{CUevent_wait_flags, CUgraphInstantiate_flags};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, result};
use stand_in_cuda::Gpu;

use crate::rig::*;

#[test]
fn work_runs_only_at_launch_with_the_pinned_contents_of_that_time() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, host) = (allocate(3).unwrap(), pin(1).unwrap());
    let graph = capture(&rig.a, || {
        upload_from(&rig.a, buffer, host, 1).unwrap();
        copy(&rig.a, buffer + 1, buffer, 1).unwrap();
        fill(&rig.a, buffer + 2, 9, 1).unwrap();
    });
    graph.upload().unwrap();
    assert_eq!(download(&rig.a, buffer, 3).unwrap(), [FRESH; 3]);
    for byte in [1, 2] {
        graph.launch().unwrap();
        poke(host, byte);
        assert_eq!(download(&rig.a, buffer, 3).unwrap(), [byte, byte, 9]);
    }
    graph.launch().unwrap();
    drop(graph);
    poke(host, 3);
    assert_eq!(download(&rig.a, buffer, 1).unwrap(), [3]);
    unpin(host).unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn kernels_and_cublas_run_again_at_each_launch() {
    let Some(_gpu) = Gpu::acquire_stand_in() else { return };
    let context = CudaContext::new(0).unwrap();
    // SAFETY: all work is on one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let saxpy = context.load_module(SAXPY_PTX.into()).unwrap().load_function("saxpy").unwrap();
    let blas = CudaBlas::new(stream.clone()).unwrap();
    let [x, mut y] = [3.0f32, 0.0].map(|value| stream.clone_htod(&[value]).unwrap());
    let (transa, transb, [m, n, k, lda, ldb, ldc]) = (CUBLAS_OP_N, CUBLAS_OP_N, [1; 6]);
    let config = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 2.0, ldc };
    let graph = capture(&stream, || {
        let mut launch = stream.launch_builder(&saxpy);
        launch.arg(&1.0f32).arg(&x).arg(&mut y).arg(&1u32);
        // SAFETY: the arguments match the kernel, and each slice holds one value.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
        // SAFETY: each slice holds a 1 by 1 matrix.
        unsafe { blas.gemm(config, &x, &x, &mut y) }.unwrap();
    });
    for expected in [15.0, 45.0] {
        graph.launch().unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), [expected]);
    }
}

#[test]
fn branches_race_only_between_their_fork_and_join() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(2).unwrap();
    let branches = |offset| {
        capture(&rig.a, || {
            fill(&rig.a, buffer, 1, 2).unwrap();
            rig.b.join(&rig.a).unwrap();
            fill(&rig.a, buffer, 2, 1).unwrap();
            fill(&rig.b, buffer + offset, 3, 1).unwrap();
            rig.a.join(&rig.b).unwrap();
            copy(&rig.a, buffer, buffer + 1, 1).unwrap();
        })
    };
    let (apart, clashing) = (branches(1), branches(0));
    apart.launch().unwrap();
    assert_eq!((rig.driver().operations(), rig.driver().critical_path()), (4, 3));
    assert_eq!(download(&rig.a, buffer, 2).unwrap(), [3, 3]);
    rig.silent();
    clashing.launch().unwrap();
    rig.caught("cuGraphLaunch: race");
    rig.finish(&[buffer]);
}

#[test]
fn a_launch_is_ordered_by_its_stream_and_after_its_own_earlier_launches() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    let graph = capture(&rig.a, || fill(&rig.a, buffer, 1, 1).unwrap());
    fill(&rig.a, buffer, 2, 1).unwrap();
    graph.launch().unwrap();
    launch_on(&rig.b, graph.cu_graph_exec()).unwrap();
    fill(&rig.b, buffer, 3, 1).unwrap();
    rig.silent();
    graph.launch().unwrap();
    rig.caught("cuGraphLaunch: race");
    rig.b.synchronize().unwrap();
    fill(&rig.b, buffer, 3, 1).unwrap();
    rig.caught("the write by cuGraphLaunch");
    rig.finish(&[buffer]);
}

#[test]
fn an_external_wait_follows_the_latest_record_before_the_launch() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, event) = (allocate(1).unwrap(), rig.b.record_event(None).unwrap());
    let graph = capture(&rig.a, || {
        let external = CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL;
        // SAFETY: both handles are live.
        unsafe { result::stream::wait_event(rig.a.cu_stream(), event.cu_event(), external) }
            .unwrap();
        fill(&rig.a, buffer, 1, 1).unwrap();
    });
    fill(&rig.b, buffer, 2, 1).unwrap();
    event.record(&rig.b).unwrap();
    graph.launch().unwrap();
    assert_eq!(download(&rig.a, buffer, 1).unwrap(), [1]);
    drop(event);
    rig.refused(graph.launch(), "not a live event");
    rig.finish(&[buffer]);
}

#[test]
fn memory_must_outlive_pending_and_future_launches() {
    let Some(rig) = Rig::new() else { return };
    let [kept, idle, busy] = [1; 3].map(|len| allocate(len).unwrap());
    let graph = capture(&rig.a, || fill(&rig.a, busy, 1, 1).unwrap());
    graph.launch().unwrap();
    drop(graph);
    free(busy).unwrap();
    rig.caught("still has pending work");

    let graph =
        capture(&rig.a, || [kept, idle].iter().for_each(|&to| fill(&rig.a, to, 1, 1).unwrap()));
    graph.launch().unwrap();
    rig.finish(&[idle]);
    rig.silent();
    rig.refused(graph.launch(), "freed or unmapped");
    assert_eq!(rig.driver().pending_work(), 0);
    rig.finish(&[kept]);
}

#[test]
fn a_launch_needs_a_mapping_at_the_captured_address_and_access_to_it() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(PAGE, 0).unwrap();
    back(start, PAGE);
    let graph = capture(&rig.a, || fill(&rig.a, start, 1, 1).unwrap());
    grant(start, PAGE, 0, READ).unwrap();
    rig.refused(graph.launch(), "was not granted");
    grant(start, PAGE, 0, READ_WRITE).unwrap();
    graph.launch().unwrap();
    rig.a.synchronize().unwrap();
    unmap(start, PAGE).unwrap();
    rig.refused(graph.launch(), "freed or unmapped");
    back(start, PAGE);
    graph.launch().unwrap();
    assert_eq!(download(&rig.a, start, 1).unwrap(), [1]);
    tear_down(start, PAGE);
}

#[test]
fn dead_graphs_and_bad_flags_are_caught() {
    let Some(rig) = Rig::new() else { return };
    let graph = capture(&rig.a, || ());
    let (handle, executable) = (graph.cu_graph(), graph.cu_graph_exec());
    drop(graph);
    rig.refused(launch_on(&rig.a, executable), "not a live executable graph");
    // SAFETY: the stand-in checks the handles.
    unsafe {
        rig.refused(result::graph::exec_destroy(executable), "not a live executable graph");
        rig.refused(result::graph::destroy(handle), "not a live graph");
    }
    rig.a.begin_capture(GLOBAL).unwrap();
    rig.refused(rig.a.end_capture(CUgraphInstantiate_flags(2)).map(drop), "not valid");
}
