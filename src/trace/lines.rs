//! A file as numbered lines of bounded length, plain or gzipped.

use super::{TraceError, TraceFault};
use flate2::bufread::MultiGzDecoder;
use std::io::{self, BufRead, BufReader, Cursor, Read};

pub const MAX_LINE_BYTES: usize = 64 << 10;
/// Over a billion rows.
pub const MAX_LOG_BYTES: u64 = 64 << 30;

pub struct Lines<'a> {
    input: Box<dyn BufRead + 'a>,
    /// The line last read, without its ending, and its number.
    pub text: Vec<u8>,
    pub number: u64,
    pub has_ending: bool,
    /// The compressed stream has stopped short, so that line may be only the start of one.
    pub is_cut_off: bool,
    bytes: u64,
    after_carriage_return: bool,
}

impl<'a> Lines<'a> {
    pub fn new(input: Box<dyn BufRead + 'a>) -> Self {
        let (text, number, has_ending, is_cut_off, bytes, after_carriage_return) =
            Default::default();
        Self { input, text, number, has_ending, is_cut_off, bytes, after_carriage_return }
    }

    /// Reads the next line, which LF, CRLF or CR ends. False at the end of the file.
    pub fn advance(&mut self) -> Result<bool, TraceFault> {
        self.text.clear();
        (self.number, self.has_ending) = (self.number + 1, false);
        loop {
            let buffered = match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.is_cut_off = true;
                    return Ok(false);
                }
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
                return Err(TraceFault::LineTooLong);
            }
            self.text.extend_from_slice(&buffered[..len]);
            self.after_carriage_return = buffered.get(len) == Some(&b'\r');
            self.has_ending = ending.is_some();
            self.input.consume(len + usize::from(self.has_ending));
            self.bytes += len as u64 + 1;
            if self.bytes > MAX_LOG_BYTES {
                return Err(TraceFault::TooLong);
            }
            if self.has_ending {
                return Ok(true);
            }
        }
    }
}

/// A file's content, and its first bytes.
type Decoded<'a> = (Box<dyn BufRead + 'a>, Vec<u8>);

/// Tells gzip from the rest by content, and skips a byte-order mark.
pub fn decode<'a>(input: impl Read + 'a) -> Result<Decoded<'a>, TraceError> {
    decode_boxed(Box::new(input)).map_err(|fault| TraceError { line: 1, fault })
}

fn decode_boxed<'a>(mut input: Box<dyn Read + 'a>) -> Result<Decoded<'a>, TraceFault> {
    let mut start = first_bytes(&mut input)?;
    if start.starts_with(&[0x1f, 0x8b]) {
        input = Box::new(MultiGzDecoder::new(BufReader::new(Cursor::new(start).chain(input))));
        start = first_bytes(&mut input)?;
    }
    match start[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err(TraceFault::Utf16),
        [0xef, 0xbb, 0xbf] => start.clear(),
        _ => {}
    }
    Ok((
        Box::new(BufReader::with_capacity(MAX_LINE_BYTES, Cursor::new(start.clone()).chain(input))),
        start,
    ))
}

fn first_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    input.take(3).read_to_end(&mut start)?;
    Ok(start)
}
