//! The rows of a CSV file as people and their tools save it.

use super::{
    Assumptions, TraceError, TraceFault,
    header::{Columns, Format, Header, MAX_BLANK_ROWS},
    lines::Lines,
    row::Row,
};
use std::io::BufRead;

pub struct Table<'a, const OPTIONAL: usize> {
    lines: Lines<'a>,
    /// The header, if there is one, and then each row in turn.
    pub row: Row,
    pub columns: Columns<OPTIONAL>,
    pub assumptions: Assumptions,
    /// The line that was read last is a row that has not been given yet.
    has_row: bool,
}

impl<'a, const OPTIONAL: usize> Table<'a, OPTIONAL> {
    /// Reads as far as the header.
    pub fn open(
        input: Box<dyn BufRead + 'a>,
        format: &Format<OPTIONAL>,
        no_header: TraceFault,
    ) -> Result<Self, TraceError> {
        let mut lines = Lines::new(input);
        let Header { row, columns, is_assumed } = format
            .find_header(&mut lines)
            .map_err(|fault| TraceError { line: lines.number, fault })?
            .ok_or(TraceError { line: 1, fault: no_header })?;
        let assumptions = Assumptions { lacks_header: is_assumed, ..Assumptions::default() };
        Ok(Self { lines, row, columns, assumptions, has_row: is_assumed })
    }

    pub fn line(&self) -> u64 {
        self.lines.number
    }

    /// Reads the next row that is not blank. False at the end of the file.
    pub fn advance(&mut self) -> Result<bool, TraceFault> {
        for _ in 0..=MAX_BLANK_ROWS {
            let has_line = std::mem::take(&mut self.has_row) || self.lines.advance()?;
            let row = &mut self.row;
            row.split(&self.lines.text);
            let (found, expected) = (row.filled_len(), self.columns.width);
            let is_short = found > 0 && (row.len() < expected || row.field(found - 1) == b"0x");
            if self.lines.is_cut_off || (is_short && !self.lines.has_ending) {
                self.assumptions.cut_off_at = Some(self.lines.number);
                return Ok(false);
            }
            match found {
                _ if !has_line => return Ok(false),
                0 => {}
                // Too many is a separator inside a number.
                _ if found > expected || row.len() < expected => {
                    return Err(TraceFault::FieldCount { found, expected });
                }
                _ => return Ok(true),
            }
        }
        Err(TraceFault::TooManyBlankRows)
    }

    /// The row's values for the needed and the optional columns. A missing one is empty.
    pub fn values(&self) -> ([&[u8]; 3], [&[u8]; OPTIONAL]) {
        let (Columns { needed, optional, .. }, row) = (self.columns, &self.row);
        (needed.map(|at| row.field(at)), optional.map(|at| at.map_or(&[][..], |at| row.field(at))))
    }
}

pub const BYTES: &str = "a whole number of bytes, in plain digits";

pub fn parse<T>(
    field: &[u8],
    column: &'static str,
    expected: &'static str,
    parser: impl FnOnce(&str) -> Option<T>,
) -> Result<T, TraceFault> {
    str::from_utf8(field).ok().and_then(parser).ok_or_else(|| {
        let value = String::from_utf8_lossy(field).chars().take(40).collect();
        TraceFault::BadValue { column, value, expected }
    })
}

/// Tools that hold a column as floats write `1024.0`. With three zeros, the point may be a
/// thousands separator, so that is refused.
pub fn parse_whole<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.strip_suffix(".0").or_else(|| text.strip_suffix(".00")).unwrap_or(text).parse().ok()
}
