//! The events of one device, from a file that is read whole.

use super::{Event, Recorded, script::Script};

#[derive(Default)]
pub struct DeviceTrace {
    pub device: usize,
    /// What was live before the first entry, at line 0, and then the entries, from line 1.
    pub events: Vec<Event>,
    pub recorded: Recorded,
}

impl DeviceTrace {
    /// The least that any allocator needs for it.
    pub fn lower_bound(&self) -> u128 {
        let (mut script, mut steps) = (Script::new(), Vec::new());
        for event in &self.events {
            // A replay reports the fault.
            _ = script.translate(event.clone(), &mut steps);
            steps.clear();
        }
        script.finish(&mut steps);
        script.demand.peak_needed
    }
}
