//! Planning a whole trace as one step.

use super::{Event, ReplayError, TraceError, perform::at_line, script::Script};
use crate::{
    Pool, Steps,
    backend::Backend,
    plan::{PlanError, Planner},
    pool::Course,
};
use std::time::Duration;

const PLANNING_TIME: Duration = Duration::from_secs(3);

/// What a trace will ask for, on all its streams.
pub struct Forecast {
    course: Course,
    /// Where the most bytes are live, which is what the region is sized for.
    peak_line: u64,
}

impl Forecast {
    /// Returns the events too, since they are needed again.
    pub fn read(
        events: impl Iterator<Item = Result<Event, TraceError>>,
    ) -> Result<(Self, Vec<Event>), ReplayError> {
        let (mut script, mut kept, mut steps) = (Script::new(), Vec::new(), Vec::new());
        let (mut course, mut live) = (Course::default(), Vec::new());
        let (mut allocations, mut peak, mut peak_line) = (0, 0, 1);
        for event in events.map(Some).chain([None]) {
            match event.transpose()? {
                Some(event) => {
                    script.translate(&event, &mut steps)?;
                    allocations += steps.iter().filter(|step| step.size.is_some()).count();
                    if allocations > Planner::MAX_ITEMS || kept.len() == 2 * Planner::MAX_ITEMS {
                        return Err(at_line(event.line)(PlanError::TooManyItems.into()));
                    }
                    if script.peak_live_bytes > peak {
                        (peak, peak_line) = (script.peak_live_bytes, event.line);
                    }
                    kept.push(event);
                }
                None => script.finish(&mut steps),
            }
            live.resize(script.slots, None);
            for step in steps.drain(..) {
                if let Some(size) = step.size {
                    live[step.slot] = course.allocate(size);
                } else if let Some(index) = live[step.slot].take() {
                    course.free(index);
                }
            }
        }
        Ok((Self { course, peak_line }, kept))
    }

    /// Plans it, and takes the region for the stream of `pool`.
    pub fn plan<B: Backend>(self, pool: &Pool<B>) -> Result<Steps<B>, ReplayError> {
        let planned = Steps::new(pool).and_then(|steps| {
            let mut steps = steps.planning_for(PLANNING_TIME);
            steps.follow(&self.course).map(|()| steps)
        });
        planned.map_err(at_line(self.peak_line))
    }
}
