//! A [`Pool`] with several stalled streams and several threads, against a model of happens-before.

pub mod clocked;
mod expect;
mod ops;
mod timeline;
pub mod worker;

use super::{
    input::{pick, split},
    settings::{self, Controls, Settings},
    spy::{Spy, Tracker},
};
use clocked::{Clocked, OWN_QUEUE, PAGE, Stream};
use device_buddy::{Error, Growth, Pool, Uninit};
use expect::Ask;
use ops::{Op, Release, SHARED_STREAMS, Step, THREADS};
use std::{collections::BTreeMap, ops::Range};
use worker::Worker;

type Handle = Pool<Spy<Clocked>>;

struct Live {
    buffer: Uninit<u8, Spy<Clocked>>,
    home: usize,
}

struct Thread {
    queue: usize,
    controls: Controls,
    /// Started when it is first needed. The model's own thread has none.
    worker: Option<Worker>,
}

struct Model {
    /// The `born` of the regions that were taken for growable buffers.
    growable_regions: Vec<u64>,
    /// The handles, by stream. One is always left, until the end.
    handles: BTreeMap<usize, Handle>,
    /// The live buffers, by address.
    live: BTreeMap<usize, Live>,
    threads: Vec<Thread>,
    backend: Clocked,
    tracker: Tracker,
    settings: Settings,
}

/// Who makes a call.
#[derive(Clone, Copy)]
struct Caller {
    thread: usize,
    stream: usize,
    is_last: bool,
}

pub fn run(growth: Growth, bytes: &[u8]) {
    let (mut fields, words) = split(bytes);
    let backend = Clocked::default();
    let spy = Spy::new(backend.clone());
    let tracker = spy.tracker.clone();
    let (builder, settings) = settings::decode(&mut fields, growth, spy);
    let (flags, last_stream) = (fields.byte(), fields.below(SHARED_STREAMS + 1));
    let [has_workers, hides_idle, ends_abruptly] = [0, 1, 2].map(|bit| flags >> bit & 1 == 1);

    backend.device().reports_idle = !hides_idle;
    (0..SHARED_STREAMS).for_each(|_| _ = backend.device().add_queue());
    let handles = BTreeMap::from([(0, builder.build().unwrap())]);
    let mut model = Model {
        growable_regions: Vec::new(),
        handles,
        live: BTreeMap::new(),
        threads: Vec::new(),
        backend,
        tracker,
        settings,
    };
    model.threads = (0..THREADS).map(|_| model.new_thread()).collect();
    OWN_QUEUE.set(model.threads[0].queue);

    for (count, word) in words.enumerate() {
        model.apply(Step::decode(word, has_workers));
        // This walks every bin of every stream heap, which is too slow for each step.
        if count % 8 == 7 {
            model.compare();
        }
    }
    model.compare();
    model.tracker.books().faults.clear();
    model.backend.device().is_capturing = false;
    if !ends_abruptly {
        model.reclaim_everything(last_stream);
    }
    model.finish();
}

impl Model {
    fn new_thread(&self) -> Thread {
        let queue = self.backend.device().add_queue();
        Thread { queue, controls: self.settings.controls, worker: None }
    }

    fn pool(&self) -> &Handle {
        self.handles.values().next().unwrap()
    }

    fn queue_of(&self, caller: Caller) -> usize {
        if caller.stream < SHARED_STREAMS {
            caller.stream
        } else {
            self.threads[caller.thread].queue
        }
    }

