//! A device's worker pool. Runners queue work on the device. Waiters wait for that work, and call
//! callbacks. One more thread admits the runs that the pool wakes, since any other may be waiting behind those. It
//! also ends runs at their deadlines.

use super::{
    admission::{AdmissionControl, Waker},
    deadlines::{Deadline, Deadlines, Expiring},
};
use crate::{
    runtime::{
        Pending, RuntimeError,
        error::catch_and_log_panic,
        signal::{WaitGroup, call},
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
use std::{
    iter,
    sync::{self, Arc, Weak},
};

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

/// A guard that counts one device in [`devices_in_use`] until it is dropped.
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

/// A run, as the runners see it.
pub trait Runnable: Send + Sync {
    /// Executes each portion of nodes in turn, on the runner with index `runner`.
    fn execute(self: Arc<Self>, portions: &mut dyn Iterator<Item = &[u32]>, runner: usize);
}

pub enum Job {
    Node(Arc<dyn Runnable>, u32),
    /// A batch, and how many more runners are to share it.
    Nodes(Arc<Batch>, usize),
    Task(Box<dyn FnOnce() + Send>),
    /// Serves the admission queue, whose first reservation has been woken by the pool.
    Admit,
    Quit,
}

/// Nodes that became ready together. Each runner that gets the batch takes a few at a time.
pub struct Batch {
    run: Arc<dyn Runnable>,
    nodes: Vec<u32>,
    next: AtomicUsize,
}

impl Batch {
    /// Takes the next few nodes. The portions shrink, so that runners seldom contend and still
    /// finish together.
    fn take(&self, runners: usize) -> Option<&[u32]> {
        let left = self.nodes.len().saturating_sub(self.next.load(Relaxed));
        let count = (left / (8 * runners)).clamp(1, 32);
        self.nodes.get(self.next.fetch_add(count, Relaxed)..)?.chunks(count).next()
    }
}

pub struct WorkerPool {
    pub runners: usize,
    waiters: usize,
    to_run: Queue<Job>,
    to_wait: Queue<Job>,
    to_admit: Arc<Queue<Job>>,
    pub deadlines: Deadlines,
    /// Each thread holds a guard until it exits.
    alive: Arc<WaitGroup>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    is_shut_down: Mutex<bool>,
}

impl WorkerPool {
    pub fn new(runners: usize, waiters: usize) -> Self {
        Self {
            runners,
            waiters,
            to_run: Queue::new(),
            to_wait: Queue::new(),
            to_admit: Arc::new(Queue::new()),
            deadlines: Deadlines::default(),
            alive: Arc::default(),
            threads: Mutex::default(),
            is_shut_down: Mutex::default(),
        }
    }

    pub fn run(&self, job: Job) {
        self.to_run.push(job);
    }

    pub fn run_all(&self, run: Arc<dyn Runnable>, nodes: Vec<u32>) {
        let runners = nodes.len().min(self.runners);
        let batch = Arc::new(Batch { run, nodes, next: AtomicUsize::new(0) });
        self.run(Job::Nodes(batch, runners - 1));
    }

    pub fn has_idle_queue(&self) -> bool {
        self.to_run.is_empty()
    }

    pub fn on_waiter(&self, task: impl FnOnce() + Send + 'static) {
        self.to_wait.push(Job::Task(Box::new(task)));
    }

    pub fn add_deadline(&self, deadline: Deadline, run: Weak<dyn Expiring>) {
        if self.deadlines.add(deadline, run) {
            self.to_admit.push(Job::Admit);
        }
    }

    /// The next job of `queue`. The admitter ends the runs that are due meanwhile.
    fn next_job(&self, queue: &Queue<Job>) -> Job {
        let is_admitter = std::ptr::eq(queue, &*self.to_admit);
        while let Some(next) = is_admitter.then(|| self.deadlines.expire_due()).flatten() {
            if let Some(job) = queue.pop_before(next) {
                return job;
            }
        }
        queue.pop()
    }

    /// Returns a function that has the admission queue served. It does not block.
    pub(super) fn admission_waker(&self) -> Waker {
        let to_admit = Arc::clone(&self.to_admit);
        Arc::new(move || to_admit.push(Job::Admit))
    }

    /// Starts the threads. After a failure, the caller must still shut down those that did start.
    pub fn start(
        self: &Arc<Self>,
        device: &str,
        admission: &Arc<AdmissionControl>,
    ) -> Result<(), RuntimeError> {
        let in_use = Arc::new(InUse::new());
        type QueueOf = fn(&WorkerPool) -> &Queue<Job>;
        let roles: [(_, _, QueueOf); 3] = [
            ("runner", self.runners, |it| &it.to_run),
            ("waiter", self.waiters, |it| &it.to_wait),
            // loom has no thread to spare, and its models have no request that waits in the pool.
            ("admitter", usize::from(!cfg!(loom)), |it| &it.to_admit),
        ];
        let mut threads = roles
            .into_iter()
            .flat_map(|(role, count, queue)| (0..count).map(move |index| (role, index, queue)));
        let started = threads.try_for_each(|(role, index, queue)| {
            let name = format!("{}-{role}-{index}", device.replace('\0', ""));
            // The tuple drops `in_use` first, so `devices_in_use` has fallen before `exited`
            // becomes ready.
            let held = (Arc::clone(&in_use), self.alive.enter());
            let (workers, admission) = (Arc::clone(self), Arc::clone(admission));
            let thread = spawn(name, move || {
                call(|| work(&workers, &admission, queue(&workers), index));
                drop(held);
            });
            thread.map(|thread| self.threads.lock().push(thread))
        });
        started.map_err(RuntimeError::Thread)
    }

    /// Makes the threads exit after their queued jobs and `last_task`. Only the first call has an
    /// effect.
    pub(super) fn shut_down(&self, last_task: impl FnOnce() + Send + 'static) {
        if std::mem::replace(&mut *self.is_shut_down.lock(), true) || self.alive.is_empty() {
            return;
        }
        self.run(Job::Task(Box::new(last_task)));
        (0..self.runners).for_each(|_| self.to_run.push(Job::Quit));
        (0..self.waiters).for_each(|_| self.to_wait.push(Job::Quit));
        self.to_admit.push(Job::Quit);
    }

    pub(super) fn exited(&self) -> Pending<()> {
        self.alive.drain()
    }

    pub fn join(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

/// Only runners get nodes, so only for them does the index `runner` matter.
fn work(workers: &WorkerPool, admission: &AdmissionControl, queue: &Queue<Job>, runner: usize) {
    loop {
        // A job may be the last owner of a user's value, whose drop may panic.
        match workers.next_job(queue) {
            Job::Node(run, node) => {
                catch_and_log_panic(move || run.execute(&mut iter::once(&[node][..]), runner))
            }
            Job::Nodes(batch, mut sharers) => catch_and_log_panic(move || {
                let mut portions = iter::from_fn(|| batch.take(workers.runners)).inspect(|_| {
                    // The batch is shared only after nodes are taken from it: they keep the run,
                    // and so the workers, from ending.
                    if let Some(others) = std::mem::take(&mut sharers).checked_sub(1) {
                        queue.push(Job::Nodes(Arc::clone(&batch), others));
                    }
                });
                Arc::clone(&batch.run).execute(&mut portions, runner);
            }),
            Job::Task(task) => catch_and_log_panic(task),
            Job::Admit => catch_and_log_panic(|| admission.serve_queue()),
            Job::Quit => return,
        }
    }
}
