//! Finds what was created and never given back.

use super::access::Origin;
use super::{Driver, next_serial};

#[derive(Default)]
pub struct Leaks {
    /// Objects that were still alive when their context was destroyed.
    swept: Vec<String>,
    /// Objects with a lower serial have been reported already.
    reported_below: usize,
}

struct Live {
    serial: usize,
    /// The device whose context takes this object with it, if any does.
    context: Option<usize>,
    description: String,
}

impl Driver {
    /// Everything alive or swept up that has not been reported yet. Live objects stay usable.
    pub fn take_leaks(&mut self) -> Vec<String> {
        let mut leaks = std::mem::take(&mut self.leaks.swept);
        leaks.extend(self.unreported().map(|object| object.description));
        self.leaks.reported_below = next_serial();
        leaks
    }

    /// Whether anything is alive that has not been reported.
    pub fn has_live_objects(&self) -> bool {
        self.unreported().next().is_some()
    }

    /// Cleans up as a real driver does at the last release, but remembers what it found.
    pub(super) fn destroy_context_resources(&mut self, device: usize) {
        let owned = self.unreported().filter(|object| object.context == Some(device));
        let mut swept: Vec<_> = owned.map(|object| object.description).collect();
        self.leaks.swept.append(&mut swept);

        let owned = self.regions.iter().filter(|(_, region)| {
            region.device == device && !matches!(region.origin, Origin::Mapping { .. })
        });
        for base in owned.map(|(&base, _)| base).collect::<Vec<_>>() {
            self.remove_region(base);
        }
        self.events.retain(|_, event| event.device != device);
        self.modules.retain(|_, module| module.device != device);
        self.captures.retain(|_, capture| capture.device() != device);
        let owned = self.executables.iter().filter(|(_, executable)| executable.device == device);
        for handle in owned.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.remove_executable(handle);
        }
        self.devices.enabled_peers.retain(|&(from, to)| from != device && to != device);
        self.close_streams_of(device);
    }

    fn unreported(&self) -> impl Iterator<Item = Live> {
        let mut live = Vec::new();
        let mut add =
            |serial, context, description| live.push(Live { serial, context, description });
        for (base, region) in &self.regions {
            let (kind, context) = match region.origin {
                Origin::Allocation { .. } => ("allocation", Some(region.device)),
                Origin::Pinned => ("pinned memory", Some(region.device)),
                Origin::Mapping { .. } => ("mapping", None),
            };
            add(region.serial, context, format!("{kind} of {} bytes at {base:#x}", region.len));
        }
        for (&handle, physical) in self.physical.iter().filter(|(_, physical)| !physical.released) {
            add(handle, None, format!("physical handle {handle:#x} of {} bytes", physical.len));
        }
        for (base, reservation) in &self.reservations {
            let description =
                format!("address reservation of {} bytes at {base:#x}", reservation.len);
            add(reservation.serial, None, description);
        }
        for (&handle, event) in &self.events {
            add(
                handle,
                Some(event.device),
                format!("event {handle:#x} of device {}", event.device),
            );
        }
        for &queue in self.streams.created.values() {
            add(queue, Some(self.timeline.device(queue)), self.timeline.describe(queue));
        }
        for (&handle, module) in &self.modules {
            let description = format!("module {handle:#x} of device {}", module.device);
            add(handle, Some(module.device), description);
        }
        for (&id, capture) in &self.captures {
            let device = capture.device();
            add(id, Some(device), format!("unended capture on device {device}"));
        }
        for &handle in self.graphs.keys() {
            add(handle, None, format!("graph {handle:#x}"));
        }
        for &handle in self.user_objects.owned.keys() {
            add(handle, None, format!("user object {handle:#x}"));
        }
        for (&handle, executable) in &self.executables {
            add(handle, Some(executable.device), format!("executable graph {handle:#x}"));
        }
        for (index, device) in self.devices.list.iter().enumerate() {
            for &serial in &device.retains {
                add(serial, None, format!("context retain of device {index}"));
            }
        }
        live.into_iter().filter(|object| object.serial >= self.leaks.reported_below)
    }
}
