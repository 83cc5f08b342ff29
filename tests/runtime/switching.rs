//! Devices that hold one function at a time.

use crate::rig::*;
use std::sync::{Arc, Mutex};

#[test]
fn a_switch_waits_for_the_runs_in_flight_and_later_ones_wait_for_it() -> Outcome {
    let (switches, latch, calls) =
        (Arc::new(Mutex::new(String::new())), Latch::default(), Counter::default());
    let log = Arc::clone(&switches);
    let builder = host("cpu").runners(4).one_function_at_a_time(move |name| {
        log.lock().unwrap().push_str(name);
        Ok(())
    });
    let device = loaded(builder, [latch.function("a"), counted("b", &calls), counted("c", &calls)]);
    let mut runs = vec![start(&device, "a"), start(&device, "a")];
    latch.arrived.reaches(2);
    runs.extend(["b", "a", "c", "b", "a"].map(|name| start(&device, name)));
    // Loading needs a runner too, so any call that was wrongly started has been taken by now.
    device.add_network(Network::new("empty"))?;
    assert_eq!((latch.arrived.get(), calls.get()), (2, 0));

    latch.open();
    runs.into_iter().try_for_each(|run| run.wait().result)?;
    start(&device, "c").wait().result?;
    assert_eq!(*switches.lock().unwrap(), "abac");
    Ok(())
}

#[test]
fn a_failed_switch_fails_only_its_run() -> Outcome {
    let (tries, calls) = (Counter::default(), Counter::default());
    let builder = host("cpu").one_function_at_a_time(move |_| {
        tries.raise();
        assert_ne!(tries.get(), 1);
        if tries.get() == 2 { Err("busy".into()) } else { Ok(()) }
    });
    let device = loaded(builder, [counted("a", &calls)]);
    assert_is!(start(&device, "a").wait().result, Err(RuntimeError::Panicked { .. }));
    assert_is!(start(&device, "a").wait().result, Err(RuntimeError::Function(_)));
    start(&device, "a").wait().result?;
    assert_eq!(calls.get(), 1);
    Ok(())
}
