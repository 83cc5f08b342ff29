//! Errors, panics and lost devices.

use crate::rig::*;
use std::{error::Error, sync::mpsc};

#[test]
fn the_first_error_wins_and_arrives_after_what_is_in_flight() -> Outcome {
    let (latch, calls, failures) = (Latch::default(), Counter::default(), Counter::default());
    let (arrived, counter, slow) = (latch.arrived.clone(), failures.clone(), latch.clone());
    let early = Function::new("early", move |_| {
        arrived.reaches(1);
        counter.raise();
        Err("early".into())
    });
    let late = Function::new("late", move |_| {
        slow.arrived.raise();
        slow.arrived.reaches(2);
        Err("late".into())
    });
    let (a, b) = (
        loaded(host("a").runners(1), [early, idle("idle")]),
        loaded(host("b"), [late, counted("child", &calls)]),
    );
    let executor = executor_of(&[&a, &b]);
    let graph = executor.graph("g").node("1", "early", ["a"]).node("2", "late", ["b"]).node(
        "3",
        "child",
        ["b"],
    );
    let run = executor.run(graph.order("1", "3").build()?.state()?, ())?;
    failures.reaches(1);
    // The only runner has moved on, so the error has been recorded.
    start(&a, "idle").wait().result?;
    assert!(!run.is_ready());

    latch.arrived.raise();
    assert_eq!(run.wait().result.unwrap_err().source().unwrap().to_string(), "early");
    assert_eq!(calls.get(), 0);
    Ok(())
}

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("in a drop");
    }
}

#[test]
fn panics_are_contained() -> Outcome {
    let latch = Latch::default();
    let panicking = Function::new("panic", |_| panic!("bad {}", "shape")).output::<u8>("y", 64);
    let bombing = Function::new("bomb", |_| std::panic::panic_any(Bomb));
    let device = loaded(host("cpu").runners(1), [panicking, bombing, latch.function("hold")]);
    assert_is!(start(&device, "panic").wait().result, Err(RuntimeError::Panicked { message, .. }) if message == "bad shape");
    assert_is!(start(&device, "bomb").wait().result, Err(RuntimeError::Panicked { .. }));
    start(&device, "hold").then(|_| panic!("in a callback"));
    device.run(device.state("hold")?, Bomb).unwrap().then(drop);
    latch.open();
    start(&device, "hold").wait().result?;
    assert_eq!(device.stats().live_bytes, 0);
    Ok(device.stop()?)
}

#[test]
fn a_lost_device_is_reported_once_and_leaves_the_rotation() -> Outcome {
    let devices = ["a", "b"].map(|name| loaded(sim(name), [idle("f").output::<u8>("y", 64)]));
    let (executor, (reports, received)) = (executor_of(&devices.each_ref()), mpsc::channel());
    let report = move |device: &str, cause: &BackendError| {
        _ = reports.send((device.to_owned(), cause.clone()))
    };
    executor.on_fatal_error(|_, _| panic!("in a reporter"));
    executor.on_fatal_error(report.clone());
    let graph = executor.graph("g").node("1", "f", ["a", "b"]).build()?;
    let next = || devices_of(&executor, graph.state()?);
    assert_eq!([next()?, next()?], ["a", "b"]);

    devices[0].backend().fail_all_calls(LOST);
    assert_is!(next(), Err(RuntimeError::DeviceLost { cause: LOST, .. }));
    assert_eq!([next()?, next()?, next()?], ["b"; 3]);
    let mut bound = graph.state()?;
    bound.bind("1", "a")?;
    assert_is!(
        executor.run(bound, ()),
        Err(Refused { error: RuntimeError::DeviceLost { .. }, .. })
    );
    assert_eq!(Vec::from_iter(received.try_iter()), [("a".into(), LOST)]);
    devices[0].on_fatal_error(report);
    assert_eq!(received.try_iter().count(), 1);
    Ok(devices[0].stop()?)
}

#[test]
fn a_function_can_declare_its_device_lost_which_fails_the_runs_that_wait() {
    let go = Counter::default();
    let signal = go.clone();
    let fatal = Function::new("f", move |_| {
        signal.reaches(1);
        Err(LOST.into())
    });
    let device = loaded(sim("card").limit(8 * MIB), [fatal.input::<u8>("x", 6 * MIB)]);
    let runs = [(); 3].map(|()| start(&device, "f"));
    go.raise();
    for run in runs {
        assert_is!(run.wait().result, Err(RuntimeError::DeviceLost { .. }));
    }
}

