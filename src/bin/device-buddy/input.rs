//! Opening an input, with a progress bar on a terminal.

use crate::failure::{Failure, Status};
use device_buddy::trace::TraceReader;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    fmt::Display,
    fs::File,
    io::{self, Read},
    path::Path,
};

pub struct Input<'a> {
    pub path: &'a Path,
    device: Option<usize>,
    /// The bytes of something that can be read only once, but is needed again.
    kept: Option<Vec<u8>>,
}

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

impl<'a> Input<'a> {
    pub fn new(
        path: &'a Path,
        device: Option<usize>,
        is_read_again: bool,
    ) -> Result<Self, Failure> {
        let mut input = Self { path, device, kept: None };
        if is_read_again && (is_standard_input(path) || !path.is_file()) {
            // Only what reads as a trace is kept, so that endless junk is refused at once.
            let mut kept = Vec::new();
            let events = input.read(Keeping { bytes: input.bytes()?, kept: &mut kept })?;
            { events }.try_for_each(|event| event.map(drop)).map_err(|error| input.bad(error))?;
            input.kept = Some(kept);
        }
        Ok(input)
    }

    pub fn bad(&self, cause: impl Display) -> Failure {
        Failure::in_file(Status::BadInput, self.path, cause)
    }

    pub fn open(&self) -> Result<TraceReader<'_>, Failure> {
        self.read(self.bytes()?)
    }

    fn read<'b>(&self, bytes: impl Read + 'b) -> Result<TraceReader<'b>, Failure> {
        let reader = match self.device {
            Some(device) => TraceReader::for_device(bytes, device),
            None => TraceReader::new(bytes),
        };
        reader.map_err(|error| self.bad(error))
    }

    pub fn bytes(&self) -> Result<Box<dyn Read + '_>, Failure> {
        let (bytes, len): (Box<dyn Read>, _) = match &self.kept {
            Some(kept) => (Box::new(&kept[..]), Some(kept.len() as u64)),
            None if is_standard_input(self.path) => (Box::new(io::stdin().lock()), None),
            None => {
                let file = File::open(self.path).map_err(|error| self.bad(error))?;
                let len = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
                (Box::new(file), len)
            }
        };
        let (bar, template) = match len {
            Some(len) => (
                ProgressBar::new(len),
                "{wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left",
            ),
            None => (ProgressBar::no_length(), "{spinner} {binary_bytes}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Ok(Box::new(bar.with_style(style).with_finish(ProgressFinish::AndClear).wrap_read(bytes)))
    }
}

/// Keeps a copy of what is read.
struct Keeping<'a, R> {
    bytes: R,
    kept: &'a mut Vec<u8>,
}

impl<R: Read> Read for Keeping<'_, R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.bytes.read(target)?;
        self.kept.try_reserve(len)?;
        self.kept.extend_from_slice(&target[..len]);
        Ok(len)
    }
}
