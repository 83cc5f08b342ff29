//! Reading RMM's CSV logs.

use super::{Action, Event, LogError, LogFault, lines::Lines};
use std::{fmt, io::Read};

/// A title or notes may stand above the header.
const MAX_LINES_TO_HEADER: u64 = 100;
const HANDLE: &str = "0x and hex digits, or a whole number";
const SEPARATORS: [u8; 4] = *b",;\t|";
const COLUMNS: [&str; 3] = ["Action", "Pointer", "Size"];
const OPTIONAL_COLUMNS: [&str; 2] = ["Thread", "Stream"];

/// Where `COLUMNS` and `OPTIONAL_COLUMNS` are.
type Positions = ([usize; 3], [Option<usize>; 2]);

/// The events of an RMM log, plain or gzipped, read as they are needed.
///
/// It finds the columns `Action`, `Pointer` and `Size`, and any `Thread` and `Stream`, by name, in any
/// order and letter case, and ignores the rest. It ends after its first error.
pub struct LogReader<'a> {
    lines: Lines<'a>,
    row: Row,
    positions: Positions,
    /// How many columns there are in all.
    width: usize,
    has_ended: bool,
}

impl<'a> LogReader<'a> {
    /// Reads as far as the header.
    pub fn new(input: impl Read + 'a) -> Result<Self, LogError> {
        let mut lines = Lines::new(input)?;
        match find_header(&mut lines) {
            Ok((row, positions)) => {
                Ok(Self { width: row.filled_len(), lines, row, positions, has_ended: false })
            }
            Err(fault @ LogFault::NoHeader) => Err(LogError { line: 1, fault }),
            Err(fault) => Err(LogError { line: lines.number, fault }),
        }
    }

    fn read_event(&mut self) -> Result<Option<Event>, LogFault> {
        while self.lines.advance()? {
            self.row.split(&self.lines.text);
            let found = self.row.filled_len();
            if found == 0 {
                continue;
            }
            // Too few is a row that was cut off; too many, a separator inside a number.
            if found > self.width || self.row.len() < self.width {
                return Err(LogFault::FieldCount { found, expected: self.width });
            }
            let [action, pointer, size] = self.positions.0.map(|at| self.row.field(at));
            let [thread, stream] =
                self.positions.1.map(|at| at.map_or(&[][..], |at| self.row.field(at)));
            let action =
                parse(action, "Action", "allocate, free or allocate failure", parse_action)?;
            let pointer = parse(pointer, "Pointer", HANDLE, parse_pointer)?;
            let size = parse(size, "Size", "a whole number of bytes, in plain digits", parse_size)?;
            let thread = parse(thread, "Thread", HANDLE, parse_name)?;
            let stream = parse(stream, "Stream", HANDLE, parse_name)?;
            let line = self.lines.number;
            return Ok(Some(Event { line, action, pointer, size, thread, stream }));
        }
        Ok(None)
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

/// The header as a row, which knows the separator, and the positions of our columns in it.
fn find_header(lines: &mut Lines<'_>) -> Result<(Row, Positions), LogFault> {
    while lines.number < MAX_LINES_TO_HEADER && lines.advance()? {
        for mut row in SEPARATORS.map(Row::new) {
            row.split(&lines.text);
            let named = |name: &'static str| {
                let row = &row;
                (0..row.len())
                    .filter(move |&at| row.field(at).eq_ignore_ascii_case(name.as_bytes()))
            };
            if let [Some(action), Some(pointer), Some(size)] =
                COLUMNS.map(|name| named(name).next())
            {
                let optional = OPTIONAL_COLUMNS.map(|name| named(name).next());
                let mut names = COLUMNS.into_iter().chain(OPTIONAL_COLUMNS);
                return match names.find(|name| named(name).count() > 1) {
                    Some(name) => Err(LogFault::RepeatedColumn(name)),
                    None => Ok((row, ([action, pointer, size], optional))),
                };
            }
        }
    }
    Err(LogFault::NoHeader)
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

fn parse_action(text: &str) -> Option<Action> {
    let actions = [Action::Allocate, Action::Free, Action::AllocateFailure];
    actions.into_iter().find(|action| text.eq_ignore_ascii_case(action.name()))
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

/// One line as CSV fields. A quote never spans lines, so a stray one cannot swallow rows.
struct Row {
    csv: csv_core::Reader,
    bytes: Vec<u8>,
    /// Where each field ends in `bytes`.
    ends: Vec<usize>,
}

impl Row {
    fn new(separator: u8) -> Self {
        let csv = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { csv, bytes: Vec::new(), ends: Vec::new() }
    }

    fn split(&mut self, line: &[u8]) {
        // Unquoting never lengthens a line, and each field but the last takes a separator.
        self.bytes.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 2, 0);
        self.csv.reset();
        let (_, _, written, ended) = self.csv.read_record(line, &mut self.bytes, &mut self.ends);
        let (_, _, _, last) =
            self.csv.read_record(&[], &mut self.bytes[written..], &mut self.ends[ended..]);
        self.ends.truncate(ended + last);
    }

    fn len(&self) -> usize {
        self.ends.len()
    }

    /// Leaves out the empty fields at the end, which spreadsheets add.
    fn filled_len(&self) -> usize {
        (0..self.len()).rfind(|&at| !self.field(at).is_empty()).map_or(0, |last| last + 1)
    }

    fn field(&self, at: usize) -> &[u8] {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.bytes[start..self.ends[at]].trim_ascii()
    }
}
