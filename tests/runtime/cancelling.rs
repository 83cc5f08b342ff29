//! Runs that are cancelled, or pass their deadlines.

use crate::rig::*;
use std::time::{Duration, Instant};

type Ending = fn(&DeviceManager<Sim>, State) -> Run<()>;

/// Each way to start a run that is ended early, and the error that it gives.
const ENDINGS: [(Ending, &str); 2] = [
    (
        |device, state| {
            let run = device.run(state, ()).unwrap();
            run.canceller().cancel();
            run
        },
        "the run was cancelled",
    ),
    (
        |device, mut state| loop {
            state.set_deadline(Instant::now() + Duration::from_millis(2));
            match device.run(state, ()) {
                Err(Refused { error: RuntimeError::DeadlinePassed, state: back, .. }) => {
                    state = back
                }
                outcome => break outcome.unwrap(),
            }
        },
        "the run's deadline has passed",
    ),
];

#[test]
fn a_run_that_waits_for_memory_or_a_runner_ends_at_once_and_makes_room() -> Outcome {
    for (end, message) in ENDINGS {
        for size in [MIB, 12 * MIB] {
            let (latch, calls) = (Latch::default(), Counter::default());
            let hold = latch.function("hold").output::<u8>("y", 8 * MIB);
            let late = counted("late", &calls).output::<u8>("y", size);
            let device = loaded(sim("card").limit(16 * MIB).runners(1).queue(1), [hold, late]);
            let holder = start(&device, "hold");
            latch.arrived.reaches(1);
            let (live, mut state) = (device.stats().live_bytes, device.state("late")?);
            for _ in 0..3 {
                let done = end(&device, state).wait();
                assert_eq!(done.result.unwrap_err().to_string(), message);
                assert_eq!(device.stats().live_bytes, live);
                state = done.state;
            }
            latch.open();
            holder.wait().result?;
            device.run(state, ())?.wait().result?;
            assert_eq!(calls.get(), 1);
        }
    }
    Ok(())
}

#[test]
fn a_run_in_flight_starts_no_further_node() -> Outcome {
    let (latch, calls) = (Latch::default(), Counter::default());
    let device = loaded(host("cpu"), [latch.function("hold"), counted("next", &calls)]);
    let executor = executor_of(&[&device]);
    let graph = executor.graph("g").node("1", "hold", ["cpu"]).node("2", "next", ["cpu"]);
    let run = executor.run(graph.order("1", "2").build()?.state()?, ())?;
    latch.arrived.reaches(1);
    run.cancel();
    assert!(!run.is_ready());
    latch.open();
    assert_is!(run.wait().result, Err(RuntimeError::Cancelled));
    assert_eq!(calls.get(), 0);
    Ok(())
}

#[test]
fn a_run_that_has_ended_keeps_its_result_and_a_past_deadline_is_refused() -> Outcome {
    let device = loaded(host("cpu"), [add("add", 1)]);
    let mut state = device.state("add")?;
    state.set_deadline(Instant::now() + TIMEOUT);
    let run = device.run(state, ())?;
    while !run.is_ready() {
        std::thread::yield_now();
    }
    run.cancel();
    let mut done = run.wait();
    assert_eq!((done.result?, done.state.read::<u32>("y")?), ((), vec![1]));
    done.state.set_deadline(Instant::now());
    assert_is!(
        device.run(done.state, ()),
        Err(Refused { error: RuntimeError::DeadlinePassed, .. })
    );
    Ok(())
}

#[test]
fn cancelled_runs_do_not_pile_up_behind_a_stuck_runner() -> Outcome {
    let latch = Latch::default();
    let device = loaded(host("cpu").runners(1), [latch.function("hold")]);
    let holder = start(&device, "hold");
    latch.arrived.reaches(1);
    let cancel =
        |_: &usize| device.run(device.state("hold").unwrap(), ()).map(|it| it.cancel()).is_ok();
    let accepted = (0..10_000).take_while(cancel).count();
    latch.open();
    assert_eq!(accepted, 4096);
    Ok(holder.wait().result?)
}

#[test]
fn cancelling_at_any_moment_delivers_each_result_once_and_leaks_nothing() -> Outcome {
    let [a, b] = ["a", "b"].map(|name| {
        let builder = sim(name).limit(8 * MIB).one_function_at_a_time(|_| Ok(()));
        loaded(
            builder,
            ["f", "g"].map(|it| idle(it).input::<u8>("x", 64).output::<u8>("y", 3 * MIB)),
        )
    });
    let (executor, available) = (executor_of(&[&a, &b]), a.available_memory());
    let graph = executor.graph("g").node("1", "f", ["a", "b"]).node("2", "g", ["b"]);
    let graph = graph.input("x", "1", "x").input("x", "2", "x").build()?;
    for round in 0..300 {
        let runs =
            Vec::from_iter((0..6).map(|_| executor.run(graph.state().unwrap(), ()).unwrap()));
        runs.iter().rev().skip(round % 3).step_by(1 + round % 2).for_each(Run::cancel);
        for run in runs {
            assert_is!(run.wait().result, Ok(()) | Err(RuntimeError::Cancelled));
        }
    }
    executor.shutdown()?;
    assert_eq!([a.available_memory(), b.available_memory()], [available; 2]);
    assert_eq!(a.stats().live_bytes + b.stats().live_bytes, 0);
    Ok(())
}
