//! The runtime on CUDA devices.

use crate::rig::*;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use device_buddy::{
    backend::{Cuda, Host},
    runtime::*,
    workspace::Slot,
};
use std::sync::Arc;

fn device(name: &str, context: &Arc<CudaContext>) -> DeviceManagerBuilder<Cuda> {
    DeviceManager::builder(name, Cuda::new(context).unwrap()).limit(256 * MIB)
}

/// `y = x + w`, by a kernel that gets bare addresses, so that only the runtime orders it.
fn add(context: &Arc<CudaContext>, w: f32) -> Network<Cuda> {
    let saxpy = Saxpy::load(context);
    let function = Function::<Cuda>::new("add", move |pack| {
        let (x, mut sum) = (pack.read::<f32>("x")?, pack.write::<f32>("sum")?);
        sum.copy_from(pack.read::<f32>("w")?)?;
        let (len, mut launch) = (LEN as u32, pack.pool().stream().launch_builder(&saxpy.0));
        launch.arg(&1.0f32).arg(&x).arg(&mut sum).arg(&len);
        // SAFETY: the arguments match the kernel, hold `LEN` values, and are at home on this stream.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
        Ok(pack.write::<f32>("y")?.copy_from(&sum)?)
    });
    let function = function.constant("w", [w; LEN]).slot("sum", Slot::temporary::<f32>(LEN));
    Network::new("model").function(function.input::<f32>("x", LEN).output::<f32>("y", LEN))
}

fn filled_state(state: Result<State, RuntimeError>, value: f32) -> State {
    let mut state = state.unwrap();
    state.write("x", &[value; LEN]).unwrap();
    state
}

#[test]
fn one_runs_copies_overlap_the_next_ones_compute() -> Outcome {
    let Some(gpu) = Gpu::acquire() else { return Ok(()) };
    let card = device("card", &context()).runners(1).start()?;
    card.add_network(add(&context(), 0.5))?;
    let (go, wait) = std::sync::mpsc::channel::<()>();
    let wait = std::sync::Mutex::new(wait);
    let hold = Function::new("hold", move |_| Ok(wait.lock().unwrap().recv()?));
    card.add_network(Network::new("latch").function(hold))?;
    // The waiter is held up until all is queued, since a wait orders all later work.
    let (queued, all_queued) = std::sync::mpsc::channel();
    card.run(card.state("hold")?, ())?.then(move |_| all_queued.recv().unwrap());
    go.send(())?;
    let start = |at| card.run(filled_state(card.state("add"), at as f32), at as f32).unwrap();
    let before = gpu.stand_in().map(|it| (it.operations(), it.critical_path()));
    let runs = Vec::from_iter((0..20).map(start));
    card.add_network(Network::new("behind the runs"))?;
    if let Some((stand_in, (operations, path))) = gpu.stand_in().zip(before) {
        // An upload, a fill, three pieces of compute and a download each; only the middle is in a chain.
        assert_eq!(stand_in.operations() - operations, 20 * 6);
        assert!(stand_in.critical_path() - path <= 20 * 4 + 2);
    }
    queued.send(())?;
    for done in runs.into_iter().map(Run::wait) {
        done.result?;
        assert_eq!(done.state.read::<f32>("y")?, [done.context + 0.5; LEN]);
    }
    let info = card.info();
    assert!(
        gpu.stand_in().is_some()
            || info.peak_flops > Some(1e11) && info.memory_bandwidth > Some(1e10)
    );
    println!("{info:?}");
    Ok(())
}

#[test]
fn values_cross_devices_and_a_warm_run_allocates_nothing() -> Outcome {
    let Some(gpu) = Gpu::acquire() else { return Ok(()) };
    let contexts = [context(), other_context().unwrap_or_else(context)];
    let (a, b) = (device("a", &contexts[0]).start()?, device("b", &contexts[1]).start()?);
    a.add_network(add(&contexts[0], 1.0))?;
    b.add_network(add(&contexts[1], 10.0))?;
    let copy = Function::<Host>::new("add", |pack| {
        Ok(pack.write::<f32>("y")?.copy_from(pack.read::<f32>("x")?)?)
    });
    let cpu = DeviceManager::builder("cpu", Host::new()).start()?;
    cpu.add_network(
        Network::new("model").function(copy.input::<f32>("x", LEN).output::<f32>("y", LEN)),
    )?;
    let executor = Executor::builder().device(&a).device(&b).device(&cpu).build()?;
    let mut graph = executor.graph("g").node("1", "add", ["a"]).input("x", "1", "x");
    for (from, to, device) in
        [("1", "2", "b"), ("1", "3", "b"), ("2", "4", "b"), ("4", "5", "cpu"), ("5", "6", "a")]
    {
        graph = graph.node(to, "add", [device]).edge(from, "y", to, "x");
    }
    let graph = graph.output("short", "3", "y").output("long", "6", "y").build()?;
    graph.create_states(8)?;

    let allocations = || {
        (
            a.stats().backend_calls,
            b.stats().backend_calls,
            gpu.stand_in().map(|it| it.calls_to("cuMemHostAlloc")),
        )
    };
    let mut warm = None;
    for _ in 0..5 {
        let start = |at| executor.run(filled_state(graph.state(), at as f32), at as f32).unwrap();
        for done in Vec::from_iter((0..8).map(start)).into_iter().map(Run::wait) {
            done.result?;
            assert_eq!(done.state.read::<f32>("short")?, [done.context + 11.0; LEN]);
            assert_eq!(done.state.read::<f32>("long")?, [done.context + 22.0; LEN]);
        }
        assert_eq!(*warm.get_or_insert_with(allocations), allocations());
    }
    if let Some(stand_in) = gpu.stand_in() {
        // The two readers on the second device share one copy.
        assert_eq!(stand_in.calls_to("cuMemcpyPeerAsync"), 40);
    }
    b.evict_network("model")?;
    assert_eq!(b.stats().reserved_bytes, 0);
    Ok(())
}

#[test]
fn a_sticky_error_takes_the_device_out_of_rotation() -> Outcome {
    let Some(gpu) = Gpu::acquire_stand_in() else { return Ok(()) };
    let (stand_in, card) = (gpu.stand_in().unwrap(), device("card", &context()).start()?);
    card.add_network(add(&context(), 1.0))?;
    stand_in.fail_next("cuEventSynchronize", 700);
    let result = card.run(card.state("add")?, ())?.wait().result;
    assert!(matches!(result, Err(RuntimeError::DeviceLost { .. })), "{result:?}");
    assert!(card.run(card.state("add")?, ()).is_err());
    // A real context would be gone, and its work with it.
    context().synchronize()?;
    Ok(())
}
