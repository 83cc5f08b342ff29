//! Overlap without timing, and work that runs before the host knows.

use cudarc::driver::sys::CUresult::CUDA_SUCCESS;

use crate::rig::*;

#[test]
fn the_critical_path_grows_through_streams_events_and_the_host() {
    let Some(rig) = Rig::new() else { return };
    let counts = || (rig.driver().operations(), rig.driver().critical_path());
    let [x, y] = [&rig.a, &rig.b].map(|stream| allocate_on(stream, 1).unwrap());
    assert_eq!(counts(), (0, 0));
    for _ in 0..2 {
        fill(&rig.a, x, 1, 1).unwrap();
        upload(&rig.b, y, &[1]).unwrap();
    }
    assert_eq!(counts(), (4, 2));
    rig.b.join(&rig.a).unwrap();
    fill(&rig.b, y, 1, 1).unwrap();
    rig.a.join(&rig.b).unwrap();
    download(&rig.a, x, 1).unwrap();
    assert_eq!(counts(), (6, 4));
    fill(&rig.b, y, 1, 1).unwrap();
    assert_eq!(counts(), (7, 5));

    rig.driver().run_pending();
    fill(&rig.a, x, 1, 1).unwrap();
    assert_eq!(counts(), (8, 5));
    assert_eq!(query(&rig.b), CUDA_SUCCESS);
    fill(&rig.context.default_stream(), y, 1, 1).unwrap();
    assert_eq!(counts(), (9, 6));
    rig.finish(&[x, y]);
}

#[test]
fn work_that_has_run_orders_nothing_until_a_query_says_so() {
    let Some(rig) = Rig::new() else { return };
    let ([raced, freed, polled], host) =
        ([1; 3].map(|len| allocate(len).unwrap()), pin(1).unwrap());
    [raced, freed, polled].iter().for_each(|&to| fill(&rig.a, to, 7, 1).unwrap());
    download_to(&rig.a, host, polled, 1).unwrap();
    let (event, waits) = (rig.a.record_event(None).unwrap(), rig.driver().host_waits());
    rig.driver().run_pending();
    assert_eq!((peek(host), rig.driver().pending_work()), (7, 0));

    fill(&rig.b, raced, 1, 1).unwrap();
    rig.caught("race");
    free(freed).unwrap();
    rig.caught("still has pending work");

    assert_eq!(event.try_is_complete(), Ok(true));
    fill(&rig.b, polled, 1, 1).unwrap();
    unpin(host).unwrap();
    assert_eq!((rig.driver().host_waits(), rig.driver().pending_work()), (waits, 2));
    rig.finish(&[raced, polled]);
}
