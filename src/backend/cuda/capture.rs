//! The stream captures that pools have begun.
//!
//! A capturing stream must not be asked about, nor wait for outside events, yet the pool goes on
//! fencing and ordering. So each has a **shadow**: a plain stream that takes over its place in all
//! such orders when the capture begins, and hands it back at the end.

use super::{
    driver::{Context, call, output},
    event::Event,
    graph::{Executable, Launches},
    stream::Stream,
};
use crate::backend::BackendError;
use cudarc::driver::sys;
use std::{
    marker::PhantomData,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, Ordering},
    },
};

/// Locked for writing while a capture begins or ends, so that no fence is made in between.
static RUNNING: RwLock<Vec<(Arc<Launches>, Shadow)>> = RwLock::new(Vec::new());
static IS_ANY_RUNNING: AtomicBool = AtomicBool::new(false);

fn running() -> RwLockReadGuard<'static, Vec<(Arc<Launches>, Shadow)>> {
    RUNNING.read().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn is_any_running() -> bool {
    IS_ANY_RUNNING.load(Ordering::Acquire)
}

/// The graph that work on `stream` goes into, if a pool is capturing it.
#[inline]
pub fn launches_of(stream: Stream) -> Option<Arc<Launches>> {
    let running = is_any_running().then(running)?;
    running.iter().map(|(launches, _)| launches).find(|it| it.queue.stream == stream).cloned()
}

/// No pool begins or ends a capture while `work` runs. It must not call back into this module.
pub fn with_shadow_of<T>(stream: Stream, work: impl FnOnce(Option<Stream>) -> T) -> T {
    let running = running();
    let capture = running.iter().find(|(launches, _)| launches.queue.stream == stream);
    work(capture.map(|(_, shadow)| shadow.0))
}

/// Waits for all work in `context`, unless that could invalidate a pool's capture.
pub fn synchronize_unless_running(context: Context) -> Result<(), BackendError> {
    let running = running();
    if running.iter().any(|(launches, _)| launches.queue.stream.context == context) {
        return Err(BackendError::Capturing);
    }
    // SAFETY: the call takes no arguments.
    context.run_relaxed(|| unsafe { call!(cuCtxSynchronize()) })
}

struct Shadow(Stream);

impl Shadow {
    fn new(beside: Stream) -> Result<Self, BackendError> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes one stream.
        let create = || unsafe { output(|stream| call!(cuStreamCreate(stream, flags))) };
        Ok(Self(Stream::new(beside.context, beside.context.run(create)?)))
    }
}

impl Drop for Shadow {
    fn drop(&mut self) {
        // SAFETY: this is the stream's last use; the driver keeps it for the waits in it.
        let destroy = || self.0.context.run(|| unsafe { call!(cuStreamDestroy_v2(self.0.raw())) });
        _ = destroy().or_else(|_| destroy());
    }
}

/// Makes `heir` follow the work of `stream`. Neither is capturing.
fn hand_over(stream: Stream, heir: Stream) -> Result<(), BackendError> {
    Event::record(stream).and_then(|mark| heir.wait_for(*mark)).or_else(|_| stream.synchronize())
}

/// A running capture. It ends on the thread that began it, at the latest when this is dropped.
pub struct Recording(Option<Stream>, PhantomData<*const ()>);

impl Recording {
    pub fn begin(launches: &Arc<Launches>) -> Result<Self, BackendError> {
        let stream = launches.queue.stream;
        if stream.raw() == stream.legacy().raw() {
            return Err(BackendError::Unsupported(
                "capturing the default stream, or another thread's own stream",
            ));
        }
        let mut running = RUNNING.write().unwrap_or_else(PoisonError::into_inner);
        stream.refuse_capture()?;
        let shadow = Shadow::new(stream)?;
        hand_over(stream, shadow.0)?;
        // The global mode would also restrict what other threads may call.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        stream.context.run(|| unsafe { call!(cuStreamBeginCapture_v2(stream.raw(), mode)) })?;
        running.push((Arc::clone(launches), shadow));
        IS_ANY_RUNNING.store(true, Ordering::Release);
        Ok(Self(Some(stream), PhantomData))
    }

    pub fn finish(mut self) -> Result<Executable, BackendError> {
        let stream = self.0.take().expect("a recording ends once");
        Executable::new(&end(stream)?)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        _ = self.0.take().map(end);
    }
}

fn end(stream: Stream) -> Result<Captured, BackendError> {
    let mut running = RUNNING.write().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the stream is alive, and the call writes one graph.
    let end = || unsafe { output(|graph| call!(cuStreamEndCapture(stream.raw(), graph))) };
    let captured = stream.context.run(end).map(|graph| Captured { graph, stream });
    if captured.is_err() && stream.is_capturing() == Ok(Some(true)) {
        // The stream would be of no use any more.
        _ = stream.context.run(end).map(|graph| Captured { graph, stream });
    }
    let at = running.iter().position(|(launches, _)| launches.queue.stream == stream);
    let (_launches, shadow) = running.swap_remove(at.expect("the capture is listed"));
    IS_ANY_RUNNING.store(!running.is_empty(), Ordering::Release);
    hand_over(shadow.0, stream).and(captured)
}

/// A graph as the capture left it.
pub struct Captured {
    pub graph: sys::CUgraph,
    pub stream: Stream,
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: this is the graph's last use; an executable one does not need it.
        let destroy = || self.stream.context.run(|| unsafe { call!(cuGraphDestroy(self.graph)) });
        _ = destroy().or_else(|_| destroy());
    }
}
