//! Reading RMM's CSV logs.

use super::{
    Action, Assumptions, Event, LogError, LogFault,
    header::Header,
    lines::{Lines, decode},
    origins::Origins,
};
use std::{
    fmt,
    io::{BufRead, Read},
};

const HANDLE: &str = "0x and hex digits, or a whole number";
/// Twice the rows that a spreadsheet has.
pub(super) const MAX_BLANK_ROWS: usize = 1 << 21;

/// The events of an RMM log of any age, plain or gzipped, read as they are needed.
///
/// It finds the columns `Action`, `Pointer` and `Size`, and any `Thread`, `Stream`, `Label` and `Site`,
/// by name, in any order and letter case, and ignores the rest. It ends after its first error.
pub struct LogReader<'a> {
    lines: Lines<'a>,
    header: Header,
    origins: Origins,
    assumptions: Assumptions,
    /// The line that was read last is a row that has not been given yet.
    has_row: bool,
    has_ended: bool,
}

impl<'a> LogReader<'a> {
    /// Reads as far as the header.
    pub fn new(input: impl Read + 'a) -> Result<Self, LogError> {
        Self::decoded(decode(input)?.0)
    }

    pub(super) fn decoded(input: Box<dyn BufRead + 'a>) -> Result<Self, LogError> {
        let mut lines = Lines::new(input);
        let header = Header::find(&mut lines).map_err(|fault| match fault {
            LogFault::NoHeader => LogError { line: 1, fault },
            fault => LogError { line: lines.number, fault },
        })?;
        let assumptions = Assumptions { lacks_header: header.is_assumed, ..Assumptions::default() };
        let (origins, has_row) = (Origins::default(), header.is_assumed);
        Ok(Self { lines, header, origins, assumptions, has_row, has_ended: false })
    }

    /// What it has assumed so far.
    pub fn assumptions(&self) -> Assumptions {
        self.assumptions
    }

    fn read_event(&mut self) -> Result<Option<Event>, LogFault> {
        for _ in 0..=MAX_BLANK_ROWS {
            let has_line = std::mem::take(&mut self.has_row) || self.lines.advance()?;
            let Header { row, width, .. } = &mut self.header;
            row.split(&self.lines.text);
            let (found, expected) = (row.filled_len(), *width);
            let is_short = found > 0 && (row.len() < expected || row.field(found - 1) == b"0x");
            if self.lines.is_cut_off || (is_short && !self.lines.has_ending) {
                self.assumptions.cut_off_at = Some(self.lines.number);
                return Ok(None);
            }
            match found {
                _ if !has_line => return Ok(None),
                0 => {}
                // Too many is a separator inside a number.
                _ if found > expected || row.len() < expected => {
                    return Err(LogFault::FieldCount { found, expected });
                }
                _ => return self.parse_row().map(Some),
            }
        }
        Err(LogFault::TooManyBlankRows)
    }

    fn parse_row(&mut self) -> Result<Event, LogFault> {
        let Header { row, needed, optional, .. } = &self.header;
        let [action, pointer, size] = needed.map(|at| row.field(at));
        let [thread, stream, label, site] =
            optional.map(|at| at.map_or(&[][..], |at| row.field(at)));
        let origin = String::from_utf8_lossy(if label.is_empty() { site } else { label });
        Ok(Event {
            line: self.lines.number,
            action: parse(action, "Action", "allocate, free or allocate failure", parse_action)?,
            pointer: parse(pointer, "Pointer", HANDLE, parse_pointer)?,
            size: parse(size, "Size", "a whole number of bytes, in plain digits", parse_size)?,
            thread: parse(thread, "Thread", HANDLE, parse_name)?,
            stream: parse(stream, "Stream", HANDLE, parse_name)?,
            // An apostrophe keeps a spreadsheet from taking text for a formula.
            origin: self.origins.intern(origin.strip_prefix('\'').unwrap_or(&origin)),
        })
    }
}

impl Iterator for LogReader<'_> {
    type Item = Result<Event, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        let next = self.read_event().map_err(|fault| LogError { line: self.lines.number, fault });
        self.has_ended = !matches!(next, Ok(Some(_)));
        next.transpose()
    }
}

impl fmt::Debug for LogReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogReader").field("line", &self.lines.number).finish_non_exhaustive()
    }
}

fn parse<T>(
    field: &[u8],
    column: &'static str,
    expected: &'static str,
    parser: impl FnOnce(&str) -> Option<T>,
) -> Result<T, LogFault> {
    str::from_utf8(field).ok().and_then(parser).ok_or_else(|| {
        let value = String::from_utf8_lossy(field).chars().take(40).collect();
        LogFault::BadValue { column, value, expected }
    })
}

pub(super) fn parse_action(text: &str) -> Option<Action> {
    let actions = [Action::Allocate, Action::Free, Action::AllocateFailure, Action::Reallocate];
    let mut names = actions
        .map(|action| (action.name(), action))
        .into_iter()
        .chain([("alloc", Action::Allocate)]);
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
    parse_pointer(text).or_else(|| Some(parse_size(text)? as u64))
}

/// Tools that hold a column as floats write `1024.0`. With three zeros, the point may be a
/// thousands separator, so that is refused.
fn parse_size(text: &str) -> Option<usize> {
    text.strip_suffix(".0").or_else(|| text.strip_suffix(".00")).unwrap_or(text).parse().ok()
}
