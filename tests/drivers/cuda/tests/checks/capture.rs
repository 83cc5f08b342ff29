//! What may and may not happen while a stream is being captured.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstreamCaptureStatus::{
    CU_STREAM_CAPTURE_STATUS_ACTIVE as ACTIVE, CU_STREAM_CAPTURE_STATUS_INVALIDATED as INVALIDATED,
    CU_STREAM_CAPTURE_STATUS_NONE as NONE,
};

use crate::rig::*;

/// Checks that `call` is illegal during a relaxed capture of `rig.a`, and invalidates it.
#[track_caller]
fn illegal(rig: &Rig, expected: u32, text: &str, call: impl FnOnce() -> Outcome) {
    rig.a.begin_capture(RELAXED).unwrap();
    assert_eq!(code(call()), expected);
    rig.caught(text);
    assert_eq!(end(&rig.a).err().map(|error| error.0 as u32), Some(901));
}

#[test]
fn an_invalidated_capture_refuses_work_until_it_ends() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    rig.a.begin_capture(RELAXED).unwrap();
    assert_eq!((rig.a.capture_status(), rig.b.capture_status()), (Ok(ACTIVE), Ok(NONE)));
    rig.refused(rig.a.synchronize(), "is capturing");
    assert_eq!(rig.a.capture_status(), Ok(INVALIDATED));
    assert_eq!(code(fill(&rig.a, buffer, 1, 1)), 901);
    assert_eq!(code(rig.a.record_event(None)), 901);
    assert_eq!(code(end(&rig.a).map(drop)), 901);
    assert_eq!(rig.a.capture_status(), Ok(NONE));
    fill(&rig.a, buffer, 1, 1).unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn a_capturing_stream_and_its_context_cannot_be_observed_but_others_can() {
    let Some(rig) = Rig::new() else { return };
    let other = CudaContext::new(1).unwrap();
    illegal(&rig, 900, "cannot be queried", || query(&rig.a).result());
    illegal(&rig, 900, "cannot be queried", || rig.a.synchronize());
    illegal(&rig, 900, "cannot give its id", || try_stream_id(&rig.a).map(drop));
    illegal(&rig, 900, "of the context is capturing", || rig.context.synchronize());
    capture(&rig.a, || {
        query(&rig.b).result().unwrap();
        rig.b.synchronize().unwrap();
        stream_id(&rig.b);
        other.synchronize().unwrap();
    });
}

#[test]
fn a_captured_event_is_useless_outside_until_it_is_recorded_again() {
    let Some(rig) = Rig::new() else { return };
    let (event, text) = (rig.context.new_event(None).unwrap(), "last recorded in a capture");
    illegal(&rig, 907, text, || event.record(&rig.a).and_then(|()| event.synchronize()));
    illegal(&rig, 907, text, || event.record(&rig.a).and(event.try_is_complete().map(drop)));

    capture(&rig.a, || event.record(&rig.a).unwrap()).launch().unwrap();
    for outcome in [rig.b.wait(&event), event.synchronize(), event.try_is_complete().map(drop)] {
        assert_eq!(code(outcome), 907);
    }
    assert_mentions(&rig.driver().take_violations(), &[text; 3]);
    illegal(&rig, 907, "another capture's event", || rig.a.wait(&event));
    event.record(&rig.a).unwrap();
    rig.b.wait(&event).unwrap();
    event.synchronize().unwrap();
}

#[test]
fn a_capture_waits_only_for_its_own_and_unrecorded_events() {
    let Some(rig) = Rig::new() else { return };
    let outside = rig.b.record_event(None).unwrap();
    outside.synchronize().unwrap();
    illegal(&rig, 905, "recorded outside", || rig.a.wait(&outside));

    rig.b.begin_capture(RELAXED).unwrap();
    illegal(&rig, 902, "another capture's event", || rig.a.join(&rig.b));
    assert_eq!(code(end(&rig.b).map(drop)), 901);

    capture(&rig.a, || {
        rig.a.wait(&rig.context.new_event(None).unwrap()).unwrap();
        rig.a.wait(&rig.a.record_event(None).unwrap()).unwrap();
    });
}

