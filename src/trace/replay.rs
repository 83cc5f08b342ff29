//! Driving a real pool with a log.

use super::{
    Action, Event, Gaps, LogError, Verify,
    script::{Script, Step},
    verify::{LiveRanges, mark_for},
    writer::LogWriter,
};
use crate::{Error, Pool, Uninit, backend::Backend, pool::Marked};
use std::{
    fmt,
    io::{self, Write},
    time::{Duration, Instant},
};

/// Reading and replaying take turns, so that the clock sees only the pool and memory stays bounded.
const BATCH_STEPS: usize = 16 << 10;

/// Makes a log's allocations and frees on a pool, in order, from one thread.
#[must_use]
pub struct Replay<'a, B: Backend> {
    pool: &'a Pool<B>,
    verify: Verify,
    log: Option<Box<dyn Write + 'a>>,
}

/// What a replay measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How many there were. Each was also freed.
    pub allocations: u64,
    /// The most bytes that were requested and live at once.
    pub peak_live_bytes: usize,
    /// The most that the pool held from its backend.
    pub peak_reserved_bytes: usize,
    /// Calls during the replay that took or returned memory or addresses.
    pub backend_calls: u64,
    /// The time in allocations and frees, with any verifying and logging but without reading.
    pub elapsed: Duration,
    /// What the log left open.
    pub gaps: Gaps,
}

impl Report {
    /// Peak live over peak reserved bytes; 1 if nothing was reserved.
    pub fn efficiency(&self) -> f64 {
        match self.peak_reserved_bytes {
            0 => 1.0,
            reserved => self.peak_live_bytes as f64 / reserved as f64,
        }
    }

    /// The mean time of an allocation or a free.
    pub fn ns_per_op(&self) -> f64 {
        match self.allocations {
            0 => 0.0,
            allocations => self.elapsed.as_nanos() as f64 / (2 * allocations) as f64,
        }
    }
}

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The log is bad.
    #[error(transparent)]
    Read(#[from] LogError),
    /// The pool refused a call, or found corruption.
    #[error("line {line}: {error}")]
    #[non_exhaustive]
    Pool {
        /// The line that was being replayed.
        line: u64,
        /// The pool's answer.
        error: Error,
    },
    /// The pool handed out memory that was live.
    #[error("line {line}: the buffer at {address:#x} overlaps the live one at {other:#x}")]
    #[non_exhaustive]
    Overlap {
        /// The line of the allocation.
        line: u64,
        /// The new buffer.
        address: usize,
        /// The live one.
        other: usize,
    },
    /// A buffer's marks changed while it was live.
    #[error("line {line}: the buffer at {address:#x} was overwritten while it was live")]
    #[non_exhaustive]
    Overwritten {
        /// The line of the free.
        line: u64,
        /// The buffer.
        address: usize,
    },
    /// The log of this run could not be written.
    #[error("cannot write the log: {0}")]
    Write(#[from] io::Error),
}

impl<'a, B: Backend> Replay<'a, B> {
    /// A replay on `pool`, with no checks and no log.
    pub fn new(pool: &'a Pool<B>) -> Self {
        Self { pool, verify: Verify::Off, log: None }
    }

    /// Checks the pool along the way.
    pub fn verify(mut self, verify: Verify) -> Self {
        self.verify = verify;
        self
    }

    /// Writes this run as an RMM log, with the addresses that the pool chose.
    pub fn log(mut self, output: impl Write + 'a) -> Self {
        self.log = Some(Box::new(output));
        self
    }

    /// Replays `events`, and frees what they leave live. Resets the pool's peaks first.
    pub fn run(
        self,
        events: impl IntoIterator<Item = Result<Event, LogError>>,
    ) -> Result<Report, ReplayError> {
        let Self { pool, verify, log } = self;
        let log = log.map(LogWriter::new).transpose()?;
        let mut run = Run { pool, verify, log, slots: Vec::new(), ranges: LiveRanges::default() };
        let report = run.replay(events.into_iter().fuse());
        let flushed = run.log.as_mut().map_or(Ok(()), LogWriter::flush);
        report.and_then(|report| Ok(flushed.map(|()| report)?))
    }
}

impl<B: Backend> fmt::Debug for Replay<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("verify", &self.verify).finish_non_exhaustive()
    }
}

enum Held<B: Backend> {
    Plain(Uninit<u8, B>),
    Marked(Marked<B>),
}

