//! Writing RMM's CSV logs.

use super::Action;
use std::{
    io::{self, BufWriter, Write},
    time::Instant,
};

/// Logs one thread's work on one stream. Times count from its creation.
pub struct LogWriter<'a> {
    output: BufWriter<Box<dyn Write + 'a>>,
    start: Instant,
}

impl<'a> LogWriter<'a> {
    pub fn new(output: Box<dyn Write + 'a>) -> io::Result<Self> {
        let mut output = BufWriter::new(output);
        writeln!(output, "Thread,Time,Action,Pointer,Size,Stream")?;
        Ok(Self { output, start: Instant::now() })
    }

    pub fn write(&mut self, action: Action, pointer: u64, size: usize) -> io::Result<()> {
        let time = self.start.elapsed();
        let (seconds, micros, action) = (time.as_secs(), time.subsec_micros(), action.name());
        let (hours, minutes, seconds) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        writeln!(
            self.output,
            "0,{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{size},0x0"
        )
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
