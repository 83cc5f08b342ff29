//! Taking a run from node to node, and delivering its result.

use super::{Finished, NodeTimings, ending::Completion, run_state::RunState};
use crate::{
    runtime::device::{Call, Caller, DeviceState, Runnable, Wait},
    sync::threads::atomic::Ordering::{AcqRel, Relaxed},
};
use std::{sync::Arc, time::Duration};
use tracing::Span;

/// When a node started and when it was queued, in a run that is timed.
type Timestamps = Option<(Duration, Duration)>;

/// What the caller has to do after it has handled a node.
#[derive(Clone, Copy)]
enum Next {
    /// Start the node's only ready child, which replaces the node in the `unfinished` count.
    Child(u32),
    /// Subtract the node from the `unfinished` count.
    Retire,
    Nothing,
}

impl Runnable for RunState {
    fn execute(self: Arc<Self>, portions: &mut dyn Iterator<Item = &[u32]>, runner: usize) {
        portions.for_each(|nodes| self.execute_nodes(nodes, runner));
    }
}

impl RunState {
    #[inline]
    fn now(&self) -> Option<Duration> {
        self.clock.as_ref().map(|(start, _)| start.elapsed())
    }

    /// Starts the root nodes. The run must have all its memory.
    pub(super) fn start(self: &Arc<Self>) {
        self.clock.as_ref().inspect(|(_, timings)| timings.lock().admitted = self.now());
        match self.layout.nodes.len() {
            0 => self.deliver(None),
            _ if self.ending.may_dispatch() => self.dispatch(self.layout.roots.clone()),
            _ => Arc::clone(self).deliver_later(self.device(0)),
        }
    }

    fn dispatch(self: &Arc<Self>, mut ready: Vec<u32>) {
        let is_one = self.layout.devices.len() == 1;
        if !is_one {
            ready.sort_by_key(|&node| self.device_number(node));
        }
        for nodes in
            ready.chunk_by(|&a, &b| is_one || self.device_number(a) == self.device_number(b))
        {
            let device = self.device(nodes[0]);
            if nodes.len() == 1 || device.is_exclusive() {
                nodes.iter().for_each(|&node| self.schedule(device, node));
            } else {
                device.workers.run_all(self.clone(), nodes.to_vec());
            }
        }
    }

    #[inline]
    fn schedule(self: &Arc<Self>, device: &DeviceState, node: u32) {
        device.schedule(self.clone(), node, self.function(node).id);
    }

    /// Executes `nodes` on a runner of their device. While no other job waits, the runner goes on
    /// to a child itself, which saves a hand-off.
    fn execute_nodes(self: &Arc<Self>, nodes: &[u32], runner: usize) {
        let (device, mut ended) = (self.device(nodes[0]), 0);
        for &first in nodes {
            let mut next = self.enqueue(device, first, runner);
            while let Next::Child(child) = next
                && Arc::ptr_eq(self.device(child), device)
                && !device.is_exclusive()
                && device.workers.has_idle_queue()
            {
                next = self.enqueue(device, child, runner);
            }
            ended += self.schedule_next(next);
        }
        self.retire(ended, device);
    }

    /// Schedules the child that `next` names, if any, and returns how many nodes have to be
    /// retired.
    #[inline]
    fn schedule_next(self: &Arc<Self>, next: Next) -> usize {
        if let Next::Child(child) = next {
            self.schedule(self.device(child), child);
        }
        usize::from(matches!(next, Next::Retire))
    }

    fn retire(self: &Arc<Self>, nodes: usize, device: &DeviceState) {
        if nodes > 0 && self.unfinished.fetch_sub(nodes, AcqRel) == nodes {
            self.deliver(Some(device));
        }
    }

    /// Queues a node's work on its device. A node that leaves nothing to wait for ends here.
    #[inline]
    fn enqueue(self: &Arc<Self>, device: &DeviceState, node: u32, runner: usize) -> Next {
        if !self.ending.may_begin_node() {
            return self.end(device, node, None);
        }
        let (function, started) = (self.function(node), self.now());
        let span = self.inner_span(|run| {
            let (node, function, device) = (&*self.node(node).name, &*function.name, &*device.name);
            tracing::info_span!(parent: run, "node", node, function, device)
        });
        let entered = span.enter();
        let pending =
            match device.health.check().and_then(|()| device.activate(function.id, &function.name))
            {
                Ok(()) => Call { device, function, run: &**self, node, runner }.enqueue(),
                Err(error) => {
                    self.fail(device.health.check_for_loss(error));
                    Ok(None)
                }
            };
        drop(entered);
        let timestamps = started.zip(self.now());
        match pending {
            Ok(None) => {}
            Ok(Some(wait)) => {
                self.await_device(node, wait, span, timestamps);
                return Next::Nothing;
            }
            Err(cause) => self.fail(device.health.mark_lost(cause)),
        }
        drop(span);
        self.end(device, node, timestamps)
    }