#[test]
fn the_legacy_stream_is_barred_only_while_a_blocking_stream_of_its_context_captures() {
    let Some(rig) = Rig::new() else { return };
    let (legacy, per_thread) = (rig.context.default_stream(), rig.context.per_thread_stream());
    let (buffer, other) = (allocate(1).unwrap(), CudaContext::new(1).unwrap());
    let uses: [&dyn Fn() -> Outcome; 4] = [
        &|| fill(&legacy, buffer, 1, 1),
        &|| legacy.record_event(None).map(drop),
        &|| legacy.synchronize(),
        &|| free_on(&legacy, 0),
    ];
    for using in uses {
        capture(&rig.a, || using().unwrap());
        per_thread.begin_capture(RELAXED).unwrap();
        other.default_stream().synchronize().unwrap();
        assert_eq!(code(legacy.capture_status()), 906);
        assert_eq!(per_thread.capture_status(), Ok(ACTIVE));
        assert_eq!(code(using()), 906);
        rig.caught("while a blocking stream captures");
        assert_eq!(code(end(&per_thread).map(drop)), 901);
    }
    rig.finish(&[buffer]);
}

#[test]
fn the_per_thread_stream_can_be_captured_and_the_legacy_stream_cannot() {
    let Some(rig) = Rig::new() else { return };
    let (legacy, per_thread) = (rig.context.default_stream(), rig.context.per_thread_stream());
    assert_eq!(code(legacy.begin_capture(RELAXED)), 900);
    rig.caught("cannot be captured");
    illegal(&rig, 900, "cannot be captured", || legacy.join(&rig.a));
    capture(&per_thread, || assert_eq!(elsewhere(&rig, || per_thread.capture_status()), Ok(NONE)));
}

#[test]
fn a_capture_begins_once_and_ends_where_it_began() {
    let Some(rig) = Rig::new() else { return };
    assert_eq!(code(end(&rig.a).map(drop)), 401);
    rig.caught("is not capturing");
    illegal(&rig, 401, "a second capture", || rig.a.begin_capture(RELAXED));
    illegal(&rig, 903, "did not begin on", || rig.b.join(&rig.a).and(end(&rig.b).map(drop)));

    let doomed = rig.context.new_stream().unwrap();
    doomed.begin_capture(GLOBAL).unwrap();
    drop(doomed);
    rig.caught("is still capturing");
}

#[test]
fn only_a_relaxed_capture_ends_on_another_thread() {
    let Some(rig) = Rig::new() else { return };
    for mode in [GLOBAL, THREAD_LOCAL] {
        rig.a.begin_capture(mode).unwrap();
        assert_eq!(code(elsewhere(&rig, || end(&rig.a).map(drop))), 908);
        rig.caught("began on another thread");
        assert_eq!(code(end(&rig.a).map(drop)), 901);
    }
    rig.a.begin_capture(RELAXED).unwrap();
    elsewhere(&rig, || end(&rig.a).map(drop)).unwrap();
}

#[test]
fn a_fork_must_be_joined_after_its_last_work() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    let late_work = || rig.a.join(&rig.b).and(fill(&rig.b, buffer, 1, 1)).unwrap();
    for after_forking in [&|| (), &late_work] as [&dyn Fn(); 2] {
        rig.a.begin_capture(GLOBAL).unwrap();
        rig.b.join(&rig.a).unwrap();
        assert_eq!(rig.b.capture_status(), Ok(ACTIVE));
        after_forking();
        assert_eq!(code(end(&rig.a).map(drop)), 904);
        rig.caught("not joined");
        assert_eq!(rig.b.capture_status(), Ok(NONE));
    }
    let graph = capture(&rig.a, || {
        let temporary = rig.a.fork().unwrap();
        fill(&temporary, buffer, 1, 1).unwrap();
        rig.a.join(&temporary).unwrap();
    });
    graph.launch().unwrap();
    assert_eq!(download(&rig.a, buffer, 1).unwrap(), [1]);
    rig.finish(&[buffer]);
}

