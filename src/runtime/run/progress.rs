//! Taking a run from node to node, and delivering its result.

use super::{Finished, Flight, NodeTimings, flight::Ending};
use crate::{
    runtime::device::Place,
    sync::threads::atomic::Ordering::{AcqRel, Relaxed},
};
use std::{sync::Arc, time::Duration};

/// When a node started and when it was queued, in a run that is timed.
type Stamps = Option<(Duration, Duration)>;

impl Flight {
    #[inline]
    fn now(&self) -> Option<Duration> {
        self.clock.as_ref().map(|(start, _)| start.elapsed())
    }

    /// It has all its memory.
    pub(super) fn start(self: &Arc<Self>) {
        self.clock.as_ref().inspect(|(_, timings)| timings.lock().admitted = self.now());
        match self.layout.nodes.len() {
            0 => self.deliver(),
            _ => self.dispatch(self.layout.roots.clone()),
        }
    }

    fn dispatch(self: &Arc<Self>, mut ready: Vec<u32>) {
        if self.layout.places.len() > 1 {
            ready.sort_by_key(|&node| self.place_number(node));
        }
        for nodes in ready.chunk_by(|&a, &b| self.place_number(a) == self.place_number(b)) {
            let place = self.place(nodes[0]);
            if nodes.len() == 1 || place.is_exclusive() {
                nodes.iter().for_each(|&node| place.offer(Arc::clone(self), node));
            } else {
                place.crew.run_all(self, nodes.to_vec());
            }
        }
    }

    /// On a runner of the node's device. It goes on to a child itself while no other work waits.
    pub fn perform(self: &Arc<Self>, mut node: u32, runner: usize) {
        let place = self.place(node);
        while let Some(child) = self.enqueue(place, node, runner) {
            let stays = Arc::ptr_eq(self.place(child), place) && !place.is_exclusive();
            if !(stays && place.crew.has_idle_queue()) {
                return self.place(child).offer(Arc::clone(self), child);
            }
            node = child;
        }
    }

    /// If the node leaves nothing to wait for, it ends here, and this returns what `end` does.
    #[inline]
    fn enqueue(self: &Arc<Self>, place: &Place, node: u32, runner: usize) -> Option<u32> {
        if self.has_failed() {
            return self.end(node, None);
        }
        let (routine, started) = (self.routine(node), self.now());
        let span = self.inner_span(|run| {
            let (node, function, device) = (&*self.node(node).name, &*routine.name, &*place.name);
            tracing::info_span!(parent: run, "node", node, function, device)
        });
        let left =
            span.in_scope(|| match place.check_health().and_then(|()| place.activate(routine)) {
                Ok(()) => routine.enqueue(self, node, runner),
                Err(error) => {
                    self.fail(place.judge(error));
                    Ok(None)
                }
            });
        let stamps = started.zip(self.now());
        match left {
            Ok(None) => {}
            Ok(Some(wait)) => {
                let flight = Arc::clone(self);
                place.crew.on_waiter(move || {
                    // With no way to know when its work ends, a device is of no more use.
                    span.in_scope(wait)
                        .unwrap_or_else(|cause| flight.fail(flight.place(node).lose(cause)));
                    drop(span);
                    if let Some(child) = flight.end(node, stamps) {
                        flight.place(child).offer(Arc::clone(&flight), child);
                    }
                });
                return None;
            }
            Err(cause) => self.fail(place.lose(cause)),
        }
        drop(span);
        self.end(node, stamps)
    }

    /// Starts the children that are ready now. If that is just one, it is the caller's to start.
    #[inline]
    fn end(self: &Arc<Self>, node: u32, stamps: Stamps) -> Option<u32> {
        let place = self.place(node);
        if let Some(((start, timings), (started, enqueued))) = self.clock.as_ref().zip(stamps) {
            let (node, device, mut timings) =
                (self.node(node).name.clone(), place.name.clone(), timings.lock());
            timings.nodes.push(NodeTimings {
                node,
                device,
                started,
                enqueued,
                finished: start.elapsed(),
            });
        }
        place.end_turn();
        self.each_use(node, |cell, _| {
            if self.cells[cell].uses.fetch_sub(1, AcqRel) == 1 {
                self.free(cell);
            }
        });
        let children = if self.has_failed() { &[] } else { &self.node(node).children[..] };
        let mut ready = children.iter().copied().filter(|&child| {
            let parents = self.node(child).parents;
            parents == 1 || self.arrivals[child as usize].fetch_add(1, AcqRel) + 1 == parents
        });
        let Some(first) = ready.next() else {
            if self.unfinished.fetch_sub(1, AcqRel) == 1 {
                self.conclude_on(place);
            }
            return None;
        };
        let Some(second) = ready.next() else { return Some(first) };
        let ready = Vec::from_iter([first, second].into_iter().chain(ready));
        // The first takes this node's place in the count.
        self.unfinished.fetch_add(ready.len() - 1, Relaxed);
        self.dispatch(ready);
        None
    }

    /// No node is in flight, and none will be. `place` is one of the run's.
    pub(super) fn conclude_on(self: &Arc<Self>, place: &Place) {
        let flight = Arc::clone(self);
        place.crew.on_waiter(move || flight.deliver());
    }

    fn deliver(&self) {
        let span = self.inner_span(|run| tracing::info_span!(parent: run, "result")).entered();
        let Ending { mut state, error, promise, passes } = self.wind_up();
        state.forget_choices();
        let timings = self.clock.as_ref().map(|(start, timings)| super::Timings {
            finished: start.elapsed(),
            ..std::mem::take(&mut *timings.lock())
        });
        let result = error.map_or(Ok(()), Err);
        promise.keep(Finished { id: self.id, result, context: (), state, timings });
        drop((span, passes));
    }
}
