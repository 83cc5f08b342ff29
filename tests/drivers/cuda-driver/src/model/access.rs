//! Turns addresses into storage, and checks each access as it is queued.

use std::ops::Range;

use super::history::Mode;
use super::storage::{Piece, Storage};
use super::timeline::{Action, Clock, QueueId};
use super::{Driver, MAX_DEVICES, next_serial};
use crate::os::DeviceAddresses;
use crate::status::{Code, Outcome, misuse, require};

pub enum Origin {
    Allocation {
        _addresses: DeviceAddresses,
    },
    Pinned,
    /// `granted` holds the strongest mode that each device may use.
    Mapping {
        handle: usize,
        granted: [Option<Mode>; MAX_DEVICES],
    },
}

/// A range of addresses with memory behind it.
pub struct Region {
    pub origin: Origin,
    pub serial: usize,
    pub device: usize,
    pub len: usize,
    pub storage: Storage,
    /// Work that came through these addresses, as opposed to an alias of the same storage.
    uses: Clock,
}

impl Region {
    pub fn new(origin: Origin, device: usize, len: usize, storage: Storage) -> Self {
        Self { origin, serial: next_serial(), device, len, storage, uses: Clock::default() }
    }

    fn permits(&self, agent: Agent, mode: Mode) -> bool {
        let permits_device = |device: usize| match &self.origin {
            Origin::Allocation { .. } => device == self.device,
            Origin::Pinned => true,
            Origin::Mapping { granted, .. } => granted[device] >= Some(mode),
        };
        match agent {
            Agent::Kernel(device) => permits_device(device),
            Agent::Copy(device) => permits_device(device) || permits_device(self.device),
        }
    }
}

/// What makes an access, and on which device. Copies may cross devices; kernels and fills cannot.
#[derive(Clone, Copy)]
pub enum Agent {
    Copy(usize),
    Kernel(usize),
}

pub fn span(start: usize, len: usize) -> Outcome<Range<usize>> {
    require!(start.checked_add(len).is_some(), "{len} bytes at {start:#x} wrap around");
    Ok(start..start + len)
}

impl Driver {
    pub(super) fn region_at(&self, address: usize) -> Option<(usize, &Region)> {
        let (&base, region) = self.regions.range(..=address).next_back()?;
        (address - base < region.len).then_some((base, region))
    }

    pub(super) fn resolve(
        &self,
        start: usize,
        len: usize,
        agent: Agent,
        mode: Mode,
    ) -> Outcome<Vec<Piece>> {
        let end = span(start, len)?.end;
        let (Agent::Copy(device) | Agent::Kernel(device)) = agent;
        let refuse = |why: String| {
            let what = format!("{} of {start:#x}..{end:#x} {why}", mode.noun());
            Err(misuse(Code::INVALID_VALUE, what))
        };
        let mut pieces = Vec::new();
        let mut at = start;
        while at < end {
            let Some((base, region)) = self.region_at(at) else {
                return refuse(format!("reaches unmapped address {at:#x}"));
            };
            let stop = end.min(base + region.len);
            let is_mapping = matches!(region.origin, Origin::Mapping { .. });
            if !is_mapping && (at..stop) != (start..end) {
                return refuse(format!(
                    "leaves the allocation of {} bytes at {base:#x}",
                    region.len
                ));
            }
            if !region.permits(agent, mode) {
                return refuse(if is_mapping {
                    format!("was not granted to device {device} by cuMemSetAccess")
                } else {
                    format!("by device {device} is in the memory of device {}", region.device)
                });
            }
            let range = at - base..stop - base;
            pieces.push(Piece { base, storage: region.storage.clone(), range });
            at = stop;
        }
        Ok(pieces)
    }

    /// Queues an operation, and reports the first race that it takes part in.
    pub(super) fn enqueue(
        &mut self,
        queue: QueueId,
        reads: &[Piece],
        writes: &[Piece],
        action: Option<Action>,
    ) {
        let reads = reads.iter().map(|piece| (piece, Mode::Read));
        let accesses = reads.chain(writes.iter().map(|piece| (piece, Mode::Write)));
        let clock = self.timeline.mark(queue);
        let race = accesses.clone().find_map(|(piece, mode)| self.race(queue, &clock, piece, mode));
        if let Some(race) = race {
            self.report(&race);
        }
        let stamp = self.timeline.submit(queue, action);
        for (piece, mode) in accesses {
            let history = &mut piece.storage.lock().history;
            history.forget_finished(&self.timeline);
            history.record(piece.range.clone(), mode, stamp, self.call);
            if let Some(region) = self.regions.get_mut(&piece.base) {
                region.uses.include(stamp);
            }
        }
    }

    fn race(&self, queue: QueueId, clock: &Clock, piece: &Piece, mode: Mode) -> Option<String> {
        let history = &piece.storage.lock().history;
        let earlier = history.conflict(piece.range.clone(), mode, clock, &self.timeline)?;
        Some(format!(
            "race on {:#x}..{:#x}: this {} on {} is not ordered after the {} by {} on {}",
            piece.base + earlier.range.start,
            piece.base + earlier.range.end,
            mode.noun(),
            self.timeline.describe(queue),
            earlier.mode.noun(),
            earlier.call,
            self.timeline.describe(earlier.queue),
        ))
    }

    /// Reports it if the region at `base`, which is about to be taken away, is still in use.
    pub(super) fn check_idle(&mut self, base: usize) {
        let region = &self.regions[&base];
        if let Some(queue) = self.timeline.unfinished(&region.uses) {
            let (end, stream) = (base + region.len, self.timeline.describe(queue));
            self.report(&format!("{base:#x}..{end:#x} still has pending work on {stream}"));
        }
    }

    /// Drops the region at `base`, and gives back the memory that only it was holding.
    pub(super) fn remove_region(&mut self, base: usize) {
        let region = self.regions.remove(&base).expect("the caller found this region");
        match region.origin {
            Origin::Allocation { .. } => self.devices.list[region.device].used -= region.len,
            Origin::Pinned => self.pinned_bytes -= region.len,
            Origin::Mapping { handle, .. } => self.drop_physical_reference(handle),
        }
    }
}
