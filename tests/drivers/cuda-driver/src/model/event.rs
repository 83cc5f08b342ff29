//! Events: named points on a stream.

use super::timeline::Clock;
use super::{Driver, next_serial};
use crate::status::{Code, Outcome, misuse, require};

/// Blocking synchronisation, no timing, and interprocess.
const EVENT_FLAGS: u32 = 0b111;

pub struct Event {
    pub device: usize,
    /// Empty until the first record, which makes a new event complete.
    clock: Clock,
}

impl Driver {
    pub fn create_event(&mut self, flags: u32) -> Outcome<usize> {
        let device = self.current_device()?;
        require!(flags & !EVENT_FLAGS == 0, "unknown flags {flags:#x}");
        let handle = next_serial();
        self.events.insert(handle, Event { device, clock: Clock::default() });
        Ok(handle)
    }

    pub fn destroy_event(&mut self, event: usize) -> Outcome {
        self.current_device()?;
        self.event(event)?;
        self.events.remove(&event);
        Ok(())
    }

    pub fn record_event(&mut self, event: usize, stream: usize) -> Outcome {
        let queue = self.queue(stream)?;
        let device = self.event(event)?.device;
        if device != self.timeline.device(queue) {
            let stream = self.timeline.describe(queue);
            let what = format!("an event of device {device} cannot be recorded on {stream}");
            return Err(misuse(Code::INVALID_HANDLE, what));
        }
        self.events.insert(event, Event { device, clock: self.timeline.mark(queue) });
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: usize, event: usize, flags: u32) -> Outcome {
        let queue = self.queue(stream)?;
        require!(flags == 0, "flags {flags:#x} are not valid outside a capture");
        let clock = self.event(event)?.clock.clone();
        self.timeline.wait(queue, &clock);
        Ok(())
    }

    /// Needs no current context, and cudarc binds none.
    pub fn query_event(&self, event: usize) -> Outcome {
        match self.timeline.unfinished(&self.event(event)?.clock) {
            Some(_) => Err(Code::NOT_READY.into()),
            None => Ok(()),
        }
    }

    pub fn synchronize_event(&mut self, event: usize) -> Outcome {
        self.current_device()?;
        self.block_until(&self.event(event)?.clock.clone());
        Ok(())
    }

    fn event(&self, event: usize) -> Outcome<&Event> {
        let unknown = || misuse(Code::INVALID_HANDLE, format!("{event:#x} is not a live event"));
        self.events.get(&event).ok_or_else(unknown)
    }
}
