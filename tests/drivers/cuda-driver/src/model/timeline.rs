//! Deferred work and the happens-before order between queues.
//!
//! Work runs only when the host waits for it, so "has run" and "the host knows that it has run"
//! are the same fact. Finished work is thereby ordered before everything queued later, and
//! clocks need only mention unfinished work.

use std::collections::{BTreeMap, VecDeque};

use super::next_serial;

/// Names a queue for the life of the process; also the value of `cuStreamGetId`.
pub type QueueId = usize;

pub type Action = Box<dyn FnOnce() + Send>;

/// One operation: the `tick`-th on its queue, counting from 1.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub queue: QueueId,
    pub tick: u64,
}

/// A vector clock: for each queue, how many of its operations come before some point.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<QueueId, u64>);

impl Clock {
    pub fn include(&mut self, stamp: Stamp) {
        let tick = self.0.entry(stamp.queue).or_default();
        *tick = stamp.tick.max(*tick);
    }

    pub fn includes(&self, stamp: Stamp) -> bool {
        self.0.get(&stamp.queue).is_some_and(|&tick| tick >= stamp.tick)
    }

    fn join(&mut self, other: &Self) {
        other.stamps().for_each(|stamp| self.include(stamp));
    }

    fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.0.iter().map(|(&queue, &tick)| Stamp { queue, tick })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    PerThread,
    Blocking,
    NonBlocking,
}

impl Kind {
    fn implicitly_follows(self, other: Self) -> bool {
        let blocks = |kind| matches!(kind, Self::PerThread | Self::Blocking);
        (self == Self::Legacy && blocks(other)) || (blocks(self) && other == Self::Legacy)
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
    finished: u64,
    work: VecDeque<Work>,
}

#[derive(Default)]
pub struct Timeline {
    queues: BTreeMap<QueueId, Queue>,
    /// Queues whose stream is gone; each is dropped when its work has run.
    closed: Vec<QueueId>,
}

impl Timeline {
    pub fn open(&mut self, device: usize, kind: Kind) -> QueueId {
        let id = next_serial();
        let (clock, work) = Default::default();
        self.queues.insert(id, Queue { device, kind, clock, submitted: 0, finished: 0, work });
        id
    }

    pub fn close(&mut self, id: QueueId) {
        self.closed.push(id);
        self.drop_idle_closed_queues();
    }

    pub fn device(&self, id: QueueId) -> usize {
        self.queues[&id].device
    }

    pub fn describe(&self, id: QueueId) -> String {
        let queue = &self.queues[&id];
        let kind = match queue.kind {
            Kind::Legacy => "legacy stream",
            Kind::PerThread => "per-thread stream",
            Kind::Blocking | Kind::NonBlocking => "stream",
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

    /// What synchronizing with or querying one queue covers.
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

    /// A queue on which part of `clock` has yet to run.
    pub fn unfinished(&self, clock: &Clock) -> Option<QueueId> {
        clock.stamps().find(|&stamp| !self.is_finished(stamp)).map(|stamp| stamp.queue)
    }

    pub fn pending(&self) -> u64 {
        self.queues.values().map(|queue| queue.submitted - queue.finished).sum()
    }

    /// Runs the work that `clock` covers, and nothing else.
    pub fn finish(&mut self, clock: &Clock) {
        let mut due = Vec::new();
        for stamp in clock.stamps() {
            if let Some(queue) = self.queues.get_mut(&stamp.queue) {
                let count = queue.work.partition_point(|work| work.tick <= stamp.tick);
                due.extend(queue.work.drain(..count));
                queue.finished = queue.finished.max(stamp.tick);
            }
        }
        due.sort_by_key(|work| work.sequence);
        due.into_iter().for_each(|work| (work.action)());
        self.drop_idle_closed_queues();
    }

    fn queue_mut(&mut self, id: QueueId) -> &mut Queue {
        self.queues.get_mut(&id).expect("an open queue is never dropped")
    }

    fn with_implicit_order(&self, id: QueueId) -> Clock {
        let queue = &self.queues[&id];
        let mut clock = queue.clock.clone();
        if queue.kind != Kind::NonBlocking {
            for other in self.queues.values() {
                if other.device == queue.device && queue.kind.implicitly_follows(other.kind) {
                    clock.join(&other.clock);
                }
            }
        }
        clock.0.retain(|&queue, &mut tick| !self.is_finished(Stamp { queue, tick }));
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
