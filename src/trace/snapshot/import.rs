//! One device's allocations and frees, from a snapshot.

use super::{
    unpickler::unpickle,
    values::{Value, Values},
};
use crate::trace::{
    Action, Assumptions, Event, SnapshotFault, TraceError, TraceFault, origins::Origins,
};
use hashbrown::{HashMap, HashSet};
use std::{io::BufRead, sync::Arc};

/// Of each kind. Values can be shared, so a small file could otherwise name any number of them.
const MAX_RECORDS: usize = 1 << 24;
/// How far out from the allocation to look for the user's own frame.
const FRAMES: usize = 256;
/// The frames that every allocation has.
const PLUMBING: [&str; 4] =
    ["torch::unwind", "torch::CapturedTraceback", "torch::cuda", "c10::cuda"];

/// What was live before the first entry, at line 0, and then the entries, from line 1.
pub struct Snapshot {
    pub events: Vec<Event>,
    pub assumptions: Assumptions,
}

struct Importer<'a> {
    values: &'a Values,
    origins: Origins,
    /// By the list of frames.
    sites: HashMap<Value, Option<Arc<str>>, ahash::RandomState>,
}

fn bad(line: u64, fault: SnapshotFault) -> TraceError {
    TraceError { line, fault: TraceFault::Snapshot { offset: None, fault } }
}

fn within(count: usize, what: &'static str) -> Result<(), TraceError> {
    let fault = SnapshotFault::PastLimit { what, most: MAX_RECORDS };
    if count <= MAX_RECORDS { Ok(()) } else { Err(bad(0, fault)) }
}

impl Snapshot {
    /// With no `device`, takes the one that has the most entries.
    pub fn read(input: impl BufRead, device: Option<usize>) -> Result<Self, TraceError> {
        let (values, root) = unpickle(input).map_err(|(offset, fault)| TraceError {
            line: 0,
            fault: TraceFault::Snapshot { offset: Some(offset), fault },
        })?;
        // The oldest snapshots are only the list of segments.
        let segments = if let Value::List(_) = root { root } else { values.get(root, "segments") };
        let traces = values.get(root, "device_traces");
        within(values.list(segments).len(), "segments")?;
        within(values.list(traces).len(), "devices")?;
        let is_segment = |&it: &Value| matches!(values.get(it, "blocks"), Value::List(_));
        if ![segments, traces].iter().any(|it| matches!(it, Value::List(_)))
            || !values.list(segments).iter().all(is_segment)
        {
            return Err(bad(0, SnapshotFault::NotASnapshot));
        }
        let (segments, traces) = (values.list(segments), values.list(traces));

        let device_of = |&it: &Value| values.number(values.get(it, "device")).unwrap_or(0) as usize;
        let entries =
            |device: usize| traces.get(device).map_or(&[][..], |&trace| values.list(trace));
        let mut used: Vec<usize> =
            (0..traces.len()).filter(|&it| !entries(it).is_empty()).collect();
        used.extend(segments.iter().map(device_of));
        used.sort_unstable();
        used.dedup();
        let busiest = used.iter().copied().rev().max_by_key(|&it| entries(it).len());
        let chosen = device.or(busiest).unwrap_or(0);
        if device.is_some() && !used.contains(&chosen) {
            return Err(bad(0, SnapshotFault::NoDevice(chosen)));
        }

        within(entries(chosen).len(), "entries")?;

        let mut importer =
            Importer { values: &values, origins: Origins::default(), sites: HashMap::default() };
        let segments = segments.iter().filter(|it| device_of(it) == chosen);
        let (mut events, rest) = importer.events(entries(chosen), segments.copied())?;
        let assumptions = Assumptions {
            live_before: events.len() as u64,
            chosen_device: (device.is_none() && used.len() > 1).then_some(chosen),
            ..Assumptions::default()
        };
        events.extend(rest);
        Ok(Self { events, assumptions })
    }
}

