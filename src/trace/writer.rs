//! Writing RMM's CSV logs.

use super::{Action, script::Place};
use std::{
    io::{self, BufWriter, Write},
    time::Instant,
};

/// Times count from its creation.
pub struct LogWriter<'a> {
    output: BufWriter<Box<dyn Write + Send + 'a>>,
    start: Instant,
}

impl<'a> LogWriter<'a> {
    pub fn new(output: Box<dyn Write + Send + 'a>) -> io::Result<Self> {
        let mut output = BufWriter::new(output);
        writeln!(output, "Thread,Time,Action,Pointer,Size,Stream")?;
        Ok(Self { output, start: Instant::now() })
    }

    pub fn write(
        &mut self,
        place: Place,
        action: Action,
        pointer: u64,
        size: usize,
    ) -> io::Result<()> {
        let time = self.start.elapsed();
        let (seconds, micros, action) = (time.as_secs(), time.subsec_micros(), action.name());
        let (hours, minutes, seconds) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        writeln!(
            self.output,
            "{},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{size},{:#x}",
            place.thread_name, place.stream_name
        )
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