struct Run<'a, B: Backend> {
    pool: &'a Pool<B>,
    verify: Verify,
    log: Option<LogWriter<'a>>,
    slots: Vec<Option<Held<B>>>,
    ranges: LiveRanges,
}

impl<B: Backend> Run<'_, B> {
    fn replay(
        &mut self,
        mut events: impl Iterator<Item = Result<Event, LogError>>,
    ) -> Result<Report, ReplayError> {
        self.pool.reset_peaks();
        let calls_before = self.pool.stats().backend_calls;
        let (mut script, mut steps) = (Script::default(), Vec::new());
        let (mut allocations, mut elapsed) = (0, Duration::ZERO);
        // The invariant walk is linear in the blocks, so it runs ever more rarely.
        let mut next_check = 0;

        let mut has_ended = false;
        while !has_ended {
            steps.clear();
            while steps.len() < BATCH_STEPS && !has_ended {
                match events.next() {
                    Some(event) => script.translate(event?, &mut steps)?,
                    None => {
                        script.finish(&mut steps);
                        has_ended = true;
                    }
                }
            }
            self.slots.resize_with(script.slots, || None);
            allocations += steps.iter().filter(|step| step.size.is_some()).count() as u64;

            let start = Instant::now();
            steps.iter().try_for_each(|&step| self.perform(step))?;
            elapsed += start.elapsed();

            if self.verify != Verify::Off && (has_ended || allocations >= next_check) {
                let line = steps.last().map_or(1, |step| step.line);
                self.pool.check().map_err(|found| at_line(line)(found.into()))?;
                next_check = allocations + script.slots as u64;
            }
        }

        let stats = self.pool.stats();
        Ok(Report {
            allocations,
            peak_live_bytes: stats.peak_requested_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            backend_calls: stats.backend_calls - calls_before,
            elapsed,
            gaps: script.gaps,
        })
    }

    #[inline]
    fn perform(&mut self, Step { line, slot, size }: Step) -> Result<(), ReplayError> {
        match size {
            Some(size) => self.slots[slot] = Some(self.allocate(line, size)?),
            None => {
                let held = self.slots[slot].take().expect("the script frees only live slots");
                self.free(line, held)?;
            }
        }
        Ok(())
    }

    fn allocate(&mut self, line: u64, size: usize) -> Result<Held<B>, ReplayError> {
        let buffer = self.pool.alloc_bytes(size);
        match (&mut self.log, &buffer) {
            (Some(log), Ok(buffer)) => log.write(Action::Allocate, pointer_of(buffer), size)?,
            (Some(log), Err(_)) => log.write(Action::AllocateFailure, 0, size)?,
            (None, _) => {}
        }
        let buffer = buffer.map_err(at_line(line))?;
        if self.verify == Verify::Off || size == 0 {
            return Ok(Held::Plain(buffer));
        }
        let address = buffer.address();
        let placed = self.ranges.insert(buffer.address_space(), address, size);
        placed.map_err(|other| ReplayError::Overlap { line, address, other })?;
        Ok(match self.verify {
            Verify::Contents => {
                Held::Marked(Marked::new(buffer, mark_for(line)).map_err(at_line(line))?)
            }
            _ => Held::Plain(buffer),
        })
    }

    fn free(&mut self, line: u64, held: Held<B>) -> Result<(), ReplayError> {
        let buffer = match held {
            Held::Plain(buffer) => buffer,
            Held::Marked(marked) => match marked.verify().map_err(at_line(line))? {
                (true, buffer) => buffer,
                (false, buffer) => {
                    return Err(ReplayError::Overwritten { line, address: buffer.address() });
                }
            },
        };
        if let Some(log) = &mut self.log {
            log.write(Action::Free, pointer_of(&buffer), buffer.len())?;
        }
        if self.verify != Verify::Off && !buffer.is_empty() {
            self.ranges.remove(buffer.address_space(), buffer.address());
            buffer.free().map_err(at_line(line))?;
        }
        Ok(())
    }
}

fn at_line(line: u64) -> impl Fn(Error) -> ReplayError {
    move |error| ReplayError::Pool { line, error }
}

/// Null for an empty buffer. Offsets repeat between chunks, so those get a tebibyte each.
fn pointer_of<B: Backend>(buffer: &Uninit<u8, B>) -> u64 {
    match buffer.len() {
        0 => 0,
        _ => ((buffer.address_space() as u64) << 40) + buffer.address() as u64,
    }
}