    /// Runs `work` on the caller's thread, with a handle for its stream.
    fn call<T: Send + 'static>(
        &mut self,
        caller: Caller,
        work: impl FnOnce(&Handle) -> T + Send + 'static,
    ) -> T {
        if !self.handles.contains_key(&caller.stream) {
            let stream = match caller.stream {
                SHARED_STREAMS => Stream::PerThread,
                queue => self.backend.device().stream(queue),
            };
            self.handles.insert(caller.stream, self.pool().on_stream(stream).unwrap());
        }
        let handle = self.handles[&caller.stream].clone();
        let work = move || work(&handle);
        if caller.thread == 0 {
            return work();
        }
        let thread = &mut self.threads[caller.thread];
        let worker = thread.worker.take().unwrap_or_else(|| Worker::start(thread.queue));
        if !caller.is_last {
            return thread.worker.insert(worker).run(work);
        }
        // Whichever destructor runs first, the job then has these settings.
        let (handle, controls) = (self.pool().clone(), self.settings.controls);
        worker.run(move || controls.apply(&handle));
        self.threads[caller.thread] = self.new_thread();
        worker.exit(work)
    }

    fn apply(&mut self, Step { op, thread, stream, is_last }: Step) {
        let caller = Caller { thread, stream, is_last };
        let host_waits = self.backend.device().host_waits;
        let may_block = matches!(
            op,
            Op::Alloc { .. }
                | Op::FillLimit { .. }
                | Op::Cycle(_)
                | Op::Reserve(_)
                | Op::Trim
                | Op::Growable { .. }
        );
        let queues = self.backend.device().timeline.queues().len();
        let live: Vec<_> = self.live.values().map(|live| bytes_of(&live.buffer)).collect();
        let returns = self.tracker.books().returned.len();
        match op {
            Op::Alloc { size, align } => _ = self.alloc(caller, size, align),
            Op::FillLimit { less } => {
                let room = self.ceiling() - self.pinned_bytes();
                self.alloc(caller, room.saturating_sub(less).max(1), 1);
            }
            Op::Cycle(size) => self.cycle(Caller { is_last: false, ..caller }, size),
            Op::Use { index, at_home } => self.launch(caller, index, at_home),
            Op::Free { index, how } => {
                if let Some(address) = pick(self.live.keys().copied(), index) {
                    self.free(caller, address, how);
                }
            }
            Op::Growable { lens, user } => {
                self.use_growable(Caller { is_last: false, ..caller }, lens, user);
            }
            Op::DropHandle if self.handles.len() > 1 => drop(self.handles.remove(&stream)),
            Op::DropHandle => {}
            Op::Reserve(size) => self.reserve(caller, size),
            Op::Trim => self.trim(caller),
            Op::FlushCache => self.call(caller, |pool| {
                assert_eq!(pool.thread_cached_bytes(), pool.flush_thread_cache());
                assert_eq!(pool.thread_cached_bytes(), 0);
            }),
            Op::SetControls(controls) => {
                self.threads[thread].controls = controls;
                self.call(caller, move |pool| controls.apply(pool));
            }
            Op::SetStalled { queue, is_stalled } => {
                self.backend.device().timeline.set_stalled(queue % queues, is_stalled);
            }
            Op::Advance { queue, steps } => {
                self.backend.device().timeline.advance(queue % queues, steps);
            }
            Op::CatchUp => {
                (0..queues)
                    .for_each(|queue| self.backend.device().timeline.advance(queue, u64::MAX));
            }
            Op::SetCapturing(is_capturing) => self.backend.device().is_capturing = is_capturing,
            Op::Fail { skip, count, error } => self.tracker.books().fail_calls(skip, count, error),
        }
        assert!(may_block || self.backend.device().host_waits == host_waits, "the host blocked");
        assert_eq!(self.backend.device().violations, [""; 0]);
        self.assert_none_returned(&live, returns);
        self.tracker.books().fired.clear();
    }

    fn ask(&self, caller: Caller, size: usize, align: usize) -> Ask {
        let controls = if caller.is_last {
            self.settings.controls
        } else {
            self.threads[caller.thread].controls
        };
        let bypasses = controls.bypasses(size);
        let is_alone = bypasses || size >= self.settings.huge_threshold;
        Ask { size, align, bypasses, is_alone, reserves: false }
    }

    /// Every new buffer is put to work at once. Returns its address.
    fn alloc(&mut self, caller: Caller, size: usize, align: usize) -> Option<usize> {
        let (ask, home) = (self.ask(caller, size, align), self.queue_of(caller));
        let before = self.before(ask);
        let outcome = self.call(caller, move |pool| pool.alloc_aligned::<u8>(size, align));
        self.judge(ask, &before, outcome.as_ref().err());
        let buffer = outcome.ok()?;
        let (address, bytes) = (buffer.address(), bytes_of(&buffer));
        assert_eq!(address % align, 0);
        let neighbour = self.live.range(..bytes.end).next_back();
        assert!(neighbour.is_none_or(|(_, live)| bytes_of(&live.buffer).end <= address));

        let racing = self.backend.device().timeline.racing(&bytes, Some(home));
        assert_eq!(racing, None, "{buffer:?} reached queue {home} too early");
        self.backend.device().timeline.launch(home, bytes);
        self.live.insert(address, Live { buffer, home });
        Some(address)
    }

    /// What is freed at home is reusable there at once, with no call of any kind.
    fn cycle(&mut self, caller: Caller, size: usize) {
        let Some(address) = self.alloc(caller, size, 1) else { return };
        self.free(caller, address, Release::Drop);
        // A small request finds a block of the large pool, and the reverse, only under pressure.
        let is_promised = !self.ask(caller, size, 1).is_alone
            && !self.settings.separates_small
            && !self.has_fenced_huge_block();
        let calls = |model: &Self| {
            let capture_queries = model.backend.device().capture_queries;
            model.tracker.books().calls + capture_queries
        };
        let calls_before = calls(self);
        self.alloc(caller, size, 1);
        assert!(!is_promised || calls(self) == calls_before, "reuse at home called the backend");
    }

    fn launch(&mut self, caller: Caller, index: usize, at_home: bool) {
        let Some(address) = pick(self.live.keys().copied(), index) else { return };
        let mut live = self.live.remove(&address).unwrap();
        let queue = if at_home { live.home } else { self.queue_of(caller) };
        self.backend.device().timeline.launch(queue, bytes_of(&live.buffer));
        if !at_home {
            live = self.call(caller, |pool| live.buffer.record_use(pool).map(|()| live)).unwrap();
        }
        self.live.insert(address, live);
    }

    /// The backend notes any page that goes back before the work on it has been seen to end.
    fn use_growable(&mut self, caller: Caller, lens: [usize; 3], user: usize) {
        let home = self.queue_of(caller);
        let calls = self.tracker.books().calls;
        let outcome = self.call(caller, |pool| pool.alloc_growable::<u8>(8 * PAGE));
        let births = Vec::from_iter(self.tracker.books().regions.values().map(|it| it.born));
        self.growable_regions.extend(births.into_iter().filter(|&born| born > calls));
        let Ok(mut buffer) = outcome else {
            return assert_ne!(self.tracker.books().fired, []);
        };
        for len in lens {
            // Every other shrink leaves spare pages, which another stream may still be using.
            let outcome = match len < buffer.len() && (len + user).is_multiple_of(2) {
                true => {
                    buffer.truncate(len);
                    buffer.shrink_to_fit()
                }
                false => buffer.resize(len),
            };
            match outcome {
                Ok(()) | Err(Error::OutOfMemory(_)) => {}
                Err(Error::Backend(error)) => assert!(self.tracker.books().fired.contains(&error)),
                Err(error) => panic!("{error}"),
            }
            let bytes = buffer.address()..buffer.address() + buffer.len();
            for queue in [home, user].into_iter().filter(|_| !bytes.is_empty()) {
                self.backend.device().timeline.launch(queue, bytes.clone());
            }
            let user = Caller { stream: user, ..caller };
            buffer = self.call(user, |pool| buffer.record_use(pool).map(|()| buffer)).unwrap();
        }
    }

    fn free(&mut self, caller: Caller, address: usize, how: Release) {
        let buffer = self.live.remove(&address).unwrap().buffer;
        // A raw block whose uses cannot be ordered is leaked, which the pool's own model covers.
        let may_fail = {
            let books = self.tracker.books();
            books.faults.iter().any(|(calls, _)| calls.end > books.calls + 1)
        };
        self.call(caller, move |pool| match how {
            Release::Call => assert_eq!(buffer.free(), Ok(())),
            Release::AsRaw if !may_fail => {
                // SAFETY: the address is that of a buffer which is given up here.
                assert_eq!(unsafe { pool.free_raw(buffer.into_raw()) }, Ok(()));
            }
            _ => drop(buffer),
        });
    }

    fn reserve(&mut self, caller: Caller, size: usize) {
        let ask = Ask { size, align: 1, bypasses: false, is_alone: false, reserves: true };
        let before = self.before(ask);
        let outcome = self.call(caller, move |pool| pool.reserve(size));
        self.judge(ask, &before, outcome.as_ref().err());
        assert!(outcome.is_err() || self.pool().stats().largest_free_block >= size);
    }

    fn trim(&mut self, caller: Caller) {
        let (reserved, queue) = (self.tracker.books().reserved, self.queue_of(caller));
        let outcome = self.call(caller, Handle::trim);
        self.judge_trim(reserved, queue, outcome);
    }

    /// With everything freed, wherever that was, `stream` gets all there is, and gives it all back.
    fn reclaim_everything(&mut self, stream: usize) {
        let step = |op| Step { op, thread: 0, stream, is_last: false };
        let free = || step(Op::Free { index: 0, how: Release::Drop });
        while !self.live.is_empty() {
            self.apply(free());
        }
        let whole = self.ceiling() / PAGE * PAGE;
        let size = whole.min(self.pool().backend().properties.max_chunk);
        if size > 0 {
            self.apply(step(Op::Alloc { size, align: 1 }));
            assert_eq!(self.live.len(), 1, "memory is stranded");
            self.apply(free());
        }
        self.apply(step(Op::Trim));
        self.compare();
        assert_eq!(self.tracker.books().regions.len(), 0);
    }

    /// The buffers outlive the handles, and the workers outlive both.
    fn finish(mut self) {
        self.handles.clear();
        self.live.clear();
        assert_eq!(self.backend.device().violations, [""; 0]);
        assert_eq!(self.backend.device().held_queues(), [0usize; 0], "a stream outlives the pool");
        let books = self.tracker.books();
        assert_eq!((books.drops, books.regions.len()), (1, 0));
        drop(books);
        self.threads.into_iter().filter_map(|it| it.worker).for_each(|worker| worker.exit(|| ()));
    }
}

fn bytes_of(buffer: &Uninit<u8, Spy<Clocked>>) -> Range<usize> {
    buffer.address()..buffer.address() + buffer.len()
}
