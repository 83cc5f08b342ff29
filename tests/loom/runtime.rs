//! The real runtime, with one runner and one waiter.

use crate::rig::spawn;
use device_buddy::{backend::Sim, runtime::*};
use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::Arc;

fn explore(scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.max_branches = 20_000;
    model.check(move || {
        let main = loom::thread::Builder::new().stack_size(64 << 10);
        main.spawn(scenario).unwrap().join().unwrap();
    });
}

/// Only what follows the setting up is explored.
fn started(
    builder: DeviceManagerBuilder<Sim>,
    functions: Vec<Function<Sim>>,
) -> DeviceManager<Sim> {
    loom::stop_exploring();
    let device = builder.start().unwrap();
    device
        .add_network(functions.into_iter().fold(Network::new("model"), Network::function))
        .unwrap();
    loom::explore();
    device
}

fn finish(device: DeviceManager<Sim>) {
    loom::skip_branch();
    drop(device);
}

fn card() -> DeviceManagerBuilder<Sim> {
    DeviceManager::builder("card", Sim::new()).runners(1)
}

fn counting(name: &str, calls: &Arc<AtomicUsize>) -> Function<Sim> {
    let calls = Arc::clone(calls);
    Function::new(name, move |_| {
        calls.fetch_add(1, SeqCst);
        Ok(())
    })
}

fn counter() -> Arc<AtomicUsize> {
    Arc::new(AtomicUsize::new(0))
}

#[test]
fn a_result_is_delivered_exactly_once_and_before_the_barrier_opens() {
    explore(|| {
        let (results, device) = (counter(), started(card(), vec![counting("f", &counter())]));
        let executor = Executor::builder().device(&device).build().unwrap();
        let graph =
            executor.graph("g").node("1", "f", ["card"]).node("2", "f", ["card"]).build().unwrap();
        for _ in 0..2 {
            let results = Arc::clone(&results);
            executor
                .run(graph.state().unwrap(), ())
                .unwrap()
                .then(move |_| _ = results.fetch_add(1, SeqCst));
        }
        executor.shutdown().unwrap();
        assert_eq!(results.load(SeqCst), 2);
        drop(executor);
        finish(device);
    });
}

/// A run races with `end`. Either it is refused, or it has ended by the time `end` returns.
fn race_with(end: fn(&DeviceManager<Sim>, &Executor)) {
    let calls = counter();
    let device = started(card(), vec![counting("f", &calls)]);
    let executor = Executor::builder().device(&device).build().unwrap();
    let state = executor.graph("g").node("1", "f", ["card"]).build().unwrap().state().unwrap();
    let racing = executor.clone();
    let racer = spawn(move || racing.run(state, ()).map(|run| run.wait().result.unwrap()).is_ok());
    end(&device, &executor);
    let calls_by_then = calls.load(SeqCst);
    assert_eq!(calls_by_then, usize::from(racer.join().unwrap()));
    drop(executor);
    finish(device);
}

#[test]
fn a_run_races_with_shutdown() {
    explore(|| race_with(|_, executor| executor.shutdown().unwrap()));
}

#[test]
fn a_run_races_with_stop() {
    explore(|| race_with(|device, _| device.stop().unwrap()));
}

#[test]
fn a_run_races_with_eviction() {
    explore(|| race_with(|device, _| device.evict_network("model").unwrap()));
}

#[test]
fn a_function_runs_only_while_it_is_the_active_one() {
    explore(|| {
        let active = counter();
        let function = |number: usize| {
            let active = Arc::clone(&active);
            Function::new(number.to_string(), move |_| {
                assert_eq!([active.load(SeqCst), active.load(SeqCst)], [number; 2]);
                Ok(())
            })
        };
        let functions = vec![function(1), function(2)];
        let builder = card().runners(2).one_function_at_a_time(move |name| {
            active.store(name.parse()?, SeqCst);
            Ok(())
        });
        let device = started(builder, functions);
        let runs = ["1", "2", "1"].map(|name| device.run(device.state(name).unwrap(), ()).unwrap());
        runs.into_iter().for_each(|run| run.wait().result.unwrap());
        finish(device);
    });
}

#[test]
fn a_cancel_races_with_admission_and_with_the_runner() {
    explore(|| {
        let calls = counter();
        let seen = Arc::clone(&calls);
        // The count is odd while a call is under way.
        let large = Function::new("f", move |_| {
            (0..2).for_each(|_| _ = seen.fetch_add(1, SeqCst));
            Ok(())
        });
        let large = large.output::<u8>("y", 3 << 20);
        let device = started(card().limit(4 << 20), vec![large]);
        let [first, second] = [(); 2].map(|()| device.run(device.state("f").unwrap(), ()).unwrap());
        second.cancel();
        let (first, second) = (first.wait().result, second.wait().result);
        assert!(first.is_ok() && matches!(second, Ok(()) | Err(RuntimeError::Cancelled)));
        let at_result = calls.load(SeqCst);
        assert!(at_result == 4 || (at_result == 2 && second.is_err()));
        device.stop().unwrap();
        assert_eq!((calls.load(SeqCst), device.stats().live_bytes), (at_result, 0));
        finish(device);
    });
}
