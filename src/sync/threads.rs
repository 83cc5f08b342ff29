//! The runtime's threads, and the queues that feed them.

pub(crate) use super::chosen::atomic;
#[cfg(loom)]
pub(crate) use loom::thread::JoinHandle;
#[cfg(not(loom))]
pub(crate) use std::thread::JoinHandle;

pub(crate) fn spawn(
    name: String,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    // loom's own stacks are too small for a pool.
    #[cfg(loom)]
    let builder = loom::thread::Builder::new().stack_size(32 << 10);
    #[cfg(not(loom))]
    let builder = std::thread::Builder::new();
    builder.name(name).spawn(work)
}

/// First in, first out, with any number of threads at either end.
#[cfg(not(loom))]
pub(crate) struct Queue<T>(crossbeam_channel::Sender<T>, crossbeam_channel::Receiver<T>);

#[cfg(not(loom))]
impl<T> Queue<T> {
    pub fn new() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Self(sender, receiver)
    }

    pub fn push(&self, item: T) {
        self.0.send(item).expect("a queue has both ends");
    }

    pub fn pop(&self) -> T {
        self.1.recv().expect("a queue has both ends")
    }

    pub fn pop_before(&self, deadline: std::time::Instant) -> Option<T> {
        self.1.recv_deadline(deadline).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.1.is_empty()
    }
}

/// loom cannot see into a channel.
#[cfg(loom)]
pub(crate) struct Queue<T>(super::Mutex<std::collections::VecDeque<T>>, super::Condvar);

#[cfg(loom)]
impl<T> Queue<T> {
    pub fn new() -> Self {
        Self(Default::default(), Default::default())
    }

    pub fn push(&self, item: T) {
        self.0.lock().push_back(item);
        self.1.notify_all();
    }

    pub fn pop(&self) -> T {
        let mut items = self.0.lock();
        loop {
            match items.pop_front() {
                Some(item) => return item,
                None => items = self.1.wait(items, None),
            }
        }
    }

    /// loom has no clock.
    pub fn pop_before(&self, _: std::time::Instant) -> Option<T> {
        Some(self.pop())
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// For data whose writers and readers something else has ordered, so loom need not see it. A panic
/// does not poison it.
#[derive(Default)]
pub(crate) struct RwLock<T>(std::sync::RwLock<T>);

impl<T> RwLock<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn read(&self) -> std::sync::RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn write(&self) -> std::sync::RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
