//! A device's threads. Runners queue work on it; waiters wait for that work, and call callbacks.

use super::Place;
use crate::{
    runtime::{
        Pending, RuntimeError,
        error::contain_callback,
        run::Flight,
        signal::{Gate, call},
    },
    sync::{
        Mutex,
        threads::{
            JoinHandle, Queue,
            atomic::{AtomicUsize, Ordering::Relaxed},
            spawn,
        },
    },
};
use std::sync::{self, Arc};

static IN_USE: sync::atomic::AtomicUsize = sync::atomic::AtomicUsize::new(0);

/// How many device managers of this process have started and not yet stopped.
///
/// ```
/// # use device_buddy::{backend::Host, runtime::*};
/// let cpu = DeviceManager::builder("cpu", Host::new()).start()?;
/// assert_eq!(devices_in_use(), 1);
/// cpu.stop_async().wait();
/// assert_eq!(devices_in_use(), 0);
/// # Ok::<(), RuntimeError>(())
/// ```
pub fn devices_in_use() -> usize {
    IN_USE.load(Relaxed)
}

/// Counts as a device in use until it is dropped.
struct InUse;

impl InUse {
    fn new() -> Self {
        IN_USE.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        IN_USE.fetch_sub(1, Relaxed);
    }
}

pub enum Job {
    Node(Arc<Flight>, u32),
    /// With how many more runners are to share it.
    Nodes(Arc<Batch>, usize),
    Task(Box<dyn FnOnce() + Send>),
    Quit,
}

/// Nodes that became ready together. Each runner that gets it takes a few at a time.
pub struct Batch {
    flight: Arc<Flight>,
    nodes: Vec<u32>,
    next: AtomicUsize,
}

impl Batch {
    /// Ever fewer, so that runners seldom meet here and still end together.
    fn take(&self, runners: usize) -> Option<&[u32]> {
        let left = self.nodes.len().saturating_sub(self.next.load(Relaxed));
        let count = (left / (8 * runners)).clamp(1, 32);
        self.nodes.get(self.next.fetch_add(count, Relaxed)..)?.chunks(count).next()
    }
}

pub struct Crew {
    runners: usize,
    waiters: usize,
    to_run: Queue<Job>,
    to_wait: Queue<Job>,
    /// Each thread has a pass.
    alive: Arc<Gate>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    is_dismissed: Mutex<bool>,
}

impl Crew {
    pub fn new(runners: usize, waiters: usize) -> Self {
        let (to_run, to_wait) = (Queue::new(), Queue::new());
        Self {
            runners,
            waiters,
            to_run,
            to_wait,
            alive: Arc::default(),
            threads: Mutex::default(),
            is_dismissed: Mutex::default(),
        }
    }

    pub fn run(&self, job: Job) {
        self.to_run.push(job);
    }

    pub fn run_all(&self, flight: &Arc<Flight>, nodes: Vec<u32>) {
        let takers = nodes.len().min(self.runners);
        let batch =
            Arc::new(Batch { flight: Arc::clone(flight), nodes, next: AtomicUsize::new(0) });
        self.run(Job::Nodes(batch, takers - 1));
    }

    pub fn has_idle_queue(&self) -> bool {
        self.to_run.is_empty()
    }

    pub fn on_waiter(&self, task: impl FnOnce() + Send + 'static) {
        self.to_wait.push(Job::Task(Box::new(task)));
    }

    /// After a failure, the threads that did start still have to be dismissed.
    pub(super) fn start(&self, place: &Arc<Place>) -> Result<(), RuntimeError> {
        let in_use = Arc::new(InUse::new());
        let runners = (0..self.runners).map(|index| ("runner", index, Some(index)));
        let waiters = (0..self.waiters).map(|index| ("waiter", index, None));
        let started = runners.chain(waiters).try_for_each(|(role, index, runner)| {
            let name = format!("{}-{role}-{index}", place.name.replace('\0', ""));
            // In this order, the count is down before anybody hears that the threads have ended.
            let (place, held) = (Arc::clone(place), (Arc::clone(&in_use), self.alive.enter()));
            let thread = spawn(name, move || {
                call(|| work(&place, runner));
                drop(held);
            });
            thread.map(|thread| self.threads.lock().push(thread))
        });
        started.map_err(RuntimeError::Thread)
    }

    /// The threads end once they have done what they were given, and `last_task`. Only the first call counts.
    pub(super) fn dismiss(&self, last_task: impl FnOnce() + Send + 'static) {
        if std::mem::replace(&mut *self.is_dismissed.lock(), true) || self.alive.is_empty() {
            return;
        }
        self.run(Job::Task(Box::new(last_task)));
        (0..self.runners).for_each(|_| self.to_run.push(Job::Quit));
        (0..self.waiters).for_each(|_| self.to_wait.push(Job::Quit));
    }

    pub(super) fn gone(&self) -> Pending<()> {
        self.alive.drain()
    }

    pub(super) fn join(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

fn work(place: &Place, runner: Option<usize>) {
    let queue = if runner.is_some() { &place.crew.to_run } else { &place.crew.to_wait };
    let runner = runner.unwrap_or(0);
    loop {
        // A job may be the last owner of what users gave, and dropping that may panic.
        match queue.pop() {
            Job::Node(flight, node) => contain_callback(move || flight.perform(&[node], runner)),
            Job::Nodes(batch, mut sharers) => contain_callback(move || {
                while let Some(nodes) = batch.take(place.crew.runners) {
                    // Only while a node is held is the crew sure to be there.
                    if let Some(others) = std::mem::take(&mut sharers).checked_sub(1) {
                        queue.push(Job::Nodes(Arc::clone(&batch), others));
                    }
                    batch.flight.perform(nodes, runner);
                }
            }),
            Job::Task(task) => contain_callback(task),
            Job::Quit => return,
        }
    }
}
