//! Who has unfinished reads and writes on a piece of storage: the race detector's memory.

use std::collections::BTreeMap;
use std::ops::Range;

use super::range_map::RangeMap;
use super::timeline::{Clock, QueueId, Stamp, Timeline};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Read,
    Write,
}

impl Mode {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// One queue's reads, or its writes. Only the latest on each byte is kept: whatever is ordered
/// after that one is also ordered after those before it.
#[derive(Default)]
struct Lane {
    latest_tick: u64,
    accesses: RangeMap<(u64, &'static str)>,
}

/// An earlier access that nothing orders before a new one.
pub struct Conflict {
    pub range: Range<usize>,
    pub queue: QueueId,
    pub mode: Mode,
    pub call: &'static str,
}

#[derive(Default)]
pub struct History {
    lanes: BTreeMap<(QueueId, Mode), Lane>,
}

impl History {
    /// Looks for a race with a new access that comes after `clock`.
    pub fn conflict(
        &self,
        range: Range<usize>,
        new_mode: Mode,
        clock: &Clock,
        timeline: &Timeline,
    ) -> Option<Conflict> {
        self.lanes.iter().find_map(|(&(queue, mode), lane)| {
            let is_ordered = |tick| {
                let stamp = Stamp { queue, tick };
                clock.includes(stamp) || timeline.is_finished(stamp)
            };
            if (mode, new_mode) == (Mode::Read, Mode::Read) || is_ordered(lane.latest_tick) {
                return None;
            }
            let (range, &(_, call)) =
                lane.accesses.within(range.clone()).find(|(_, (tick, _))| !is_ordered(*tick))?;
            Some(Conflict { range, queue, mode, call })
        })
    }

    pub fn record(&mut self, range: Range<usize>, mode: Mode, stamp: Stamp, call: &'static str) {
        let lane = self.lanes.entry((stamp.queue, mode)).or_default();
        lane.latest_tick = stamp.tick;
        lane.accesses.assign(range, (stamp.tick, call));
    }

    pub fn forget_finished(&mut self, timeline: &Timeline) {
        self.lanes.retain(|&(queue, _), lane| {
            !timeline.is_finished(Stamp { queue, tick: lane.latest_tick })
        });
    }
}
