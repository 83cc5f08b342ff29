//! Placing a step's buffers in as many regions as the largest chunk makes necessary.

use crate::plan::{Item, PlanError, Planner};
use std::time::Duration;

pub struct Layout {
    /// The region and the offset of each item.
    pub places: Vec<(usize, usize)>,
    pub heights: Vec<usize>,
    pub lower_bound: usize,
}

impl Layout {
    /// Each region takes the items that a plan for all the remaining ones puts below `most`. Only the first plan
    /// is searched for, so that planning takes no longer than it was given.
    pub fn new(items: &[(Item, usize)], most: usize, planner: &Planner) -> Result<Self, PlanError> {
        let mut layout =
            Self { places: vec![(0, 0); items.len()], heights: Vec::new(), lower_bound: 0 };
        let (mut left, mut planner) = (Vec::from_iter(0..items.len()), planner.clone());
        loop {
            let plan = planner.plan(&Vec::from_iter(left.iter().map(|&at| items[at].0)))?;
            let (mut offsets, mut height) = (plan.offsets().iter(), 0);
            left.retain(|&at| {
                let offset = *offsets.next().expect("each item has one");
                let is_left = offset > 0 && offset + items[at].1 > most;
                if !is_left {
                    layout.places[at] = (layout.heights.len(), offset);
                    height = height.max(offset + items[at].1);
                }
                is_left
            });
            layout.heights.push(height);
            layout.lower_bound = layout.lower_bound.max(plan.lower_bound());
            if left.is_empty() {
                return Ok(layout);
            }
            planner = planner.timeout(Duration::ZERO);
        }
    }
}
