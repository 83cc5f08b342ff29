//! Deferred work and the happens-before order between queues.
//!
//! Work is *finished* once the host has learned, from a wait or a query, that it has run. Finished
//! work is ordered before everything queued later, so clocks need only mention unfinished work.
//! Work that has merely run orders nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::next_serial;

/// Names a queue for the life of the process; also the value of `cuStreamGetId`.
pub type QueueId = usize;

/// Shared, because a graph runs it once for each launch.
pub type Action = Arc<dyn Fn() + Send + Sync>;

/// One operation: the `tick`-th on its queue, counting from 1.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub queue: QueueId,
    pub tick: u64,
}

/// A vector clock: for each queue, how many of its operations come before some point.
#[derive(Clone, Default)]
pub struct Clock {
    ticks: BTreeMap<QueueId, u64>,
    /// The copies, fills and kernels in the longest chain that leads to the point.
    depth: usize,
}

impl Clock {
    pub fn include(&mut self, stamp: Stamp) {
        let tick = self.ticks.entry(stamp.queue).or_default();
        *tick = stamp.tick.max(*tick);
    }

    pub fn includes(&self, stamp: Stamp) -> bool {
        self.ticks.get(&stamp.queue).is_some_and(|&tick| tick >= stamp.tick)
    }

    pub fn join(&mut self, other: &Self) {
        self.depth = self.depth.max(other.depth);
        other.stamps().for_each(|stamp| self.include(stamp));
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.ticks.iter().map(|(&queue, &tick)| Stamp { queue, tick })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    PerThread,
    Blocking,
    NonBlocking,
    GraphBranch,
}

impl Kind {
    pub fn is_blocking(self) -> bool {
        matches!(self, Self::PerThread | Self::Blocking)
    }

    fn implicitly_follows(self, other: Self) -> bool {
        (self == Self::Legacy && other.is_blocking())
            || (self.is_blocking() && other == Self::Legacy)
    }
}

struct Work {
    tick: u64,
    /// Submission order over all queues, which never contradicts a dependency.
    sequence: usize,
    action: Action,
}

struct Queue {
    device: usize,
    kind: Kind,
    /// Everything that the next operation on this queue comes after.
    clock: Clock,
    submitted: u64,
    run: u64,
    finished: u64,
    work: VecDeque<Work>,
}

#[derive(Default)]
pub struct Timeline {
    queues: BTreeMap<QueueId, Queue>,
    /// Queues whose stream is gone; each is dropped when its work is finished.
    closed: Vec<QueueId>,
    /// The longest chain in finished work, which everything queued later extends.
    finished_depth: usize,
    pub critical_path: usize,
    pub operations: usize,
}

impl Timeline {
    pub fn open(&mut self, device: usize, kind: Kind) -> QueueId {
        let id = next_serial();
        let (clock, work) = Default::default();
        let queue = Queue { device, kind, clock, submitted: 0, run: 0, finished: 0, work };
        self.queues.insert(id, queue);
        id
    }

    pub fn close(&mut self, id: QueueId) {
        self.closed.push(id);
        self.drop_idle_closed_queues();
    }

    pub fn device(&self, id: QueueId) -> usize {
        self.queues[&id].device
    }

    pub fn kind(&self, id: QueueId) -> Kind {
        self.queues[&id].kind
    }

    pub fn describe(&self, id: QueueId) -> String {
        let queue = &self.queues[&id];
        let kind = match queue.kind {
            Kind::Legacy => "legacy stream",
            Kind::PerThread => "per-thread stream",
            Kind::Blocking | Kind::NonBlocking => "stream",
            Kind::GraphBranch => "graph branch",
        };
        format!("{kind} {id} of device {}", queue.device)
    }

    /// Marks the queue's current end, as the next operation or event on it sees it.
    pub fn mark(&mut self, id: QueueId) -> Clock {
        let clock = self.with_implicit_order(id);
        self.queue_mut(id).clock = clock.clone();
        clock
    }

    pub fn wait(&mut self, id: QueueId, other: &Clock) {
        self.mark(id);
        self.queue_mut(id).clock.join(other);
    }

    /// Appends an operation to a queue that was just marked.
    pub fn submit(&mut self, id: QueueId, action: Option<Action>) -> Stamp {
        let queue = self.queue_mut(id);
        queue.submitted += 1;
        let stamp = Stamp { queue: id, tick: queue.submitted };
        queue.clock.include(stamp);
        if let Some(action) = action {
            queue.work.push_back(Work { tick: stamp.tick, sequence: next_serial(), action });
        }
        stamp
    }