    #[inline(never)]
    fn await_device(self: &Arc<Self>, node: u32, wait: Wait, span: Span, timestamps: Timestamps) {
        let run = Arc::clone(self);
        self.device(node).workers.on_waiter(move || {
            let device = run.device(node);
            // A device whose work cannot be awaited is of no more use, so any error here is fatal.
            span.in_scope(wait).unwrap_or_else(|cause| run.fail(device.health.mark_lost(cause)));
            drop(span);
            run.retire(run.schedule_next(run.end(device, node, timestamps)), device);
        });
    }

    #[cold]
    fn record_timings(&self, node: u32, (started, enqueued): (Duration, Duration)) {
        let Some((start, timings)) = &self.clock else { return };
        let (node, device) = (self.node(node).name.clone(), self.device(node).name.clone());
        let mut timings = timings.lock();
        timings.nodes.push(NodeTimings {
            node,
            device,
            started,
            enqueued,
            finished: start.elapsed(),
        });
    }

    #[inline(never)]
    fn free_values(&self, node: u32) {
        self.each_use(node, |cell, _| {
            if self.cells[cell].uses.fetch_sub(1, AcqRel) == 1 {
                self.free(cell);
            }
        });
    }

    /// Ends a node and starts the children that are now ready. A single ready child is returned to
    /// the caller instead.
    #[inline(always)]
    fn end(self: &Arc<Self>, device: &DeviceState, node: u32, timestamps: Timestamps) -> Next {
        timestamps.inspect(|&timestamps| self.record_timings(node, timestamps));
        if device.is_exclusive() {
            device.release_function();
        }
        if !self.cells.is_empty() {
            self.free_values(node);
        }
        let children = if self.ending.has_failed() { &[] } else { &self.node(node).children[..] };
        let mut ready = children.iter().copied().filter(|&child| {
            let parents = self.layout.parents[child as usize];
            parents == 1
                || self.finished_parents[child as usize].fetch_add(1, AcqRel) + 1 == parents
        });
        let Some(first) = ready.next() else { return Next::Retire };
        let Some(second) = ready.next() else { return Next::Child(first) };
        let ready = Vec::from_iter([first, second].into_iter().chain(ready));
        // The first child replaces this node in the count.
        self.unfinished.fetch_add(ready.len() - 1, Relaxed);
        self.dispatch(ready);
        Next::Nothing
    }

    /// Delivers the result on a waiter. Delivering it on the calling thread could recurse: freeing
    /// the run's memory serves the admission queue, which may be the caller.
    pub(super) fn deliver_later(self: Arc<Self>, device: &DeviceState) {
        device.workers.on_waiter(move || self.deliver(None));
    }

    /// Delivers the result, once no node is in flight or will start. A callback runs on a waiter of
    /// `device` if one is given, and otherwise on the calling thread.
    fn deliver(&self, device: Option<&DeviceState>) {
        self.ending.complete().into_iter().for_each(|it| self.deliver_with(it, device));
    }

    pub(super) fn deliver_with(&self, completion: Completion, device: Option<&DeviceState>) {
        let span = self.inner_span(|run| tracing::info_span!(parent: run, "result"));
        let entered = span.enter();
        let Completion { mut state, error, promise, accepted, guards } = completion;
        error.as_ref().inspect(|_| self.drop_promises());
        self.finish(&mut state);
        state.end_run(error.is_some());
        let timings = self.clock.as_ref().map(|(start, timings)| super::Timings {
            finished: start.elapsed(),
            ..std::mem::take(&mut *timings.lock())
        });
        let result = error.map_or(Ok(()), Err);
        let finished = Finished { id: self.id, result, context: (), state, timings };
        let Some(callback) = promise.fulfil_deferring_callback(finished, accepted) else { return };
        drop(entered);
        let call = move || {
            span.in_scope(callback);
            drop((span, guards));
        };
        match device {
            Some(device) => device.workers.on_waiter(call),
            None => call(),
        }
    }
}
