//! Happens-before, as vector clocks.
//!
//! Work counts as ended only once the host has *seen* it end. So a pool that skips a fence fails here
//! even if the device happened to be done.

use std::ops::Range;

/// How many steps of each queue come before a point.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    fn steps(&self, queue: usize) -> u64 {
        self.0.get(queue).copied().unwrap_or(0)
    }

    fn raise(&mut self, queue: usize, steps: u64) {
        self.0.resize(self.0.len().max(queue + 1), 0);
        self.0[queue] = self.0[queue].max(steps);
    }

    fn join(&mut self, other: &Self) {
        other.0.iter().enumerate().for_each(|(queue, &steps)| self.raise(queue, steps));
    }

    fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(queue, &steps)| steps <= self.steps(queue))
    }
}

/// One step of a queue, on some bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Work {
    queue: usize,
    step: u64,
    bytes: Range<usize>,
}

struct Queue {
    /// What its next step follows.
    end: Clock,
    is_stalled: bool,
}

#[derive(Default)]
pub struct Timeline {
    queues: Vec<Queue>,
    /// The steps that no stall holds back. A point has passed when all before it is among them.
    allowed: Clock,
    seen_by_host: Clock,
    works: Vec<Work>,
}

impl Timeline {
    /// A new queue, which is stalled.
    pub fn add_queue(&mut self) -> usize {
        self.queues.push(Queue { end: Clock::default(), is_stalled: true });
        self.queues.len() - 1
    }

    pub fn queues(&self) -> Range<usize> {
        0..self.queues.len()
    }

    pub fn end_of(&self, queue: usize) -> Clock {
        self.queues[queue].end.clone()
    }

    pub fn launch(&mut self, queue: usize, bytes: Range<usize>) {
        let Queue { end, is_stalled } = &mut self.queues[queue];
        let step = end.steps(queue) + 1;
        end.raise(queue, step);
        if !*is_stalled {
            self.allowed.raise(queue, step);
        }
        self.works.push(Work { queue, step, bytes });
    }

    pub fn follow(&mut self, queue: usize, point: &Clock) {
        self.queues[queue].end.join(point);
    }

    pub fn set_stalled(&mut self, queue: usize, is_stalled: bool) {
        self.queues[queue].is_stalled = is_stalled;
        if !is_stalled {
            self.advance(queue, u64::MAX);
        }
    }

    pub fn advance(&mut self, queue: usize, steps: u64) {
        let queued = self.queues[queue].end.steps(queue);
        self.allowed.raise(queue, queued.min(self.allowed.steps(queue).saturating_add(steps)));
    }

    pub fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| self.allowed.covers(&queue.end))
    }

    /// The host asks whether `point` has passed.
    pub fn query(&mut self, point: &Clock) -> bool {
        let has_passed = self.allowed.covers(point);
        if has_passed {
            self.wait(point);
        }
        has_passed
    }

    /// The host blocks until `point` has passed.
    pub fn wait(&mut self, point: &Clock) {
        self.allowed.join(point);
        self.seen_by_host.join(point);
        self.works.retain(|work| work.step > self.seen_by_host.steps(work.queue));
    }

    /// Work on `bytes` that could still run beside the next step of `queue`, or beside the host.
    pub fn racing(&self, bytes: &Range<usize>, queue: Option<usize>) -> Option<Work> {
        let races = |work: &&Work| {
            work.bytes.start < bytes.end
                && bytes.start < work.bytes.end
                && queue.is_none_or(|queue| self.queues[queue].end.steps(work.queue) < work.step)
        };
        self.works.iter().find(races).cloned()
    }
}
