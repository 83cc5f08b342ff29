//! Driving a real pool with a log.

use super::{
    Action, Event, ReplayError, Report, Timeline, TraceError, Verify,
    crew::Crew,
    models::Models,
    perform::{Performer, at_line},
    planned::Forecast,
    script::{Script, Step},
    writer::LogWriter,
};
use crate::{
    Error, Pool,
    backend::{Backend, BackendError},
    sync::Mutex,
};
use std::{
    fmt,
    io::Write,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// Reading and replaying take turns, so that the clock sees only the pool and memory stays bounded.
const BATCH_STEPS: usize = 16 << 10;

type NewStream<'a, B> = Box<dyn FnMut() -> Result<<B as Backend>::Stream, BackendError> + 'a>;

/// Makes a log's allocations and frees on a pool, in order.
///
/// Each of the log's threads gets a real one, and they take turns. The first is the caller's.
#[must_use]
pub struct Replay<'a, B: Backend> {
    pool: &'a Pool<B>,
    verify: Verify,
    log: Option<Box<dyn Write + Send + 'a>>,
    new_stream: Option<NewStream<'a, B>>,
    models: Models,
    timeline: Option<&'a mut Timeline>,
    is_planned: bool,
}

impl<'a, B: Backend> Replay<'a, B> {
    /// A replay on `pool`, with no checks and no log.
    pub fn new(pool: &'a Pool<B>) -> Self {
        Self {
            pool,
            verify: Verify::Off,
            log: None,
            new_stream: None,
            models: Models::default(),
            timeline: None,
            is_planned: false,
        }
    }

    /// Checks the pool along the way.
    pub fn verify(mut self, verify: Verify) -> Self {
        self.verify = verify;
        self
    }

    /// Writes this run as an RMM log, with the addresses that the pool chose.
    pub fn log(mut self, output: impl Write + Send + 'a) -> Self {
        self.log = Some(Box::new(output));
        self
    }

    /// Gives each of the log's streams one from `new_stream`, apart from the default stream, which
    /// is the pool's. Without this, all rows go to the pool's stream.
    pub fn streams(
        mut self,
        new_stream: impl FnMut() -> Result<B::Stream, BackendError> + 'a,
    ) -> Self {
        self.new_stream = Some(Box::new(new_stream));
        self
    }

    /// Also runs the log through a model of each [`Policy`](super::Policy), under the pool's limit.
    pub fn compare(mut self) -> Self {
        self.models = Models::all(self.pool.limit());
        self
    }

    /// Notes the run in `timeline`, as far as it gets, for a page.
    pub fn timeline(mut self, timeline: &'a mut Timeline) -> Self {
        self.timeline = Some(timeline);
        self
    }

    /// Reads the whole log first, and serves it as one [planned step](crate::Steps).
    ///
    /// All its streams share the region, so they wait for each other on the device.
    /// The log is held in memory, and may have [`MAX_ITEMS`](crate::plan::Planner::MAX_ITEMS)
    /// allocations in twice as many rows.
    pub fn planned(mut self) -> Self {
        self.is_planned = true;
        self
    }

    /// Replays `events`, and frees what they leave live. Resets the pool's peaks first.
    pub fn run(
        mut self,
        events: impl IntoIterator<Item = Result<Event, TraceError>>,
    ) -> Result<Report, ReplayError> {
        let (mut events, mut kept) = (events.into_iter().fuse(), Vec::new());
        let mut forecast = None;
        if self.is_planned {
            let read;
            (read, kept) = Forecast::read(&mut events)?;
            forecast = Some(read);
        }
        let events = kept.into_iter().map(Ok).chain(events);
        let log = self.log.take().map(LogWriter::new).transpose()?;
        let performer = Mutex::new(Performer::new(self.verify, log));
        if let Some(timeline) = &mut self.timeline {
            let models = self.models.results().into_iter().map(|it| it.policy.name());
            timeline.start(&Vec::from_iter(["device-buddy"].into_iter().chain(models)));
            performer.lock().placements = Some(Vec::new());
        }
        let report =
            thread::scope(|scope| self.replay(events, forecast, &performer, &mut Crew::new(scope)));
        let flushed = performer.lock().flush();
        report.and_then(|report| Ok(flushed.map(|()| report)?))
    }

