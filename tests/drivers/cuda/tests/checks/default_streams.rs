//! How the legacy stream relates to per-thread streams, and calls from exiting threads.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUresult::{CUDA_ERROR_NOT_READY, CUDA_SUCCESS};

use crate::rig::*;

#[test]
fn a_legacy_event_covers_earlier_work_of_live_and_exited_threads() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, per_thread) = (allocate(3).unwrap(), rig.context.per_thread_stream());
    elsewhere(&rig, || fill(&per_thread, buffer, 1, 1)).unwrap();
    fill(&per_thread, buffer + 1, 2, 1).unwrap();
    rig.a.join(&rig.context.default_stream()).unwrap();
    fill(&per_thread, buffer + 2, 3, 1).unwrap();

    assert_eq!(download(&rig.a, buffer, 2).unwrap(), [1, 2]);
    rig.silent();
    fill(&rig.a, buffer + 2, 4, 1).unwrap();
    rig.caught("race");
    rig.finish(&[buffer]);
}

#[test]
fn a_legacy_wait_holds_back_later_work_of_every_thread() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, per_thread) = (allocate(3).unwrap(), rig.context.per_thread_stream());
    fill(&rig.a, buffer, 1, 3).unwrap();
    fill(&per_thread, buffer, 2, 1).unwrap();
    rig.caught("race");
    rig.context.default_stream().join(&rig.a).unwrap();
    fill(&per_thread, buffer + 1, 2, 1).unwrap();
    elsewhere(&rig, || fill(&per_thread, buffer + 2, 2, 1)).unwrap();
    rig.finish(&[buffer]);
}

#[test]
fn a_legacy_query_vouches_only_for_what_the_legacy_stream_holds() {
    let Some(rig) = Rig::new() else { return };
    let (legacy, per_thread) = (rig.context.default_stream(), rig.context.per_thread_stream());
    let [early, covered] = [1; 2].map(|len| allocate(len).unwrap());
    [early, covered].iter().for_each(|&to| fill(&per_thread, to, 1, 1).unwrap());
    assert_eq!(query(&legacy), CUDA_SUCCESS);
    free(early).unwrap();
    rig.caught("still has pending work");

    legacy.record_event(None).unwrap();
    assert_eq!(query(&legacy), CUDA_ERROR_NOT_READY);
    rig.driver().run_pending();
    assert_eq!(query(&legacy), CUDA_SUCCESS);
    free(covered).unwrap();
}

#[test]
fn a_thread_local_destructor_keeps_its_threads_context_stream_and_mode() {
    struct AtExit(Arc<CudaStream>, mpsc::Sender<(Outcome<u64>, Outcome, bool)>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            let (id, relaxed) = (try_stream_id(&self.0), exchange_mode(GLOBAL) == RELAXED);
            let _ = self.1.send((id, allocate(1).and_then(free), relaxed));
        }
    }

    thread_local!(static AT_EXIT: RefCell<Option<AtExit>> = const { RefCell::new(None) });
    let Some(rig) = Rig::new() else { return };
    let (stream, (sender, receiver)) = (rig.context.per_thread_stream(), mpsc::channel());
    let thread = std::thread::spawn(move || {
        // Set before any driver call, so that it is dropped after the driver's own locals.
        AT_EXIT.set(Some(AtExit(stream.clone(), sender)));
        stream.context().bind_to_thread().unwrap();
        exchange_mode(RELAXED);
        stream_id(&stream)
    });
    let id = thread.join().unwrap();
    assert_eq!(receiver.recv(), Ok((Ok(id), Ok(()), true)));
}