#[test]
fn pageable_copies_stream_ordered_memory_and_graphs_cannot_be_captured() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, graph) = (allocate_on(&rig.a, 1).unwrap(), capture(&rig.a, || ()));
    illegal(&rig, 900, "pageable", || upload(&rig.a, buffer, &[1]));
    illegal(&rig, 900, "pageable", || download(&rig.a, buffer, 1).map(drop));
    illegal(&rig, 801, "allocate or free", || allocate_on(&rig.a, 1).map(drop));
    illegal(&rig, 801, "allocate or free", || free_on(&rig.a, buffer));
    illegal(&rig, 900, "cannot take a graph", || graph.launch());
    illegal(&rig, 900, "cannot take a graph", || graph.upload());
    rig.finish(&[buffer]);
}

#[test]
fn the_calling_threads_mode_decides_whether_an_unsafe_call_is_barred() {
    let Some(rig) = Rig::new() else { return };
    // The capture's mode, the caller's, and whether it bars the capturing and another thread.
    let table = [
        (GLOBAL, GLOBAL, [true, true]),
        (GLOBAL, THREAD_LOCAL, [true, false]),
        (GLOBAL, RELAXED, [false, false]),
        (THREAD_LOCAL, GLOBAL, [true, false]),
        (THREAD_LOCAL, THREAD_LOCAL, [true, false]),
        (THREAD_LOCAL, RELAXED, [false, false]),
        (RELAXED, GLOBAL, [false, false]),
        (RELAXED, THREAD_LOCAL, [false, false]),
        (RELAXED, RELAXED, [false, false]),
    ];
    for (capture_mode, caller_mode, expected) in table {
        let call = || {
            assert_eq!(exchange_mode(caller_mode), GLOBAL);
            let outcome = allocate(1).and_then(free);
            drop(rig.context.new_event(None).unwrap());
            assert_eq!(exchange_mode(GLOBAL), caller_mode);
            outcome
        };
        let barred = [true, false].map(|same_thread| {
            rig.a.begin_capture(capture_mode).unwrap();
            let barred = if same_thread { call() } else { elsewhere(&rig, call) }.is_err();
            assert_eq!(rig.driver().take_violations().len(), usize::from(barred));
            assert_eq!(end(&rig.a).is_err(), barred);
            barred
        });
        assert_eq!(barred, expected, "{caller_mode:?} during {capture_mode:?}");
    }
}

#[test]
fn every_potentially_unsafe_call_needs_relaxed_mode() {
    let Some(rig) = Rig::new() else { return };
    let event = rig.b.record_event(None).unwrap();
    let (buffer, pooled) = (allocate(1).unwrap(), allocate_on(&rig.b, 1).unwrap());
    let (host, start, handle) = (pin(1).unwrap(), reserve(PAGE, 0).unwrap(), create(PAGE).unwrap());
    let calls: [&dyn Fn() -> Outcome; 17] = [
        &|| rig.b.synchronize(),
        &|| query(&rig.b).result(),
        &|| event.synchronize(),
        &|| event.try_is_complete().map(drop),
        &|| allocate(1).and_then(free),
        &|| free(buffer),
        &|| allocate_on(&rig.b, 0).map(drop),
        &|| free_on(&rig.b, pooled),
        &|| pin(1).and_then(unpin),
        &|| unpin(host),
        &|| reserve(PAGE, 0).and_then(|start| unreserve(start, PAGE)),
        &|| create(PAGE).and_then(release),
        &|| map(start, PAGE, 0, handle),
        &|| grant(start, PAGE, 0, READ),
        &|| unmap(start, PAGE),
        &|| release(handle),
        &|| unreserve(start, PAGE),
    ];
    for call in calls {
        rig.a.begin_capture(GLOBAL).unwrap();
        assert_eq!(code(call()), 900);
        rig.caught("potentially unsafe");
        assert_eq!(code(end(&rig.a).map(drop)), 901);

        rig.a.begin_capture(GLOBAL).unwrap();
        exchange_mode(RELAXED);
        call().unwrap();
        exchange_mode(GLOBAL);
        end(&rig.a).unwrap();
    }
}