    fn replay<'env>(
        &mut self,
        mut events: impl Iterator<Item = Result<Event, TraceError>>,
        forecast: Option<Forecast>,
        performer: &'env Mutex<Performer<'a, B>>,
        crew: &mut Crew<'_, 'env>,
    ) -> Result<Report, ReplayError> {
        self.pool.reset_peaks();
        let calls_before = self.pool.stats().backend_calls;
        let start = Instant::now();
        let plan = forecast.map(|forecast| forecast.plan(self.pool)).transpose()?;
        let planning =
            plan.as_ref().filter(|it| it.stats().region_bytes > 0).map(|_| start.elapsed());
        performer.lock().plan = plan;
        let (mut script, mut allocations, mut elapsed) = (Script::new(), 0, Duration::ZERO);
        // The invariant walk is linear in the blocks, so it runs ever more rarely.
        let mut next_check = 0;

        let mut has_ended = false;
        while !has_ended {
            let (mut steps, mut origins) = (Vec::new(), Vec::new());
            while steps.len() < BATCH_STEPS && !has_ended {
                match events.next() {
                    Some(event) => {
                        let event = event?;
                        script.translate(&event, &mut steps)?;
                        let allocates =
                            matches!(event.action, Action::Allocate | Action::Reallocate);
                        origins.extend(allocates.then_some(event.origin));
                    }
                    None => {
                        script.finish(&mut steps);
                        has_ended = true;
                    }
                }
            }
            let line = steps.last().map_or(1, |step| step.line);
            self.make_room(script.slots, &steps, &mut performer.lock())?;
            allocations += origins.len() as u64;
            if self.pool.is_recorded() {
                performer.lock().origins = origins.iter().cloned().collect();
            }

            let outcome =
                steps.chunk_by(|a, b| a.place.thread == b.place.thread).try_for_each(|turn| {
                    let (first, turn) = (turn[0], turn.to_vec());
                    let work = move || performer.lock().perform(&turn);
                    let taken = crew.turn(first.place.thread.into(), work);
                    elapsed += taken
                        .map_err(|error| ReplayError::Thread { line: first.line, error })??;
                    Ok::<_, ReplayError>(())
                });
            self.follow(&steps, &origins, &mut performer.lock());
            outcome?;

            if self.verify != Verify::Off && (has_ended || allocations >= next_check) {
                self.pool.check().map_err(|found| at_line(line)(found.into()))?;
                next_check = allocations + script.slots as u64;
            }
        }

        let stats = self.pool.stats();
        Ok(Report {
            allocations,
            // All of it has been live, so it fits.
            peak_live_bytes: script.peak_live_bytes as usize,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            backend_calls: stats.backend_calls - calls_before,
            elapsed,
            planning,
            gaps: script.gaps,
            models: self.models.results(),
        })
    }

    /// Takes the models and the timeline through the steps that the pool has made.
    fn follow(
        &mut self,
        steps: &[Step],
        origins: &[Option<Arc<str>>],
        performer: &mut Performer<'_, B>,
    ) {
        let Some((timeline, placements)) =
            self.timeline.as_mut().zip(performer.placements.as_mut())
        else {
            return steps.iter().for_each(|step| self.models.perform(step));
        };
        let (mut origins, mut reserved) = (origins.iter(), Vec::new());
        for (step, (address, ours)) in steps.iter().zip(placements.drain(..)) {
            self.models.perform(step);
            reserved.clear();
            reserved.extend([Some(ours)].into_iter().chain(self.models.reserved()));
            match step.size {
                Some(size) => timeline.allocate(
                    step.slot,
                    address,
                    size,
                    origins.next().and_then(Option::as_ref),
                    &reserved,
                ),
                None => timeline.free(step.slot, &reserved),
            }
        }
    }

    fn make_room(
        &mut self,
        slots: usize,
        steps: &[Step],
        performer: &mut Performer<'_, B>,
    ) -> Result<(), ReplayError> {
        performer.resize(slots);
        for step in steps {
            // Streams are numbered as they first appear.
            while usize::from(step.place.stream) >= performer.streams.len() {
                let handle = self.new_handle(performer.streams.len());
                performer.streams.push(handle.map_err(at_line(step.line))?);
            }
        }
        Ok(())
    }

    fn new_handle(&mut self, stream: usize) -> Result<Pool<B>, Error> {
        match &mut self.new_stream {
            Some(new_stream) if stream > 0 => self.pool.on_stream(new_stream()?),
            _ => Ok(self.pool.clone()),
        }
    }
}

impl<B: Backend> fmt::Debug for Replay<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("verify", &self.verify).finish_non_exhaustive()
    }
}
