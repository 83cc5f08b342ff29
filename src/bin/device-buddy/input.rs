//! Opening a trace, with a progress bar on a terminal.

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
            let mut bytes = Vec::new();
            input.bytes()?.read_to_end(&mut bytes).map_err(|error| input.bad(error))?;
            input.kept = Some(bytes);
        }
        Ok(input)
    }

    pub fn bad(&self, cause: impl Display) -> Failure {
        Failure::in_file(Status::BadInput, self.path, cause)
    }

    pub fn open(&self) -> Result<TraceReader<'_>, Failure> {
        let reader = match self.device {
            Some(device) => TraceReader::for_device(self.bytes()?, device),
            None => TraceReader::new(self.bytes()?),
        };
        reader.map_err(|error| self.bad(error))
    }

    fn bytes(&self) -> Result<Box<dyn Read + '_>, Failure> {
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
