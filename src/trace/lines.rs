//! A file as numbered lines of bounded length, plain or gzipped.

use super::{LogError, LogFault};
use flate2::bufread::MultiGzDecoder;
use std::io::{self, BufRead, BufReader, Cursor, Read};

pub const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Lines<'a> {
    input: Box<dyn BufRead + 'a>,
    /// The line last read, without its ending, and its number.
    pub text: Vec<u8>,
    pub number: u64,
    after_carriage_return: bool,
}

impl<'a> Lines<'a> {
    /// Tells gzip from text by content, and skips a byte-order mark.
    pub fn new(input: impl Read + 'a) -> Result<Self, LogError> {
        let input = decode(Box::new(input)).map_err(|fault| LogError { line: 1, fault })?;
        Ok(Self { input, text: Vec::new(), number: 0, after_carriage_return: false })
    }

    /// Reads the next line, which LF, CRLF or CR ends. False at the end of the file.
    pub fn advance(&mut self) -> Result<bool, LogFault> {
        self.text.clear();
        self.number += 1;
        loop {
            let buffered = match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                buffered => buffered?,
            };
            if buffered.is_empty() {
                return Ok(!self.text.is_empty());
            }
            if std::mem::take(&mut self.after_carriage_return) && buffered[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let ending = buffered.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = ending.unwrap_or(buffered.len());
            if self.text.len() + len > MAX_LINE_BYTES {
                return Err(LogFault::LineTooLong);
            }
            self.text.extend_from_slice(&buffered[..len]);
            self.after_carriage_return = buffered.get(len) == Some(&b'\r');
            self.input.consume(len + usize::from(ending.is_some()));
            if ending.is_some() {
                return Ok(true);
            }
        }
    }
}

fn decode<'a>(mut input: Box<dyn Read + 'a>) -> Result<Box<dyn BufRead + 'a>, LogFault> {
    let mut start = first_bytes(&mut input)?;
    if start.starts_with(&[0x1f, 0x8b]) {
        input = Box::new(MultiGzDecoder::new(BufReader::new(Cursor::new(start).chain(input))));
        start = first_bytes(&mut input)?;
    }
    match start[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err(LogFault::Utf16),
        [0xef, 0xbb, 0xbf] => start.clear(),
        _ => {}
    }
    Ok(Box::new(BufReader::with_capacity(MAX_LINE_BYTES, Cursor::new(start).chain(input))))
}

fn first_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    input.take(3).read_to_end(&mut start)?;
    Ok(start)
}