#[test]
fn whichever_backend_call_fails_the_result_arrives_and_nothing_leaks() {
    let mut failures = 0;
    for k in 1..60 {
        let card = Sim::new();
        let device = DeviceManager::builder("card", card.clone()).start().unwrap();
        let function =
            idle("f").constant("w", [1u8; 9]).input::<u8>("x", MIB).output::<u8>("y", 64);
        card.fail_call(k, BackendError::Call { call: "any", code: 1 });
        let outcome = device.add_network(network([function]));
        let outcome = outcome.and_then(|()| device.run(device.state("f")?, ())?.wait().result);
        failures += usize::from(outcome.is_err());
        card.clear_failures();
        device.stop().unwrap();
        assert_eq!(
            (device.stats().live_bytes, device.available_memory()),
            (0, device.info().max_memory),
            "{k}"
        );
    }
    assert!((10..59).contains(&failures), "{failures}");
}

#[test]
fn whichever_call_of_a_run_finds_the_device_lost_takes_it_out_of_rotation() {
    let mut losses = 0;
    for k in 1..30 {
        let function = idle("f").input::<u8>("x", MIB).output::<u8>("y", 64);
        let (device, reports) = (loaded(sim("card"), [function]), Counter::default());
        let counter = reports.clone();
        device.on_fatal_error(move |_, _| counter.raise());
        device.backend().fail_call(k, LOST);
        let run = device.run(device.state("f").unwrap(), ()).map_err(RuntimeError::from);
        if let Err(error) = run.and_then(|run| run.wait().result) {
            assert_is!((error, reports.get()), (RuntimeError::DeviceLost { .. }, 1));
            losses += 1;
        }
    }
    assert!((5..29).contains(&losses), "{losses}");
}

#[test]
fn a_copy_from_a_lost_device_leaves_the_other_in_use() -> Outcome {
    let latch = Latch::default();
    let a = loaded(sim("a"), [idle("make").output::<u8>("y", 64)]);
    let b = loaded(host("b"), [latch.function("hold"), idle("take").input::<u8>("x", 64)]);
    let executor = Executor::builder().device(&a).device(&b).build()?;
    let graph = executor.graph("g").node("1", "make", ["a"]).node("2", "hold", ["b"]);
    let graph =
        graph.node("3", "take", ["b"]).order("1", "2").order("2", "3").edge("1", "y", "3", "x");
    let run = executor.run(graph.build()?.state()?, ())?;
    latch.arrived.reaches(1);
    a.backend().fail_all_calls(LOST);
    latch.open();
    assert_is!(run.wait().result, Err(RuntimeError::DeviceLost { device, .. }) if &*device == "a");
    Ok(start(&b, "take").wait().result?)
}

#[test]
fn a_failed_copy_between_devices_of_one_kind_blames_the_lost_end() -> Outcome {
    for lost in ["a", "b"] {
        let latch = Latch::default();
        let [a, b] = ["a", "b"].map(|name| {
            loaded(
                sim(name),
                [idle("make").output::<u8>("y", 64), idle("take").input::<u8>("x", 64)],
            )
        });
        let cpu = loaded(host("cpu"), [latch.function("hold")]);
        let executor = Executor::builder().device(&a).device(&b).device(&cpu).build()?;
        let graph = executor.graph("g").node("1", "make", ["a"]).node("2", "hold", ["cpu"]);
        let graph =
            graph.node("3", "take", ["b"]).order("1", "2").order("2", "3").edge("1", "y", "3", "x");
        let run = executor.run(graph.build()?.state()?, ())?;
        latch.arrived.reaches(1);
        let (failing, healthy) = if lost == "a" { (&a, &b) } else { (&b, &a) };
        failing.backend().fail_all_calls(LOST);
        latch.open();
        assert_is!(run.wait().result, Err(RuntimeError::DeviceLost { device, .. }) if &*device == lost);
        start(healthy, "take").wait().result?;
    }
    Ok(())
}
