//! Making a script's calls on the pool, and checking and logging them.

use super::{
    Action, ReplayError, Verify,
    script::Step,
    verify::{LiveRanges, mark_for},
    writer::LogWriter,
};
use crate::{Error, Pool, Steps, Uninit, backend::Backend, pool::Marked};
use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

enum Held<B: Backend> {
    Plain(Uninit<u8, B>),
    Marked(Marked<B>),
}

pub struct Performer<'a, B: Backend> {
    /// The pool's handle for each stream of the script.
    pub streams: Vec<Pool<B>>,
    /// If there is one, it serves every stream, from the first.
    pub plan: Option<Steps<B>>,
    verify: Verify,
    log: Option<LogWriter<'a>>,
    /// Each with its stream.
    slots: Vec<Option<(Held<B>, u16)>>,
    ranges: LiveRanges,
    /// The labels for the next allocations, if they are wanted.
    pub origins: VecDeque<Option<Arc<str>>>,
    /// After each step so far, if they are wanted: the address that it allocated, and the reserved bytes.
    pub placements: Option<Vec<(u64, usize)>>,
}

impl<'a, B: Backend> Performer<'a, B> {
    pub fn new(verify: Verify, log: Option<LogWriter<'a>>) -> Self {
        Self {
            streams: Vec::new(),
            plan: None,
            verify,
            log,
            slots: Vec::new(),
            ranges: LiveRanges::default(),
            origins: VecDeque::new(),
            placements: None,
        }
    }

    pub fn resize(&mut self, slots: usize) {
        self.slots.resize_with(slots, || None);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.log.as_mut().map_or(Ok(()), LogWriter::flush)
    }

    /// Returns the time that the steps took.
    pub fn perform(&mut self, steps: &[Step]) -> Result<Duration, ReplayError> {
        let start = Instant::now();
        for step in steps {
            match step.size {
                Some(size) => {
                    self.slots[step.slot] = Some((self.allocate(step, size)?, step.place.stream))
                }
                None => self.free(step)?,
            }
            if let Some(placements) = &mut self.placements {
                let address = match &self.slots[step.slot] {
                    Some((Held::Plain(buffer), _)) => pointer_of(buffer),
                    Some((Held::Marked(marked), _)) => pointer_of(&marked.buffer),
                    None => 0,
                };
                placements.push((address, self.streams[0].reserved_bytes()));
            }
        }
        Ok(start.elapsed())
    }

    fn allocate(&mut self, step: &Step, size: usize) -> Result<Held<B>, ReplayError> {
        let Step { line, place, .. } = *step;
        let user = &self.streams[usize::from(place.stream)];
        let pool = self.plan.as_ref().map_or(user, Steps::pool);
        let buffer = match self.origins.pop_front().flatten() {
            Some(origin) => pool.labelled(origin).alloc_bytes(size),
            None => pool.alloc_bytes(size),
        };
        match (&mut self.log, &buffer) {
            (Some(log), Ok(buffer)) => {
                log.write(place, Action::Allocate, pointer_of(buffer), size)?
            }
            (Some(log), Err(_)) => log.write(place, Action::AllocateFailure, 0, size)?,
            (None, _) => {}
        }
        let buffer = buffer.map_err(at_line(line))?;
        if self.plan.is_some() && place.stream != 0 {
            follow(user, pool).map_err(at_line(line))?;
        }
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

    fn free(&mut self, step: &Step) -> Result<(), ReplayError> {
        let Step { line, slot, place, .. } = *step;
        let (held, first_user) = self.slots[slot].take().expect("the script frees only live slots");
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
            log.write(place, Action::Free, pointer_of(&buffer), buffer.len())?;
        }
        if self.verify != Verify::Off && !buffer.is_empty() {
            self.ranges.remove(buffer.address_space(), buffer.address());
        }
        // To RMM, the stream of a free is one that may still use the memory.
        let home = if self.plan.is_some() { 0 } else { first_user };
        for user in [first_user, place.stream].into_iter().filter(|&user| user != home) {
            buffer.record_use(&self.streams[usize::from(user)]).map_err(at_line(line))?;
        }
        Ok(())
    }
}

/// Makes the stream of `user` follow that of `home`, and so the earlier owners of what that allocates.
fn follow<B: Backend>(user: &Pool<B>, home: &Pool<B>) -> Result<(), Error> {
    let backend = home.backend();
    Ok(backend
        .fence(home.home_stream())?
        .map_or(Ok(()), |end| backend.follow(user.home_stream(), &end))?)
}

pub fn at_line(line: u64) -> impl Fn(Error) -> ReplayError {
    move |mut error| {
        // Their call site is this file's, which tells the user nothing.
        if let Error::OutOfMemory(report) = &mut error {
            report.holders.clear();
        }
        ReplayError::Pool { line, error }
    }
}

/// Null for an empty buffer.
fn pointer_of<B: Backend>(buffer: &Uninit<u8, B>) -> u64 {
    match buffer.len() {
        0 => 0,
        _ => buffer.unique_address(),
    }
}
