//! What follows a replay step by step, outside the timed part: the models, the holders and the timeline.

use super::{
    Refusal, Request, Timeline, holders::Holders, models::Models, replayer::Placement, step::Step,
};
use crate::{Error, Reason};

#[derive(Default)]
pub struct Followers<'a> {
    pub models: Models,
    pub timeline: Option<&'a mut Timeline>,
    /// They stay as they are from the refusal on.
    pub holders: Holders,
    pub refusal: Option<Refusal>,
    pub is_region_refused: bool,
    /// How many steps it has followed.
    steps: usize,
    /// The number of the step that the pool refused, until it is followed.
    refused: Option<(usize, Error)>,
}

impl Followers<'_> {
    /// The pool has refused the step that comes `ahead` steps after those followed so far.
    pub fn refuse(&mut self, ahead: usize, error: Error) {
        self.refused = Some((self.steps + ahead, error));
    }

    pub fn has_refused(&self) -> bool {
        self.refused.is_some() || self.refusal.is_some()
    }

    /// To the pool, what a replay's graph pools keep is live.
    fn count_graph_pools(&self, error: &mut Error) {
        let Error::OutOfMemory(report) = error else { return };
        report.graph_bytes = self.holders.graph_bytes().min(report.live_bytes);
        report.live_bytes -= report.graph_bytes;
        if report.reason == Reason::Full && report.graph_bytes >= report.requested {
            report.reason = Reason::Graphs;
        }
    }

    /// If there is a timeline, `placements` has one for each step that the pool has made.
    pub fn follow(&mut self, steps: &[Step], placements: &[Placement]) {
        for (index, step) in steps.iter().enumerate() {
            if let Some((_, mut error)) = self.refused.take_if(|(at, _)| *at == self.steps) {
                self.timeline.iter_mut().for_each(|timeline| timeline.refuse(step));
                self.count_graph_pools(&mut error);
                self.refusal = Some(Refusal {
                    request: Request::of(step),
                    is_region: self.is_region_refused,
                    error,
                });
            }
            self.steps += 1;
            self.models.perform(step);
            if self.refusal.is_none() {
                self.holders.follow(step);
            }
            if let Some(timeline) = &mut self.timeline {
                timeline.follow(step, placements.get(index).copied(), self.models.reserved());
            }
        }
    }
}
