//! Reading RMM's CSV logs.

use super::{
    Action, Assumptions, Event, TraceError, TraceFault,
    header::{Columns, Format},
    origins::Origins,
    table::{BYTES, Table, parse, parse_whole, text_of},
};
use std::io::BufRead;

const HANDLE: &str = "0x and hex digits, or a whole number";

/// Second names are those of RMM's first logger.
const FORMAT: Format<4> = Format {
    needed: [&["Action", "Event Type"], &["Pointer", "Address"], &["Size", "Size (bytes)"]],
    optional: [&["Thread"], &["Stream"], &["Label"], &["Site", "Location"]],
    // The end of a log, as `tail` gives it. A recording has three more columns.
    assume: |row, _| {
        let is_recording = row.len() == 9;
        let is_row = (row.filled_len() == 6 || is_recording)
            && row.field(1).contains(&b':')
            && str::from_utf8(row.field(2)).ok().and_then(parse_action).is_some();
        let [label, site] = [6, 7].map(|at| is_recording.then_some(at));
        let (optional, width) = ([Some(0), Some(5), label, site], if is_recording { 9 } else { 6 });
        is_row.then_some(Columns { needed: [2, 3, 4], optional, width })
    },
};

/// The events of an RMM log of any age, read as they are needed.
///
/// It finds the columns `Action`, `Pointer` and `Size`, and any `Thread`, `Stream`, `Label` and `Site`,
/// by name, in any order and letter case, and ignores the rest. It ends after its first error.
pub struct LogReader<'a> {
    table: Table<'a, 4>,
    origins: Origins,
    has_ended: bool,
}

impl<'a> LogReader<'a> {
    /// Reads as far as the header.
    pub fn new(input: Box<dyn BufRead + 'a>) -> Result<Self, TraceError> {
        let table = Table::open(input, &FORMAT, TraceFault::NoHeader)?;
        Ok(Self { table, origins: Origins::default(), has_ended: false })
    }

    /// What it has assumed so far.
    pub fn assumptions(&self) -> Assumptions {
        self.table.assumptions
    }

    /// Whether it has a recording's `Label` and `Site`.
    pub fn is_recording(&self) -> bool {
        matches!(self.table.columns.optional, [.., Some(_), Some(_)])
    }

    fn read_event(&mut self) -> Result<Option<Event>, TraceFault> {
        self.table.advance()?.then(|| self.parse_row()).transpose()
    }

    fn parse_row(&mut self) -> Result<Event, TraceFault> {
        let ([action, pointer, size], [thread, stream, label, site]) = self.table.values();
        let origin = text_of(if label.is_empty() { site } else { label });
        Ok(Event {
            line: self.table.line(),
            action: parse(action, "Action", "allocate, free or allocate failure", parse_action)?,
            pointer: parse(pointer, "Pointer", HANDLE, parse_pointer)?,
            size: parse(size, "Size", BYTES, parse_whole)?,
            thread: parse(thread, "Thread", HANDLE, parse_name)?,
            stream: parse(stream, "Stream", HANDLE, parse_name)?,
            // An apostrophe keeps a spreadsheet from taking text for a formula.
            origin: self.origins.intern(origin.strip_prefix('\'').unwrap_or(&origin)),
        })
    }
}

impl Iterator for LogReader<'_> {
    type Item = Result<Event, TraceError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        let next = self.read_event().map_err(|fault| TraceError { line: self.table.line(), fault });
        self.has_ended = !matches!(next, Ok(Some(_)));
        next.transpose()
    }
}

fn parse_action(text: &str) -> Option<Action> {
    let actions = [Action::Allocate, Action::Free, Action::AllocateFailure, Action::Reallocate];
    let mut names = actions
        .map(|action| (action.name(), action))
        .into_iter()
        .chain([("alloc", Action::Allocate), ("deallocate", Action::Free)]);
    names.find(|(name, _)| text.eq_ignore_ascii_case(name)).map(|(_, action)| action)
}

fn parse_pointer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None if text.eq_ignore_ascii_case("(nil)") => Some(0),
        None => text.parse().ok(),
    }
}

fn parse_name(text: &str) -> Option<u64> {
    if text.is_empty() {
        return Some(0);
    }
    parse_pointer(text).or_else(|| parse_whole(text))
}
