//! Unordered access to the same bytes from two streams.

use std::thread;

use crate::rig::*;

#[test]
fn overlapping_writes_race_and_adjacent_ones_do_not() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(32).unwrap();
    fill(&rig.a, buffer, 1, 16).unwrap();
    fill(&rig.b, buffer + 16, 2, 16).unwrap();
    rig.silent();
    fill(&rig.b, buffer + 15, 2, 2).unwrap();
    rig.caught(&format!("race on {:#x}..{:#x}", buffer + 15, buffer + 16));
    rig.finish(&[buffer]);
}

#[test]
fn a_read_races_with_a_write_either_way_round_but_not_with_a_read() {
    let Some(rig) = Rig::new() else { return };
    let [shared, first, second] = [8; 3].map(|len| allocate(len).unwrap());
    copy(&rig.a, first, shared, 8).unwrap();
    copy(&rig.b, second, shared, 8).unwrap();
    rig.silent();
    fill(&rig.b, shared, 1, 8).unwrap();
    rig.caught("not ordered after the read by cuMemcpyDtoDAsync");
    download(&rig.a, second, 8).unwrap();
    rig.caught("not ordered after the write by cuMemcpyDtoDAsync");
    rig.finish(&[shared, first, second]);
}

#[test]
fn events_order_through_a_third_stream_but_only_up_to_the_record() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, between) = (allocate(2).unwrap(), rig.context.new_stream().unwrap());
    fill(&rig.a, buffer, 1, 1).unwrap();
    between.join(&rig.a).unwrap();
    fill(&rig.a, buffer + 1, 1, 1).unwrap();
    rig.b.join(&between).unwrap();

    fill(&rig.b, buffer, 2, 1).unwrap();
    rig.silent();
    fill(&rig.b, buffer + 1, 2, 1).unwrap();
    rig.caught("race");
    rig.finish(&[buffer]);
}

#[test]
fn a_host_wait_orders_only_what_it_waited_for() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    fill(&rig.a, buffer, 1, 1).unwrap();
    rig.a.synchronize().unwrap();
    fill(&rig.b, buffer, 2, 1).unwrap();
    rig.silent();
    rig.a.synchronize().unwrap();
    fill(&rig.a, buffer, 3, 1).unwrap();
    rig.caught("race");
    rig.finish(&[buffer]);
}

#[test]
fn the_per_thread_stream_differs_by_thread_and_outlives_it() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, stream) = (allocate(2).unwrap(), rig.context.per_thread_stream());
    let other_thread = || {
        stream.context().bind_to_thread().unwrap();
        fill(&stream, buffer, 1, 2).unwrap();
        (stream_id(&stream), stream.record_event(None).unwrap())
    };
    let (other_id, event) = thread::scope(|scope| scope.spawn(other_thread).join().unwrap());
    assert_ne!(other_id, stream_id(&stream));
    stream.synchronize().unwrap();
    assert_eq!(rig.driver().pending_work(), 1);

    fill(&stream, buffer, 2, 1).unwrap();
    rig.caught(&format!("on per-thread stream {other_id} of device 0"));
    stream.wait(&event).unwrap();
    assert_eq!(download(&stream, buffer + 1, 1).unwrap(), [1]);
    rig.finish(&[buffer]);
}

#[test]
fn the_legacy_stream_orders_itself_with_blocking_streams_only() {
    use cudarc::driver::result::stream::{StreamKind, create, destroy};

    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(1).unwrap();
    let (legacy, per_thread) = (rig.context.default_stream(), rig.context.per_thread_stream());
    let handle = create(StreamKind::Default).unwrap();
    // SAFETY: both handles stay valid while they are used.
    let [blocking, named_legacy] =
        [handle, 1 as _].map(|h| unsafe { rig.context.wrap_borrowed_stream(h) });

    for stream in [&per_thread, &legacy, &blocking, &named_legacy, &per_thread] {
        fill(stream, buffer, 1, 1).unwrap();
    }
    rig.silent();
    fill(&blocking, buffer, 1, 1).unwrap();
    rig.caught("on per-thread stream");
    legacy.synchronize().unwrap();
    assert_eq!(rig.driver().pending_work(), 0);

    fill(&legacy, buffer, 1, 1).unwrap();
    fill(&rig.a, buffer, 1, 1).unwrap();
    rig.caught("on legacy stream");
    // SAFETY: the stream is not used again.
    unsafe { destroy(handle) }.unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn pinned_memory_races_too() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, host) = (allocate(2).unwrap(), pin(1).unwrap());
    download_to(&rig.a, host, buffer, 1).unwrap();
    upload_from(&rig.b, buffer + 1, host, 1).unwrap();
    rig.caught("race");
    rig.finish(&[buffer]);
    unpin(host).unwrap();
}

#[test]
fn stream_ordered_memory_must_be_used_between_its_allocation_and_free() {
    let Some(rig) = Rig::new() else { return };
    let early = allocate_on(&rig.a, 1).unwrap();
    fill(&rig.b, early, 1, 1).unwrap();
    rig.caught("after the write by cuMemAllocAsync");
    free_on(&rig.a, early).unwrap();
    rig.caught("cuMemFreeAsync: race");

    let orderly = allocate_on(&rig.a, 1).unwrap();
    rig.b.join(&rig.a).unwrap();
    fill(&rig.b, orderly, 1, 1).unwrap();
    rig.a.join(&rig.b).unwrap();
    free_on(&rig.a, orderly).unwrap();
    rig.silent();
}
