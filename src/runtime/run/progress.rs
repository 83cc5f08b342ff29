//! Taking a run from node to node, and delivering its result.

use super::{Finished, Flight, NodeTimings, flight::Ending};
use crate::{
    runtime::device::{Place, Wait},
    sync::threads::atomic::Ordering::{AcqRel, Relaxed},
};
use std::{sync::Arc, time::Duration};
use tracing::Span;

/// When a node started and when it was queued, in a run that is timed.
type Stamps = Option<(Duration, Duration)>;

/// What is left for whoever has dealt with a node.
#[derive(Clone, Copy)]
enum Next {
    /// To start its one ready child, which takes its place in the count.
    Child(u32),
    /// To take it out of the count.
    Retire,
    Nothing,
}

impl Flight {
    #[inline]
    fn now(&self) -> Option<Duration> {
        self.clock.as_ref().map(|(start, _)| start.elapsed())
    }

    /// It has all its memory.
    pub(super) fn start(self: &Arc<Self>) {
        self.clock.as_ref().inspect(|(_, timings)| timings.lock().admitted = self.now());
        match self.layout.nodes.len() {
            0 => self.deliver(None),
            _ => self.dispatch(self.layout.roots.clone()),
        }
    }

    fn dispatch(self: &Arc<Self>, mut ready: Vec<u32>) {
        let is_one = self.layout.places.len() == 1;
        if !is_one {
            ready.sort_by_key(|&node| self.place_number(node));
        }
        for nodes in ready.chunk_by(|&a, &b| is_one || self.place_number(a) == self.place_number(b))
        {
            let place = self.place(nodes[0]);
            if nodes.len() == 1 || place.is_exclusive() {
                nodes.iter().for_each(|&node| place.offer(Arc::clone(self), node));
            } else {
                place.crew.run_all(self, nodes.to_vec());
            }
        }
    }

    /// On a runner of the nodes' device. It goes on to a child itself while no other work waits.
    pub fn perform(self: &Arc<Self>, nodes: &[u32], runner: usize) {
        let (place, mut ended) = (self.place(nodes[0]), 0);
        for &first in nodes {
            let mut next = self.enqueue(place, first, runner);
            while let Next::Child(child) = next
                && Arc::ptr_eq(self.place(child), place)
                && !place.is_exclusive()
                && place.crew.has_idle_queue()
            {
                next = self.enqueue(place, child, runner);
            }
            ended += self.pass_on(next);
        }
        self.retire(ended, place);
    }

    /// Returns how many nodes have to be retired.
    #[inline]
    fn pass_on(self: &Arc<Self>, next: Next) -> usize {
        if let Next::Child(child) = next {
            self.place(child).offer(Arc::clone(self), child);
        }
        usize::from(matches!(next, Next::Retire))
    }

    fn retire(self: &Arc<Self>, nodes: usize, place: &Place) {
        if nodes > 0 && self.unfinished.fetch_sub(nodes, AcqRel) == nodes {
            self.deliver(Some(place));
        }
    }

    /// If the node leaves nothing to wait for, it ends here.
    #[inline]
    fn enqueue(self: &Arc<Self>, place: &Place, node: u32, runner: usize) -> Next {
        if self.has_failed() {
            return self.end(place, node, None);
        }
        let (routine, started) = (self.routine(node), self.now());
        let span = self.inner_span(|run| {
            let (node, function, device) = (&*self.node(node).name, &*routine.name, &*place.name);
            tracing::info_span!(parent: run, "node", node, function, device)
        });
        let entered = span.enter();
        let left = match place.check_health().and_then(|()| place.activate(routine)) {
            Ok(()) => routine.enqueue(self, node, runner),
            Err(error) => {
                self.fail(place.judge(error));
                Ok(None)
            }
        };
        drop(entered);
        let stamps = started.zip(self.now());
        match left {
            Ok(None) => {}
            Ok(Some(wait)) => {
                self.await_device(node, wait, span, stamps);
                return Next::Nothing;
            }
            Err(cause) => self.fail(place.lose(cause)),
        }
        drop(span);
        self.end(place, node, stamps)
    }

    #[inline(never)]
    fn await_device(self: &Arc<Self>, node: u32, wait: Wait, span: Span, stamps: Stamps) {
        let flight = Arc::clone(self);
        self.place(node).crew.on_waiter(move || {
            let place = flight.place(node);
            // With no way to know when its work ends, a device is of no more use.
            span.in_scope(wait).unwrap_or_else(|cause| flight.fail(place.lose(cause)));
            drop(span);
            flight.retire(flight.pass_on(flight.end(place, node, stamps)), place);
        });
    }

    #[cold]
    fn note_timings(&self, node: u32, (started, enqueued): (Duration, Duration)) {
        let Some((start, timings)) = &self.clock else { return };
        let (node, device) = (self.node(node).name.clone(), self.place(node).name.clone());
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

    /// Starts the children that are ready now, unless that is just one.
    #[inline(always)]
    fn end(self: &Arc<Self>, place: &Place, node: u32, stamps: Stamps) -> Next {
        stamps.inspect(|&stamps| self.note_timings(node, stamps));
        if place.is_exclusive() {
            place.end_turn();
        }
        if !self.cells.is_empty() {
            self.free_values(node);
        }
        let children = if self.has_failed() { &[] } else { &self.node(node).children[..] };
        let mut ready = children.iter().copied().filter(|&child| {
            let parents = self.layout.parents[child as usize];
            parents == 1 || self.arrivals[child as usize].fetch_add(1, AcqRel) + 1 == parents
        });
        let Some(first) = ready.next() else { return Next::Retire };
        let Some(second) = ready.next() else { return Next::Child(first) };
        let ready = Vec::from_iter([first, second].into_iter().chain(ready));
        // The first takes this node's place in the count.
        self.unfinished.fetch_add(ready.len() - 1, Relaxed);
        self.dispatch(ready);
        Next::Nothing
    }

    /// Not at once: freeing its memory serves a device's line, which may be what has called this.
    pub(super) fn deliver_later(self: Arc<Self>, place: &Place) {
        place.crew.on_waiter(move || self.deliver(None));
    }

    /// No node is in flight, and none will be. A callback goes to a waiter of `place`, one of the run's.
    fn deliver(&self, place: Option<&Place>) {
        let span = self.inner_span(|run| tracing::info_span!(parent: run, "result"));
        let entered = span.enter();
        let Ending { mut state, error, promise, passes } = self.wind_up();
        state.end_run(error.is_some());
        let timings = self.clock.as_ref().map(|(start, timings)| super::Timings {
            finished: start.elapsed(),
            ..std::mem::take(&mut *timings.lock())
        });
        let result = error.map_or(Ok(()), Err);
        let finished = Finished { id: self.id, result, context: (), state, timings };
        let Some(callback) = promise.keep_unless_called_back(finished) else { return };
        drop(entered);
        let call = move || {
            span.in_scope(callback);
            drop((span, passes));
        };
        match place {
            Some(place) => place.crew.on_waiter(call),
            None => call(),
        }
    }
}
