//! A real thread that does one job at a time, so that a script runs the same way every time.

use super::clocked::OWN_QUEUE;
use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc::{Receiver, Sender, channel},
    thread::{self, JoinHandle},
};

type Job = Box<dyn FnOnce() + Send>;

/// A job for a thread-local destructor.
struct LastJob(Cell<Option<Job>>);

impl Drop for LastJob {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|job| job());
    }
}

thread_local!(static LAST_JOB: LastJob = const { LastJob(Cell::new(None)) });

pub struct Worker {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

impl Worker {
    pub fn start(queue: usize) -> Self {
        let (jobs, inbox) = channel::<Job>();
        let thread = thread::spawn(move || {
            OWN_QUEUE.set(queue);
            // Where destructors run in reverse order, this one then comes after the pool's.
            LAST_JOB.with(|_| ());
            inbox.into_iter().for_each(|job| job());
        });
        Self { jobs, thread }
    }

    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (job, outcome) = package(work);
        self.jobs.send(job).unwrap();
        unpack(&outcome)
    }

    /// Ends the thread, which does `work` in a thread-local destructor.
    pub fn exit<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (job, outcome) = package(work);
        self.jobs.send(Box::new(|| LAST_JOB.with(|last| last.0.set(Some(job))))).unwrap();
        drop(self.jobs);
        self.thread.join().unwrap();
        unpack(&outcome)
    }
}

fn package<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> (Job, Receiver<thread::Result<T>>) {
    let (reply, outcome) = channel();
    (Box::new(move || _ = reply.send(catch_unwind(AssertUnwindSafe(work)))), outcome)
}

fn unpack<T>(outcome: &Receiver<thread::Result<T>>) -> T {
    outcome.recv().unwrap().unwrap_or_else(|panic| resume_unwind(panic))
}