    /// Counts what was just submitted as a copy, fill or kernel.
    pub fn count_operation(&mut self, id: QueueId) {
        let depth = self.queues[&id].clock.depth.max(self.finished_depth) + 1;
        self.queue_mut(id).clock.depth = depth;
        self.critical_path = self.critical_path.max(depth);
        self.operations += 1;
    }

    /// What is in the queue, and what that follows. This is all that a query vouches for, even on
    /// a legacy stream.
    pub fn contents(&self, id: QueueId) -> Clock {
        self.queues[&id].clock.clone()
    }

    /// What synchronizing with one queue covers.
    pub fn end_of_queue(&self, id: QueueId) -> Clock {
        match &self.queues[&id] {
            Queue { kind: Kind::Legacy, .. } => self.with_implicit_order(id),
            queue => queue.clock.clone(),
        }
    }

    pub fn end_of_device(&self, device: usize) -> Clock {
        let mut clock = Clock::default();
        self.queues.values().filter(|q| q.device == device).for_each(|q| clock.join(&q.clock));
        clock
    }

    pub fn is_finished(&self, stamp: Stamp) -> bool {
        self.queues.get(&stamp.queue).is_none_or(|queue| queue.finished >= stamp.tick)
    }

    /// A queue on which part of `clock` is not finished.
    pub fn unfinished(&self, clock: &Clock) -> Option<QueueId> {
        clock.stamps().find(|&stamp| !self.is_finished(stamp)).map(|stamp| stamp.queue)
    }

    pub fn pending(&self) -> u64 {
        self.queues.values().map(|queue| queue.submitted - queue.run).sum()
    }

    /// Finishes the work that `clock` covers, and nothing else.
    pub fn finish(&mut self, clock: &Clock) {
        self.run(clock);
        for stamp in clock.stamps() {
            if let Some(queue) = self.queues.get_mut(&stamp.queue) {
                queue.finished = queue.finished.max(stamp.tick);
            }
        }
        self.finished_depth = self.finished_depth.max(clock.depth);
        self.drop_idle_closed_queues();
    }

    /// Finishes the work that `clock` covers if all of it has run, and says whether it had.
    pub fn poll(&mut self, clock: &Clock) -> bool {
        let has_run = |at: Stamp| self.queues.get(&at.queue).is_none_or(|q| q.run >= at.tick);
        let complete = clock.stamps().all(has_run);
        if complete {
            self.finish(clock);
        }
        complete
    }

    /// Runs all work without the host learning of it.
    pub fn run_all(&mut self) {
        let mut clock = Clock::default();
        self.queues.values().for_each(|queue| clock.join(&queue.clock));
        self.run(&clock);
    }

    fn run(&mut self, clock: &Clock) {
        let mut due = Vec::new();
        for stamp in clock.stamps() {
            if let Some(queue) = self.queues.get_mut(&stamp.queue) {
                let count = queue.work.partition_point(|work| work.tick <= stamp.tick);
                due.extend(queue.work.drain(..count));
                queue.run = queue.run.max(stamp.tick);
            }
        }
        due.sort_by_key(|work| work.sequence);
        due.into_iter().for_each(|work| (work.action)());
    }

    fn queue_mut(&mut self, id: QueueId) -> &mut Queue {
        self.queues.get_mut(&id).expect("an open queue is never dropped")
    }

    fn with_implicit_order(&self, id: QueueId) -> Clock {
        let queue = &self.queues[&id];
        let mut clock = queue.clock.clone();
        if queue.kind == Kind::Legacy || queue.kind.is_blocking() {
            for other in self.queues.values() {
                if other.device == queue.device && queue.kind.implicitly_follows(other.kind) {
                    clock.join(&other.clock);
                }
            }
        }
        clock.ticks.retain(|&queue, &mut tick| !self.is_finished(Stamp { queue, tick }));
        clock
    }

    fn drop_idle_closed_queues(&mut self) {
        for id in std::mem::take(&mut self.closed) {
            if self.unfinished(&self.queues[&id].clock).is_some() {
                self.closed.push(id);
            } else {
                self.queues.remove(&id);
            }
        }
    }
}
