//! A buffer's call site, or its backtrace, as frames from the innermost call out.

use super::Allocated;

const MAX_FRAMES: usize = 64;

#[derive(PartialEq, Eq, Hash)]
pub struct Frame {
    pub file: Box<str>,
    pub name: Box<str>,
    pub line: u32,
}

/// The call site comes first, under the buffer's label.
pub fn frames_of(block: &Allocated) -> Vec<Frame> {
    let name = block.label().as_deref().unwrap_or("alloc").into();
    let site = Frame { file: block.site.file().into(), name, line: block.site.line() };
    let callers = block.backtrace.iter().flat_map(|backtrace| parse(&backtrace.to_string()));
    [site].into_iter().chain(callers).collect()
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
