//! More runs than the devices can take, and runs that fit only some of their replicas.

use crate::rig::*;

/// Starts runs until one is refused as `QueueFull`.
fn until_full<B: Device>(device: &DeviceManager<B>, function: &str) -> Vec<Run<()>> {
    let mut runs = Vec::new();
    while runs.len() < 1000 {
        match device.run(device.state(function).unwrap(), ()) {
            Ok(run) => runs.push(run),
            Err(Refused { error: RuntimeError::QueueFull, .. }) => break,
            Err(refused) => panic!("{refused}"),
        }
    }
    runs
}

#[test]
fn runs_that_wait_for_a_runner_fill_the_queue() -> Outcome {
    let latch = Latch::default();
    let device = loaded(host("cpu").runners(2).queue(8), [latch.function("hold")]);
    let runs = until_full(&device, "hold");
    latch.open();
    assert_eq!(runs.len(), 10);
    runs.into_iter().try_for_each(|run| run.wait().result)?;
    Ok(start(&device, "hold").wait().result?)
}

#[test]
fn runs_that_wait_for_their_callback_fill_the_queue() {
    let (gate, entered, may_return) = (Counter::default(), Counter::default(), Counter::default());
    let opened = gate.clone();
    let step = Counter::default();
    let gated = Function::<Host>::new("gated", move |_| {
        step.raise();
        opened.reaches(step.get());
        Ok(())
    });
    let device = loaded(host("cpu").runners(1).queue(3), [gated]);
    let mut accepted = 0;
    while accepted < 20
        && let Ok(run) = device.run(device.state("gated").unwrap(), ())
    {
        let (has_entered, may_return) = (entered.clone(), may_return.clone());
        run.then(move |_| {
            has_entered.raise();
            may_return.reaches(1);
        });
        gate.raise();
        entered.reaches(1);
        accepted += 1;
    }
    may_return.raise();
    // One callback is running, and the queue and the runner have room for four more runs.
    assert_eq!(accepted, 5);
}

#[test]
fn runs_in_turn_need_no_queue() -> Outcome {
    let device = loaded(host("cpu").runners(1).queue(0), [add("add", 1)]);
    Ok((0..2000).try_for_each(|_| start(&device, "add").wait().result)?)
}

#[test]
fn round_robin_skips_a_replica_that_cannot_fit_the_run() -> Outcome {
    let [small, large] = [("small", 8), ("large", 64)].map(|(name, limit)| {
        loaded(sim(name).limit(limit * MIB), [idle("make").output::<u8>("y", 6 * MIB)])
    });
    let executor = executor_of(&[&small, &large]);
    let graph = executor.graph("g").node("1", "make", ["small"]).output("y1", "1", "y");
    let graph = graph.node("2", "make", ["small", "large"]).output("y2", "2", "y").build()?;
    for _ in 0..4 {
        assert_eq!(devices_of(&executor, graph.state()?)?, "smalllarge");
    }
    let mut bound = graph.state()?;
    bound.bind("2", "small")?;
    assert_is!(devices_of(&executor, bound), Err(RuntimeError::DoesNotFit { .. }));
    Ok(())
}

#[test]
fn a_run_that_fits_no_device_alone_is_spread_over_its_replicas() -> Outcome {
    let [a, b] = ["a", "b"]
        .map(|name| loaded(sim(name).limit(8 * MIB), [idle("make").output::<u8>("y", 6 * MIB)]));
    let executor = executor_of(&[&a, &b]);
    let with = |count: usize| {
        let add = |graph: GraphBuilder, (node, output): (&str, &'static str)| {
            graph.node(node, "make", ["a", "b"]).output(output, node, "y")
        };
        [("1", "y1"), ("2", "y2"), ("3", "y3")][..count]
            .iter()
            .copied()
            .fold(executor.graph("g"), add)
            .build()
    };
    let devices = devices_of(&executor, with(2)?.state()?)?;
    assert!(devices == "ab" || devices == "ba", "{devices}");
    assert_is!(devices_of(&executor, with(3)?.state()?), Err(RuntimeError::DoesNotFit { .. }));
    Ok(())
}

#[test]
fn a_run_that_fits_only_one_packing_is_accepted_in_every_turn() -> Outcome {
    let nodes = [("w", 10), ("x", 2), ("y", 4), ("z", 14)];
    let [a, b] = [("a", 16), ("b", 18)].map(|(name, limit)| {
        let functions = nodes.map(|(name, size)| idle(name).output::<u8>("out", size * MIB));
        loaded(sim(name).limit(limit * MIB), functions)
    });
    let executor = executor_of(&[&a, &b]);
    let add = |graph: GraphBuilder, (name, _)| {
        graph.node(name, name, ["a", "b"]).output(name, name, "out")
    };
    let graph = nodes.into_iter().fold(executor.graph("g"), add).build()?;
    (0..8).try_for_each(|_| Ok(executor.run(graph.state()?, ())?.wait().result?))
}
