//! Finding a table's columns by name, and its rows after them.

use super::{TraceFault, lines::Lines, row::Row};

/// A title or notes may stand above the header.
const MAX_LINES_TO_HEADER: u64 = 100;
/// Twice the rows that a spreadsheet has.
pub const MAX_BLANK_ROWS: usize = 1 << 21;
const SEPARATORS: [u8; 4] = *b",;\t|";

/// What a column may be called. Messages use the first.
pub type Names = &'static [&'static str];

/// The columns of a kind of table.
pub struct Format<const OPTIONAL: usize> {
    pub needed: [Names; 3],
    pub optional: [Names; OPTIONAL],
    /// Recognises a row, at a line, of a table that has lost its header.
    pub assume: fn(&Row, u64) -> Option<Columns<OPTIONAL>>,
}

/// Where a format's columns are, and how many there are in all.
#[derive(Clone, Copy)]
pub struct Columns<const OPTIONAL: usize> {
    pub needed: [usize; 3],
    pub optional: [Option<usize>; OPTIONAL],
    pub width: usize,
}

pub struct Header<const OPTIONAL: usize> {
    /// It knows the separator, and holds the line that was read last.
    pub row: Row,
    pub columns: Columns<OPTIONAL>,
    /// There was none, and `row` is the first row.
    pub is_assumed: bool,
}

impl<const OPTIONAL: usize> Format<OPTIONAL> {
    pub fn find_header(
        &self,
        lines: &mut Lines<'_>,
    ) -> Result<Option<Header<OPTIONAL>>, TraceFault> {
        while lines.number < MAX_LINES_TO_HEADER && lines.advance()? {
            for mut row in SEPARATORS.map(Row::new) {
                row.split(&lines.text);
                let named = self.named_in(&row)?;
                if let Some(columns) = named.or_else(|| (self.assume)(&row, lines.number)) {
                    return Ok(Some(Header { row, columns, is_assumed: named.is_none() }));
                }
            }
        }
        Ok(None)
    }

    fn named_in(&self, row: &Row) -> Result<Option<Columns<OPTIONAL>>, TraceFault> {
        let named = |names: Names| {
            let is_named = move |at: usize| {
                names.iter().any(|it| row.field(at).eq_ignore_ascii_case(it.as_bytes()))
            };
            (0..row.len()).filter(move |&at| is_named(at))
        };
        let [Some(a), Some(b), Some(c)] = self.needed.map(|it| named(it).next()) else {
            return Ok(None);
        };
        if let Some(names) =
            self.needed.iter().chain(&self.optional).find(|it| named(it).count() > 1)
        {
            return Err(TraceFault::RepeatedColumn(names[0]));
        }
        let optional = self.optional.map(|it| named(it).next());
        Ok(Some(Columns { needed: [a, b, c], optional, width: row.filled_len() }))
    }
}
