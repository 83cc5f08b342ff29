//! When a graph lets go of its user objects.

use crate::KERNEL;
use cudarc::driver::{CudaContext, CudaStream, sys};
use device_buddy_benches::{
    Outcome,
    calls::{self, Spin},
};
use std::{
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Instant,
};

static IS_DESTROYED: AtomicBool = AtomicBool::new(false);

/// Begins a capture with one kernel, and gives its graph the only reference to a user object.
fn begin(stream: &CudaStream, spin: &Spin) -> Outcome {
    extern "C" fn destroy(_: *mut c_void) {
        IS_DESTROYED.store(true, SeqCst);
    }
    IS_DESTROYED.store(false, SeqCst);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let (graph, mut object) = (calls::capture_info(stream).1, std::ptr::null_mut());
    // SAFETY: the graph is that of a running capture, and the destructor ignores its argument.
    unsafe {
        sys::cuUserObjectCreate(&mut object, std::ptr::dangling_mut(), Some(destroy), 1, 1)
            .result()?;
        sys::cuGraphRetainUserObject(graph, object, 1, 1).result()?;
    }
    Ok(spin.launch(stream, KERNEL)?)
}

/// Makes no driver call while it waits for half a kernel's time.
fn report(after: &str) {
    let (start, is_at_once) = (Instant::now(), IS_DESTROYED.load(SeqCst));
    while !IS_DESTROYED.load(SeqCst) && start.elapsed() < KERNEL / 2 {
        thread::yield_now();
    }
    match (is_at_once, IS_DESTROYED.load(SeqCst)) {
        (true, _) => println!("after {after}: destroyed"),
        (_, true) => println!("after {after}: destroyed {:.0?} later", start.elapsed()),
        _ => println!("after {after}: alive"),
    }
}

pub fn user_objects(context: &Arc<CudaContext>) -> Outcome {
    let (spin, stream) = (Spin::load(context)?, context.new_stream()?);
    let finish = || stream.end_capture(sys::CUgraphInstantiate_flags(0));

    begin(&stream, &spin)?;
    calls::end_capture(&stream);
    report("a graph that was never instantiated is destroyed");

    begin(&stream, &spin)?;
    _ = stream.synchronize();
    let (code, graph) = calls::capture_info(&stream);
    println!("an invalidated capture's info: code {code}, a graph: {}", !graph.is_null());
    calls::end_capture(&stream);
    report("an invalidated capture ends");

    begin(&stream, &spin)?;
    let graph = finish()?.ok_or("no graph")?;
    graph.launch().and_then(|()| stream.synchronize())?;
    report("a launch has ended");
    drop(graph);
    report("its graph is destroyed");

    for synchronizes in [true, false] {
        begin(&stream, &spin)?;
        finish()?.ok_or("no graph")?.launch()?;
        report("a graph is destroyed during its launch");
        if synchronizes {
            stream.synchronize()?;
            report("its stream is synchronized");
        } else {
            thread::sleep(KERNEL);
            report("that launch has ended with no call");
        }
    }
    stream.synchronize()?;
    report("the last synchronization");
    Ok(())
}
