//! Building graphs, and placing their nodes.

use crate::rig::*;

fn pair() -> (DeviceManager, DeviceManager, Executor) {
    let functions = |offset| [add("add", offset), idle("idle"), idle("wide").input::<u64>("x", 1)];
    let (a, b) = (loaded(host("a"), functions(1)), loaded(host("b"), functions(100)));
    let executor = executor_of(&[&a, &b]);
    (a, b, executor)
}

#[test]
fn a_bad_graph_is_refused_when_it_is_built() {
    use RuntimeError::*;
    let (a, b, executor) = pair();
    a.add_network(Network::new("more").function(idle("odd"))).unwrap();
    b.add_network(Network::new("more").function(idle("odd").output::<u8>("y", 1))).unwrap();
    let graph = || executor.graph("g").node("first", "add", ["a"]).input("x", "first", "x");
    let then = |function| graph().node("second", function, ["b"]);
    assert_is!(
        then("wide").edge("first", "y", "second", "x").build(),
        Err(SizeMismatch { expected: 8, given: 4, .. })
    );
    assert_is!(then("wide").input("x", "second", "x").build(), Err(SizeMismatch { .. }));
    assert_is!(then("add").build(), Err(Unconnected(..)));
    assert_is!(then("add").edge("first", "x", "second", "x").build(), Err(UnknownPort(..)));
    assert_is!(then("sub").build(), Err(UnknownFunction(_)));
    assert_is!(graph().input("other", "first", "x").build(), Err(DuplicatePort(..)));
    assert_is!(
        graph().output("y", "first", "y").output("y", "first", "y").build(),
        Err(DuplicatePort(..))
    );
    assert_is!(graph().order("first", "third").build(), Err(UnknownNode(_)));
    assert_is!(graph().node("first", "idle", ["a"]).build(), Err(DuplicateName(_)));
    assert_is!(graph().node("second", "idle", ["c"]).build(), Err(UnknownDevice(_)));
    assert_is!(graph().node("second", "idle", [""; 0]).build(), Err(BadReplicas(_)));
    assert_is!(graph().node("second", "odd", ["a", "b"]).build(), Err(BadReplicas(_)));
    // The first node comes after the cycle, and is not on it.
    let cycle = then("idle").order("second", "second").order("second", "first").build();
    assert_is!(cycle, Err(Cycle(node)) if &*node == "second");
    let huge = (0..1 << 15).fold(graph(), |graph, at| graph.node(&at.to_string(), "idle", ["a"]));
    assert_is!(huge.build(), Err(Config(_)));
    assert_is!(Executor::builder().device(&a).device(&a).build(), Err(DuplicateName(_)));
}

#[test]
fn an_empty_graph_succeeds_at_once() -> Outcome {
    let executor = Executor::builder().build()?;
    let run = executor.run(executor.graph("nothing").build()?.state()?, ())?;
    assert!(run.is_ready());
    Ok(run.wait().result?)
}

#[test]
fn replicas_take_turns_unless_they_are_bound_or_fixed() -> Outcome {
    let (_a, _b, executor) = pair();
    let graph =
        executor.graph("g").node("1", "idle", ["a", "b"]).node("2", "idle", ["b"]).build()?;
    let four = |prepare: fn(&mut State)| {
        [(); 4].map(|()| {
            let mut state = graph.state().unwrap();
            prepare(&mut state);
            devices_of(&executor, state).unwrap()
        })
    };
    assert_eq!(four(|_| ()), ["ab", "bb", "ab", "bb"]);
    assert_eq!(four(|state| state.bind("1", "b").unwrap()), ["bb"; 4]);
    assert_is!(graph.state()?.bind("2", "a"), Err(RuntimeError::UnknownDevice(_)));
    assert_is!(graph.state()?.bind("3", "a"), Err(RuntimeError::UnknownNode(_)));

    let late = graph.state()?;
    graph.free_states();
    graph.create_fixed_states(2)?;
    drop(late);
    assert_eq!(graph.idle_states(), 2);
    let _on_a = graph.state()?;
    assert_eq!(four(|_| ()), ["bb"; 4]);
    assert_is!(graph.create_states(usize::MAX), Err(RuntimeError::Config(_)));
    Ok(())
}

#[test]
fn values_cross_between_kinds_of_device() -> Outcome {
    let (a, b, _) = pair();
    let card = loaded(sim("card"), [idle("blank").input::<u32>("x", 1).output::<u32>("y", 1)]);
    let executor = Executor::builder().device(&a).device(&b).device(&card).build()?;
    let graph = executor.graph("g").node("1", "add", ["a"]).node("2", "add", ["b"]);
    let graph = graph.node("3", "blank", ["card"]).node("4", "add", ["a"]).input("x", "1", "x");
    let graph = graph.edge("1", "y", "2", "x").edge("2", "y", "3", "x").edge("3", "y", "4", "x");
    let mut state = graph.output("real", "2", "y").output("blanked", "4", "y").build()?.state()?;
    state.write("x", &[5u32])?;
    let done = executor.run(state, ())?.wait();
    done.result?;
    assert_eq!([done.state.read::<u32>("real")?, done.state.read("blanked")?], [[106], [1]]);
    Ok(())
}

