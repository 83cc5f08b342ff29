//! Planning a whole trace as one step for each of its streams.

use super::{Event, LogError, ReplayError, perform::at_line, script::Script};
use crate::{
    Error, Pool, Steps,
    backend::Backend,
    plan::{PlanError, Planner},
    pool::Course,
};
use std::time::Duration;

/// For all streams together.
const PLANNING_TIME: Duration = Duration::from_secs(3);

/// What each stream of a trace will ask for.
pub struct Forecast {
    courses: Vec<Course>,
}

impl Forecast {
    /// Returns the events too, since they are needed again.
    pub fn read(
        events: impl Iterator<Item = Result<Event, LogError>>,
    ) -> Result<(Self, Vec<Event>), ReplayError> {
        let (mut script, mut kept, mut steps) = (Script::new(), Vec::new(), Vec::new());
        let (mut forecast, mut live) = (Self { courses: Vec::new() }, Vec::new());
        for event in events.map(Some).chain([None]) {
            match event.transpose()? {
                Some(event) if kept.len() == 2 * Planner::MAX_ITEMS => {
                    return Err(at_line(event.line)(PlanError::TooManyItems.into()));
                }
                Some(event) => {
                    script.translate(&event, &mut steps)?;
                    kept.push(event);
                }
                None => script.finish(&mut steps),
            }
            live.resize(script.slots, None);
            for step in steps.drain(..) {
                let stream = usize::from(step.place.stream);
                let streams = forecast.courses.len().max(stream + 1);
                forecast.courses.resize_with(streams, Course::default);
                if let Some(size) = step.size {
                    live[step.slot] =
                        forecast.courses[stream].allocate(size).map(|at| (stream, at));
                } else if let Some((home, index)) = live[step.slot].take() {
                    forecast.courses[home].free(index);
                }
            }
        }
        Ok((forecast, kept))
    }

    /// Plans the stream with this number, whose handle is `pool`.
    pub fn plan<B: Backend>(&mut self, stream: usize, pool: &Pool<B>) -> Result<Steps<B>, Error> {
        let share = PLANNING_TIME / self.courses.len().max(1) as u32;
        let course = self.courses.get_mut(stream).map(std::mem::take).unwrap_or_default();
        let mut steps = Steps::new(pool)?.planning_for(share);
        steps.follow(&course)?;
        Ok(steps)
    }
}
