//! The thread that returns a quiet pool's free pages.

use crate::{
    alloc::{PoolRef, admin},
    backend::Backend,
    error::Error,
};
use std::{
    process,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How often the thread looks at the pool within one idle time, and the least time between two looks.
const LOOKS: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// Ends the thread when it is dropped.
pub struct IdleTimer {
    thread: Option<JoinHandle<()>>,
    must_end: Arc<AtomicBool>,
    /// A forked child has no such thread.
    process: u32,
}

impl IdleTimer {
    pub fn start<B: Backend>(pool: PoolRef<B>, idle_time: Duration) -> Result<Self, Error> {
        let must_end = Arc::<AtomicBool>::default();
        let watch = {
            let must_end = Arc::clone(&must_end);
            move || watch(&pool, idle_time, &must_end)
        };
        let thread = thread::Builder::new().name("device-buddy-idle".into()).spawn(watch);
        let thread =
            thread.or(Err(Error::Config("the thread for `idle_time` cannot be started")))?;
        Ok(Self { thread: Some(thread), must_end, process: process::id() })
    }
}

fn watch<B: Backend>(pool: &PoolRef<B>, idle_time: Duration, must_end: &AtomicBool) {
    let (mut seen, mut quiet_since) = (admin::activity(pool), None);
    while !must_end.load(Relaxed) {
        let activity = admin::activity(pool);
        if std::mem::replace(&mut seen, activity) != activity || quiet_since.is_none() {
            quiet_since = Some((Instant::now(), false));
        } else if let Some((since, has_returned @ false)) = &mut quiet_since
            && since.elapsed() >= idle_time
        {
            // After a failure, or beside a stream that is still at work, it tries again at its next look.
            *has_returned = admin::return_idle_pages(pool) == Ok(true);
        }
        thread::park_timeout((idle_time / LOOKS).max(SHORTEST_PAUSE));
    }
}

impl Drop for IdleTimer {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.process != process::id() {
            return std::mem::forget(thread);
        }
        self.must_end.store(true, Relaxed);
        thread.thread().unpark();
        // A handler that the thread has called may drop the pool's last handle.
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}