impl Importer<'_> {
    /// The blocks that were live from the start, by address, and the entries.
    fn events(
        &mut self,
        entries: &[Value],
        segments: impl Iterator<Item = Value>,
    ) -> Result<(Vec<Event>, Vec<Event>), TraceError> {
        let values = self.values;
        let action_of = |&entry: &Value| values.text(values.get(entry, "action"));
        // The first is when PyTorch could reuse the block. Either may have been left out.
        let has_completions =
            entries.iter().any(|entry| action_of(entry) == Some("free_completed"));
        let free = if has_completions { "free_completed" } else { "free_requested" };

        let (mut before, mut events) = (Vec::new(), Vec::new());
        let [mut open, mut seen] = [(); 2].map(|()| HashSet::<u64, ahash::RandomState>::default());
        for (line, &entry) in (1..).zip(entries) {
            let action = match action_of(&entry) {
                Some("alloc") => Action::Allocate,
                Some("oom") => Action::AllocateFailure,
                Some(name) if name == free || name == "free" => Action::Free,
                _ => continue,
            };
            let number = |key| {
                values.number(values.get(entry, key)).ok_or(bad(line, SnapshotFault::NoNumber(key)))
            };
            let pointer = if action == Action::AllocateFailure { 0 } else { number("addr")? };
            let mut event =
                self.event(entry, pointer, number("size")?, number("stream").unwrap_or(0));
            (event.line, event.action) = (line, action);
            match action {
                // Its free went unrecorded.
                Action::Allocate if !open.insert(pointer) => event.action = Action::Reallocate,
                Action::Free if !open.remove(&pointer) && !seen.contains(&pointer) => {
                    // A free's frames are those of its allocation.
                    before.push(Event { line: 0, action: Action::Allocate, ..event.clone() });
                }
                _ => {}
            }
            seen.insert(pointer);
            events.push(event);
        }

        let mut blocks = 0;
        for segment in segments {
            let number = |of, key| values.number(values.get(of, key));
            let (mut next, stream) =
                (number(segment, "address").unwrap_or(0), number(segment, "stream"));
            for &block in values.list(values.get(segment, "blocks")) {
                blocks += 1;
                within(blocks, "blocks")?;
                let size = number(block, "size").ok_or(bad(0, SnapshotFault::NoNumber("size")))?;
                let address = number(block, "address").unwrap_or(next);
                next = address.wrapping_add(size);
                let is_live = match values.text(values.get(block, "state")) {
                    Some("active_allocated") => true,
                    Some("active_pending_free" | "active_awaiting_free") => has_completions,
                    _ => false,
                };
                // Old files keep a block's request and frames here.
                let history =
                    values.list(values.get(block, "history")).first().copied().unwrap_or(block);
                let requested = number(block, "requested_size").or(number(history, "real_size"));
                if is_live && seen.insert(address) {
                    before.push(self.event(
                        history,
                        address,
                        requested.unwrap_or(size),
                        stream.unwrap_or(0),
                    ));
                }
            }
        }
        before.sort_by_key(|event| event.pointer);
        Ok((before, events))
    }

    /// An allocation at line 0.
    fn event(&mut self, record: Value, pointer: u64, size: u64, stream: u64) -> Event {
        let (values, size) = (self.values, usize::try_from(size).unwrap_or(usize::MAX));
        let label = values.text(values.get(record, "user_metadata"));
        let origin = label.and_then(|label| self.origins.intern(label)).or_else(|| {
            let (frames, origins) = (values.get(record, "frames"), &mut self.origins);
            let site = || origins.intern(&site_of(values, values.list(frames))?);
            self.sites.entry(frames).or_insert_with(site).clone()
        });
        Event { line: 0, action: Action::Allocate, pointer, size, thread: 0, stream, origin }
    }
}

/// The innermost frame of the user's own Python, or failing that of any Python. The backward pass has
/// none, and is named by its autograd node or its operator.
fn site_of(values: &Values, frames: &[Value]) -> Option<String> {
    let text = |frame, key| {
        values.text(values.get(frame, key)).filter(|it| it.len() <= 4096).unwrap_or("")
    };
    let rank = |&&frame: &&Value| match (text(frame, "filename"), text(frame, "name")) {
        (file, _) if file.ends_with(".py") => {
            u8::from(file.contains("/torch/") || file.contains("\\torch\\"))
        }
        (_, name) if name.starts_with("torch::autograd::") && name.contains("::apply(") => 2,
        (_, name) if name.starts_with("at::_ops::") => 3,
        (_, name) if !PLUMBING.iter().any(|start| name.starts_with(start)) => 4,
        _ => 5,
    };
    let frame = frames.iter().take(FRAMES).min_by_key(rank)?;
    if let 2 | 3 = rank(&frame) {
        return text(*frame, "name").split('(').next().map(str::to_owned);
    }
    let frame = *frame;
    let file = text(frame, "filename");
    let last_two = file.rmatch_indices(['/', '\\']).nth(1).map_or(file, |(at, _)| &file[at + 1..]);
    let line = values.number(values.get(frame, "line")).unwrap_or(0);
    Some(format!("{last_two}:{line} {}", text(frame, "name")))
}
