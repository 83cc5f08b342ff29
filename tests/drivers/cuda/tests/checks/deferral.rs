//! Work runs only when the host waits for it.

use cudarc::driver::sys::CUresult::{CUDA_ERROR_NOT_READY, CUDA_SUCCESS};

use crate::rig::*;

#[test]
fn queries_report_pending_work_without_running_it() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, host) = (allocate(8).unwrap(), pin(8).unwrap());
    fill(&rig.a, buffer, 7, 8).unwrap();
    download_to(&rig.a, host, buffer, 8).unwrap();
    let event = rig.a.record_event(None).unwrap();

    assert_eq!((event.try_is_complete(), query(&rig.a)), (Ok(false), CUDA_ERROR_NOT_READY));
    assert_eq!((peek(host), rig.driver().pending_work()), (FRESH, 2));
    event.synchronize().unwrap();
    assert_eq!((event.try_is_complete(), query(&rig.a)), (Ok(true), CUDA_SUCCESS));
    assert_eq!((peek(host), rig.driver().pending_work()), (7, 0));

    unpin(host).unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn a_wait_runs_its_dependencies_in_order_and_nothing_else() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(3).unwrap();
    // The later stream goes first, so running stream by stream would give the wrong bytes.
    fill(&rig.b, buffer, 1, 2).unwrap();
    rig.a.join(&rig.b).unwrap();
    fill(&rig.b, buffer + 2, 3, 1).unwrap();
    fill(&rig.a, buffer + 1, 2, 1).unwrap();

    let waits = rig.driver().host_waits();
    assert_eq!(download(&rig.a, buffer, 2).unwrap(), [1, 2]);
    assert_eq!((rig.driver().pending_work(), rig.driver().host_waits()), (1, waits + 1));
    rig.finish(&[buffer]);
    assert_eq!((rig.driver().pending_work(), rig.driver().host_waits()), (0, waits + 2));
}

#[test]
fn a_pageable_source_is_read_at_the_call_and_a_pinned_one_later() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, pinned, mut pageable) = (allocate(2).unwrap(), pin(1).unwrap(), [1]);
    poke(pinned, 1);
    upload(&rig.a, buffer, &pageable).unwrap();
    upload_from(&rig.a, buffer + 1, pinned, 1).unwrap();
    poke(pageable.as_mut_ptr(), 2);
    poke(pinned, 2);

    assert_eq!(rig.driver().pending_work(), 2);
    assert_eq!(download(&rig.a, buffer, 2).unwrap(), [1, 2]);
    unpin(pinned).unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn destroying_a_stream_or_event_leaves_its_work_pending() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    let doomed = rig.context.new_stream().unwrap();
    fill(&doomed, buffer, 9, 1).unwrap();
    rig.a.join(&doomed).unwrap();
    drop(doomed);

    assert_eq!(rig.driver().pending_work(), 1);
    assert_eq!(download(&rig.a, buffer, 1).unwrap(), [9]);
    rig.finish(&[buffer]);
}

#[test]
fn a_wait_keeps_to_the_record_that_it_saw() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(2).unwrap();
    fill(&rig.a, buffer, 1, 1).unwrap();
    let event = rig.a.record_event(None).unwrap();
    rig.b.wait(&event).unwrap();
    fill(&rig.a, buffer + 1, 2, 1).unwrap();
    event.record(&rig.a).unwrap();

    rig.b.synchronize().unwrap();
    assert_eq!((rig.driver().pending_work(), event.is_complete()), (1, false));
    rig.finish(&[buffer]);
}
