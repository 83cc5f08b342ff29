//! Splitting a line into its values.

/// One line as CSV fields. A quote never spans lines, so a stray one cannot swallow rows.
pub struct Row {
    csv: csv_core::Reader,
    bytes: Vec<u8>,
    /// Where each field ends in `bytes`.
    ends: Vec<usize>,
}

impl Row {
    pub fn new(separator: u8) -> Self {
        let csv = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { csv, bytes: Vec::new(), ends: Vec::new() }
    }

    pub fn split(&mut self, line: &[u8]) {
        // Unquoting never lengthens a line, and each field but the last takes a separator.
        self.bytes.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 2, 0);
        self.csv.reset();
        let (_, _, written, ended) = self.csv.read_record(line, &mut self.bytes, &mut self.ends);
        let (_, _, _, last) =
            self.csv.read_record(&[], &mut self.bytes[written..], &mut self.ends[ended..]);
        self.ends.truncate(ended + last);
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Leaves out the empty fields at the end, which spreadsheets add.
    pub fn filled_len(&self) -> usize {
        (0..self.len()).rfind(|&at| !self.field(at).is_empty()).map_or(0, |last| last + 1)
    }

    pub fn field(&self, at: usize) -> &[u8] {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.bytes[start..self.ends[at]].trim_ascii()
    }
}
