//! The observer that keeps or writes a pool's events.

use super::{Allocated, Entry, Happening, History, Segment, log, whole_file::write_whole};
use crate::{
    PoolBuilder,
    backend::Backend,
    pool::{Observer, PoolEvent},
    sync::Mutex,
    trace::snapshot::write_snapshot,
};
use std::{
    backtrace::Backtrace,
    fmt,
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::UNIX_EPOCH,
};

/// Records one pool's allocations and frees, each with its label, call site, thread and stream.
///
/// ```
/// use device_buddy::{Pool, backend::Sim, trace::Recorder};
///
/// let recorder = Recorder::ring(100_000);
/// let pool = Pool::builder(Sim::new()).record(&recorder).build()?;
/// let _weights = pool.labelled("weights").alloc_bytes(1 << 30)?;
/// let mut snapshot = Vec::new();
/// recorder.write_snapshot(&mut snapshot)?; // for https://pytorch.org/memory_viz
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Clones are the same recorder. A pool that has none pays nothing.
#[derive(Clone)]
pub struct Recorder(pub(super) Arc<Tape>);

pub(super) struct Tape {
    takes_backtraces: AtomicBool,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    history: History,
    file: Option<BufWriter<File>>,
    /// The first failure to write, which ends the file.
    failure: Option<io::Error>,
    dump_on_failure: Option<PathBuf>,
    pub dump_on_close: Option<PathBuf>,
    /// For a pool that may never be dropped, in a program that knows nothing of the recorder.
    pub flushes_each_row: bool,
}

impl Recorder {
    /// Keeps the last `events` events in memory, besides what is live.
    pub fn ring(events: usize) -> Self {
        let state = State {
            history: History { capacity: events, ..History::default() },
            ..State::default()
        };
        Self(Arc::new(Tape { takes_backtraces: false.into(), state: Mutex::new(state) }))
    }

    /// Writes every event to a new file, as an RMM log, and keeps none.
    pub fn to_file(path: impl AsRef<Path>) -> io::Result<Self> {
        let (mut file, recorder) = (BufWriter::new(File::create(path)?), Self::ring(0));
        log::write_header(&mut file)?;
        file.flush()?;
        recorder.0.state.lock().file = Some(file);
        Ok(recorder)
    }

    /// Also takes a backtrace of each allocation, which is slow.
    #[must_use]
    pub fn with_backtraces(self) -> Self {
        self.0.takes_backtraces.store(true, Relaxed);
        self
    }

    /// [Saves](Self::save) the recording each time that a request runs out of memory.
    #[must_use]
    pub fn dump_on_out_of_memory(self, path: impl Into<PathBuf>) -> Self {
        self.0.state.lock().dump_on_failure = Some(path.into());
        self
    }

    /// Writes the ring as an RMM log, after an allocation for each buffer that was live before it.
    /// The pool's allocations wait meanwhile, so `output` must not use the pool.
    pub fn write_log(&self, output: impl Write) -> io::Result<()> {
        log::write_history(&self.0.state.lock().history, output)
    }

    /// Writes the ring and the present state as a PyTorch snapshot; otherwise as
    /// [`write_log`](Self::write_log).
    pub fn write_snapshot(&self, output: impl Write) -> io::Result<()> {
        write_snapshot(&self.0.state.lock().history, output)
    }

    /// Writes a log if `path` ends in `.csv`, and otherwise a snapshot. The file appears whole.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.0.state.lock().save(path.as_ref())
    }

    /// Writes out what is buffered for the file. Gives the first error that writing or dumping has met.
    pub fn flush(&self) -> io::Result<()> {
        let mut state = self.0.state.lock();
        state.write(|file| file.flush());
        state.failure.take().map_or(Ok(()), Err)
    }
}

pub(super) fn is_log(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("csv"))
}

impl State {
    fn save(&self, path: &Path) -> io::Result<()> {
        let write = if is_log(path) { log::write_history } else { write_snapshot };
        write_whole(path, |file| write(&self.history, file))
    }

    fn write(&mut self, work: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(work) {
            self.file = None;
            self.fail(error);
        }
    }

    fn dump(&mut self, path: Option<PathBuf>) {
        self.write(|file| file.flush());
        if let Some(Err(error)) = path.map(|path| self.save(&path)) {
            self.fail(error);
        }
    }

    /// Whoever asked by the environment has no `flush` to learn of it from.
    fn fail(&mut self, error: io::Error) {
        if self.failure.is_none() {
            _ = writeln!(io::stderr(), "device-buddy: cannot write the recording: {error}");
            self.failure = Some(error);
        }
    }

    fn add(&mut self, happening: Happening) {
        let entry = Entry {
            time: UNIX_EPOCH.elapsed().unwrap_or_default(),
            thread: this_thread(),
            happening,
        };
        let flushes = self.flushes_each_row;
        self.write(|file| {
            log::write_entry(file, &entry)
                .and_then(|()| if flushes { file.flush() } else { Ok(()) })
        });
        self.history.push(entry);
    }
}

/// From 1, and readable while the thread ends.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

impl Observer for Tape {
    fn observe(&self, event: PoolEvent<'_>) {
        let is_traced =
            matches!(event, PoolEvent::Allocated { .. }) && self.takes_backtraces.load(Relaxed);
        let backtrace = is_traced.then(Backtrace::force_capture);
        let state = &mut *self.state.lock();
        match event {
            PoolEvent::Allocated { address, size, stream, label, site } => {
                let label = Mutex::new(label.cloned());
                state.add(Happening::Allocate(Arc::new(Allocated {
                    address,
                    size,
                    stream,
                    label,
                    site,
                    backtrace,
                })));
            }
            PoolEvent::Labelled { address, label } => {
                state
                    .history
                    .now
                    .live
                    .get(&address)
                    .inspect(|it| *it.label.lock() = Some(Arc::clone(label)));
            }
            PoolEvent::Freed { address } => {
                if let Some(block) = state.history.now.live.get(&address) {
                    state.add(Happening::Free(Arc::clone(block)));
                }
            }
            PoolEvent::Refused { size, device_free } => {
                state.add(Happening::Failure { size, device_free: device_free.unwrap_or(0) });
                state.dump(state.dump_on_failure.clone());
            }
            PoolEvent::Took { address, size, is_range } => {
                state.add(Happening::Take(Segment { address, size, is_range }))
            }
            PoolEvent::Returned { address, size, is_range } => {
                state.add(Happening::Return(Segment { address, size, is_range }))
            }
            PoolEvent::Closed => state.dump(state.dump_on_close.clone()),
        }
    }
}

impl<B: Backend> PoolBuilder<B> {
    /// Sends the pool's events to `recorder`. Without one, `DEVICE_BUDDY_RECORD` in the environment
    /// can name a file for them.
    pub fn record(self, recorder: &Recorder) -> Self {
        self.observer(Arc::clone(&recorder.0) as _)
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder")
            .field("events", &self.0.state.lock().history.ring.len())
            .finish_non_exhaustive()
    }
}
