//! Finding a log's columns.

use super::{LogFault, lines::Lines, reader::parse_action, row::Row};

/// A title or notes may stand above the header.
const MAX_LINES_TO_HEADER: u64 = 100;
const SEPARATORS: [u8; 4] = *b",;\t|";

/// Each column's name now, and in the logs of RMM's first logger.
const NEEDED: [[&str; 2]; 3] =
    [["Action", "Event Type"], ["Pointer", "Address"], ["Size", "Size (bytes)"]];
const OPTIONAL: [[&str; 2]; 4] = [["Thread"; 2], ["Stream"; 2], ["Label"; 2], ["Site", "Location"]];

pub struct Header {
    /// It knows the separator.
    pub row: Row,
    /// Where `NEEDED` and `OPTIONAL` are, and how many columns there are in all.
    pub needed: [usize; 3],
    pub optional: [Option<usize>; 4],
    pub width: usize,
    /// There was none, and the line that was read last is the first row.
    pub is_assumed: bool,
}

impl Header {
    pub fn find(lines: &mut Lines<'_>) -> Result<Self, LogFault> {
        while lines.number < MAX_LINES_TO_HEADER && lines.advance()? {
            for mut row in SEPARATORS.map(Row::new) {
                row.split(&lines.text);
                let named = |names: [&'static str; 2]| {
                    let row = &row;
                    let is_named = move |at: usize| {
                        names.iter().any(|it| row.field(at).eq_ignore_ascii_case(it.as_bytes()))
                    };
                    (0..row.len()).filter(move |&at| is_named(at))
                };
                if let [Some(action), Some(pointer), Some(size)] = NEEDED.map(|it| named(it).next())
                {
                    if let Some([name, _]) =
                        NEEDED.into_iter().chain(OPTIONAL).find(|&it| named(it).count() > 1)
                    {
                        return Err(LogFault::RepeatedColumn(name));
                    }
                    let (needed, optional) =
                        ([action, pointer, size], OPTIONAL.map(|it| named(it).next()));
                    return Ok(Self {
                        width: row.filled_len(),
                        row,
                        needed,
                        optional,
                        is_assumed: false,
                    });
                }
                // The end of a log, as `tail` gives it. A recording has three more columns.
                let is_recording = row.len() == 9;
                if (row.filled_len() == 6 || is_recording)
                    && row.field(1).contains(&b':')
                    && str::from_utf8(row.field(2)).ok().and_then(parse_action).is_some()
                {
                    let [label, site] = [6, 7].map(|at| is_recording.then_some(at));
                    let optional = [Some(0), Some(5), label, site];
                    return Ok(Self {
                        row,
                        needed: [2, 3, 4],
                        optional,
                        width: if is_recording { 9 } else { 6 },
                        is_assumed: true,
                    });
                }
            }
        }
        Err(LogFault::NoHeader)
    }
}
