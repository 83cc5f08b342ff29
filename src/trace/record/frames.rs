//! A buffer's call site, or its backtrace, as frames from the innermost call out.

use super::Allocated;
use hashbrown::HashMap;
use std::rc::Rc;

const MAX_FRAMES: usize = 64;

#[derive(Clone)]
pub struct Frame {
    pub file: Rc<str>,
    pub name: Rc<str>,
    pub line: u32,
}

/// Remembers the backtraces that it has resolved, since that is slow. The blocks outlive it.
#[derive(Default)]
pub struct Frames(HashMap<*const Allocated, Vec<Frame>, ahash::RandomState>);

impl Frames {
    /// The call site comes first, under the buffer's label.
    pub fn of(&mut self, block: &Allocated) -> Vec<Frame> {
        let name = block.label().as_deref().unwrap_or("alloc").into();
        let mut frames =
            vec![Frame { file: block.site.file().into(), name, line: block.site.line() }];
        if let Some(backtrace) = &block.backtrace {
            frames.extend_from_slice(
                self.0.entry(block).or_insert_with(|| parse(&backtrace.to_string())),
            );
        }
        frames
    }
}

/// A backtrace shows its frames only as text: `3: name`, and then perhaps `at file:line:column`.
fn parse(text: &str) -> Vec<Frame> {
    let mut frames: Vec<Frame> = Vec::new();
    for line in text.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => {
                let mut parts = place.rsplitn(3, ':').skip(1);
                frame.line = parts.next().and_then(|line| line.parse().ok()).unwrap_or(0);
                frame.file = parts.next().unwrap_or(place).into();
            }
            _ => {
                let numbered =
                    line.split_once(": ").filter(|(number, _)| number.parse::<u32>().is_ok());
                let name = numbered.map_or(line, |(_, name)| name).into();
                frames.push(Frame { file: "??".into(), name, line: 0 });
            }
        }
    }
    // What the pool did to get here is of no interest.
    let is_ours =
        |frame: &Frame| frame.name.trim_start_matches('<').starts_with("device_buddy::pool::");
    let first = frames.iter().take(MAX_FRAMES).rposition(is_ours).map_or(0, |last| last + 1);
    frames.into_iter().skip(first).take(MAX_FRAMES).collect()
}