#[test]
fn values_are_freed_after_their_last_reader_and_a_warm_run_calls_no_backend() -> Outcome {
    let latch = Latch::default();
    let stage = || idle("stage").input::<u8>("x", MIB).output::<u8>("y", MIB);
    let (a, b) = (loaded(sim("a"), [stage()]), loaded(sim("b"), [stage(), latch.function("hold")]));
    let executor = executor_of(&[&a, &b]);
    let mut graph =
        executor.graph("chain").input("x", "0", "x").node("end", "hold", ["b"]).order("19", "end");
    for at in 0..20 {
        graph = graph.node(&at.to_string(), "stage", [["a", "b"][at / 10]]);
    }
    let link =
        |graph: GraphBuilder, at: u32| graph.edge(&at.to_string(), "y", &(at + 1).to_string(), "x");
    let graph = (0..19).fold(graph, link).build()?;
    graph.create_states(1)?;
    let run = executor.run(graph.state()?, ())?;
    latch.arrived.reaches(1);
    for stats in [a.stats(), b.stats()] {
        assert_eq!((stats.live_bytes, stats.peak_requested_bytes), (0, 2 * MIB));
    }
    latch.open();
    run.wait().result?;

    let calls = || [&a, &b].map(|device| device.backend().stats().memory_calls);
    let cold = calls();
    (0..20).try_for_each(|_| executor.run(graph.state()?, ())?.wait().result)?;
    assert_eq!((calls(), graph.idle_states()), (cold, 1));
    Ok(())
}

#[test]
fn nodes_that_are_ready_together_run_together_and_a_child_waits_for_all() -> Outcome {
    let (latch, calls) = (Latch::default(), Counter::default());
    let device = loaded(host("a").runners(3), [latch.function("hold"), counted("last", &calls)]);
    let executor = executor_of(&[&device]);
    let side = |graph: GraphBuilder, name| graph.node(name, "hold", ["a"]).order(name, "join");
    let graph =
        ["1", "2", "3"].into_iter().fold(executor.graph("g").node("join", "last", ["a"]), side);
    let mut state = graph.build()?.state()?;
    state.record_timings();
    let run = executor.run(state, ())?;
    latch.arrived.reaches(3);
    latch.open();
    let done = run.wait();
    let Timings { admitted, finished, nodes, .. } = done.timings.unwrap();
    let (join, sides) = nodes.split_last().unwrap();
    assert_eq!((&*join.node, sides.len(), calls.get()), ("join", 3, 1));
    for side in sides {
        let times =
            [admitted.unwrap(), side.started, side.enqueued, side.finished, join.started, finished];
        assert!(times.is_sorted(), "{times:?}");
    }
    assert_eq!(executor.run(done.state, ())?.wait().timings, None);
    Ok(())
}

#[test]
fn shutdown_refuses_new_runs_and_waits_for_the_rest() -> Outcome {
    let latch = Latch::default();
    let device = loaded(host("a"), [latch.function("hold")]);
    let executor = executor_of(&[&device]);
    let graph = executor.graph("g").node("1", "hold", ["a"]).build()?;
    let (run, ended) = (executor.run(graph.state()?, ())?, executor.shutdown_async());
    assert_is!(
        executor.run(graph.state()?, 7),
        Err(Refused { error: RuntimeError::Stopped(_), context: 7, .. })
    );
    assert!(!ended.is_ready());
    latch.open();
    executor.shutdown()?;
    assert!(run.is_ready());
    Ok(start(&device, "hold").wait().result?)
}

#[test]
fn ports_and_constants_may_be_empty() -> Outcome {
    fn hollow<B: Device>() -> [Function<B>; 1] {
        let function = Function::<B>::new("f", |pack| {
            let read = pack.read::<u64>("x")?.len() + pack.read::<u64>("w")?.len();
            assert_eq!(read + pack.write::<u64>("y")?.len(), 0);
            Ok(())
        });
        [function.constant("w", [0u64; 0]).input::<u64>("x", 0).output::<u64>("y", 0)]
    }
    let (a, b) = (loaded(host("a"), hollow()), loaded(sim("b"), hollow()));
    let executor = Executor::builder().device(&a).device(&b).build()?;
    let graph =
        executor.graph("g").node("1", "f", ["a"]).node("2", "f", ["b"]).node("3", "f", ["a"]);
    let graph = graph.input("x", "1", "x").edge("1", "y", "2", "x").edge("2", "y", "3", "x");
    let mut state = graph.output("y", "3", "y").output("z", "2", "y").build()?.state()?;
    state.write::<u64>("x", &[])?;
    let mut done = executor.run(state, ())?.wait();
    done.result?;
    assert!(
        done.state.read::<u64>("y")?.is_empty() && done.state.output_cells::<u64>("z")?.is_empty()
    );
    Ok(())
}

#[test]
fn a_wide_layer_takes_the_buffers_of_one_that_has_ended() -> Outcome {
    const WIDTH: usize = 5_000;
    let device = loaded(sim("card"), [idle("f").output::<u8>("y", 1024), idle("join")]);
    let executor = executor_of(&[&device]);
    let graph = (0..WIDTH).fold(executor.graph("g").node("join", "join", ["card"]), |graph, at| {
        let (before, after) = (format!("before {at}"), format!("after {at}"));
        let graph = graph.node(&before, "f", ["card"]).node(&after, "f", ["card"]);
        graph.order(&before, "join").order("join", &after)
    });
    executor.run(graph.build()?.state()?, ())?.wait().result?;
    assert_eq!(device.stats().peak_requested_bytes, WIDTH * 1024);
    Ok(())
}
