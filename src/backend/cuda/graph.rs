//! Launching a captured graph in order with the other uses of its buffers.

use super::{
    capture::Captured,
    driver::{Context, call, output},
    fence::{End, Fence},
    queue::CudaQueue,
};
use crate::{
    backend::{BackendError, Keeper},
    sync::Mutex,
};
use cudarc::driver::sys;
use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering},
};

/// What a graph and its buffers know of each other.
#[derive(Debug)]
pub struct Launches {
    /// It is captured and launched on this.
    pub(super) queue: CudaQueue,
    pub(super) graph_pool: u64,
    /// Of the last launch.
    pub(super) end: Arc<End>,
    keeper: Weak<Keeper>,
    /// What every launch follows: its buffers' home streams, and other graphs that share them.
    always: Mutex<Vec<Arc<End>>>,
    /// Uses of its buffers on yet other streams, since the last launch.
    once: Mutex<Vec<Arc<End>>>,
}

impl CudaQueue {
    /// The same stream, for the handle of a new graph pool.
    pub(crate) fn for_graph_pool(&self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { graph_pool: Some(NEXT.fetch_add(1, Ordering::Relaxed)), ..self.clone() }
    }
}

fn add(list: &Mutex<Vec<Arc<End>>>, end: &Arc<End>) {
    let mut list = list.lock();
    if !list.iter().any(|known| Arc::ptr_eq(known, end)) {
        list.push(Arc::clone(end));
    }
}

impl Launches {
    /// `queue` is that of a graph pool. The graph ends with `keeper`.
    pub fn new(queue: &CudaQueue, keeper: &Arc<Keeper>) -> Result<Self, BackendError> {
        Ok(Self {
            graph_pool: queue.graph_pool.expect("the queue is a graph pool's"),
            end: Arc::new(End::own(queue.owner.context())?),
            queue: queue.clone(),
            keeper: Arc::downgrade(keeper),
            always: Mutex::default(),
            once: Mutex::default(),
        })
    }

    pub(super) fn keeper(&self) -> Option<Arc<Keeper>> {
        self.keeper.upgrade()
    }

    /// The graph is gone, and its last launch has ended.
    pub(super) fn are_over(&self) -> bool {
        let has_ended = || Fence::after(&self.end).event()?.has_passed();
        self.keeper.strong_count() == 0 && has_ended() == Ok(true)
    }

    pub(super) fn follow_once(&self, end: &Arc<End>) {
        if self.keeper.strong_count() > 0 {
            add(&self.once, end);
        }
    }

    pub(super) fn follow_always(&self, end: &Arc<End>) {
        add(&self.always, end);
    }

    pub(super) fn follow_stream(&self, queue: &CudaQueue) {
        let is_it = |end: &Arc<End>| matches!(&**end, End::Within(it) if it.stream == queue.stream);
        let mut always = self.always.lock();
        if queue.stream != self.queue.stream && !always.iter().any(is_it) {
            always.push(Arc::new(End::Within(queue.clone())));
        }
    }
}

/// A graph that is ready to be launched. Something else keeps its context alive.
#[derive(Debug)]
pub struct Executable {
    context: Context,
    handle: sys::CUgraphExec,
}

// SAFETY: any thread may use a graph, one at a time, which `&mut self` sees to.
unsafe impl Send for Executable {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for Executable {}

impl Executable {
    pub(super) fn new(captured: &Captured) -> Result<Self, BackendError> {
        let (context, graph) = (captured.stream.context, captured.graph);
        // SAFETY: the graph is alive, and the call writes one executable graph.
        let make = || unsafe { output(|made| call!(cuGraphInstantiateWithFlags(made, graph, 0))) };
        Ok(Self { context, handle: context.run_relaxed(make)? })
    }

    /// # Safety
    ///
    /// `launches` is this graph's, and all that it reads and writes is still there.
    pub unsafe fn launch(&mut self, launches: &Launches) -> Result<(), BackendError> {
        let stream = launches.queue.stream;
        stream.refuse_capture()?;
        launches.always.lock().iter().try_for_each(|end| end.precede(stream))?;
        let mut once = launches.once.lock();
        once.iter().try_for_each(|end| end.precede(stream))?;
        once.clear();
        drop(once);

        // SAFETY: the caller's promise.
        self.context.run(|| unsafe { call!(cuGraphLaunch(self.handle, stream.raw())) })?;
        // If nothing tells when this launch ends, the graph's buffers must never be freed.
        launches.end.advance(stream).inspect_err(|_| std::mem::forget(launches.keeper()))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this is the graph's last use; the driver keeps it for launches that are queued.
        let destroy =
            || self.context.run_relaxed(|| unsafe { call!(cuGraphExecDestroy(self.handle)) });
        _ = destroy().or_else(|_| destroy());
    }
}
