//! Handles, the order of streams, and which calls wait.

use crate::{KERNEL, PAGE, code, stream_id};
use cudarc::driver::{CudaContext, result, sys};
use device_buddy_benches::{
    Outcome,
    calls::{self, Spin},
};
use std::{sync::Arc, thread, time::Instant};

pub fn handles(context: &Arc<CudaContext>) -> Outcome {
    let spin = Spin::load(context)?;
    for (state, is_busy) in [("an idle", false), ("a busy", true)] {
        let stream = context.new_stream()?;
        let handle = stream.cu_stream();
        if is_busy {
            spin.launch(&stream, KERNEL)?;
        }
        drop(stream);
        let later = (0..8).map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?;
        let is_reused = later.iter().any(|it| it.cu_stream() == handle);
        println!("the handle of {state} stream is reused once it is destroyed: {is_reused}");
        context.synchronize()?;
    }

    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut page = 0;
    // SAFETY: the call reads the properties and writes one size.
    unsafe { sys::cuMemGetAllocationGranularity(&mut page, &calls::device_memory(), minimum) }
        .result()?;
    println!("the least mapping: {page} B");

    let stream = context.new_stream()?;
    let mut passed = 0;
    for _ in 0..100 {
        stream.synchronize()?;
        passed += u32::from(stream.record_event(None)?.try_is_complete()?);
    }
    println!("an event on an idle stream has passed at once: {passed} times in 100");

    let raw = stream.cu_stream();
    // SAFETY: no byte is read or written.
    let empty = unsafe {
        [
            code(result::memset_d8_async(0, 0, 0, raw)),
            code(result::memcpy_dtod_async(0, 0, 0, raw)),
            code(result::memcpy_htod_async::<u8>(0, &[], raw)),
            code(result::memcpy_dtoh_async::<u8>(&mut [], 0, raw)),
        ]
    };
    println!("a fill and three copies of no bytes at address 0: codes {empty:?}");
    Ok(())
}

/// The legacy stream stands in for the streams of other threads, so it has to follow them.
pub fn exited_threads(context: &Arc<CudaContext>) -> Outcome {
    let spin = Spin::load(context)?;
    let (legacy, per_thread) = (context.default_stream(), context.per_thread_stream());
    let launch = || spin.launch(&per_thread, KERNEL).and_then(|()| per_thread.record_event(None));
    let start = Instant::now();
    let end = thread::scope(|scope| scope.spawn(launch).join()).map_err(|_| "a panic")??;
    println!("a thread's exit waits for its stream: {}", start.elapsed() > KERNEL / 2);
    legacy.record_event(None)?.synchronize()?;
    println!("the legacy stream follows an exited thread's stream: {}", end.try_is_complete()?);

    let end = launch()?;
    println!("asking the legacy stream sees a busy per-thread stream: {}", {
        // SAFETY: the legacy stream is always there.
        unsafe { sys::cuStreamQuery(legacy.cu_stream()) }.result().is_err()
    });
    Ok(end.synchronize()?)
}

/// The pool fences the legacy stream through a blocking one.
pub fn blocking_streams(context: &Arc<CudaContext>) -> Outcome {
    let (spin, legacy) = (Spin::load(context)?, context.default_stream());
    let (blocking, after) =
        (result::stream::create(result::stream::StreamKind::Default)?, context.new_event(None)?);
    spin.launch(&legacy, KERNEL)?;
    let end = legacy.record_event(None)?;
    // SAFETY: the event is alive, and this is the stream's only use.
    unsafe {
        result::event::record(after.cu_event(), blocking)?;
        result::stream::destroy(blocking)?;
    }
    after.synchronize()?;
    println!("an event on a blocking stream follows the legacy one: {}", end.try_is_complete()?);
    Ok(())
}

pub fn waits_for_kernels(context: &Arc<CudaContext>) -> Outcome {
    let (spin, stream) = (Spin::load(context)?, context.new_stream()?);
    calls::each_call(PAGE, |name, call| {
        spin.launch(&stream, KERNEL)?;
        let end = stream.record_event(None)?;
        let (code, _) = call();
        println!("{name} waits for a kernel on another stream: {}", end.try_is_complete()?);
        stream.synchronize()?;
        Ok(code)
    })
}

pub fn without_a_context(context: &Arc<CudaContext>) -> Outcome {
    let (stream, event) = (context.new_stream()?, context.new_event(None)?);
    let ask = || {
        let (info, id) = (calls::capture_info(&stream).0, stream_id(&stream).0);
        let (stream, event) = (stream.cu_stream(), event.cu_event());
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the stream and the event outlive this thread.
        unsafe {
            [
                ("cuStreamIsCapturing", code(result::stream::is_capturing(stream))),
                ("cuStreamGetCaptureInfo", info),
                ("cuStreamGetId", id),
                ("cuEventRecord", code(result::event::record(event, stream))),
                ("cuStreamWaitEvent", code(result::stream::wait_event(stream, event, flags))),
                ("cuEventSynchronize", code(result::event::synchronize(event))),
                ("cuEventQuery", code(result::event::query(event))),
            ]
        }
    };
    for (name, code) in thread::scope(|scope| scope.spawn(ask).join()).map_err(|_| "a panic")? {
        println!("{name} on a created stream, with no current context: code {code}");
    }
    let per_thread = context.per_thread_stream();
    // SAFETY: the per-thread stream is always there.
    let ask = || code(unsafe { result::stream::is_capturing(per_thread.cu_stream()) });
    let code = thread::scope(|scope| scope.spawn(ask).join()).map_err(|_| "a panic")?;
    println!("cuStreamIsCapturing on the per-thread stream, with no current context: code {code}");
    Ok(())
}
