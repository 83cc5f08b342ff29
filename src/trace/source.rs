//! A trace of either format, told apart by its content.

use super::{Event, TraceError, lines::decode, reader::LogReader, relabels::Relabels, snapshot};
use std::{fmt, io::Read, vec};

/// The events of an RMM log or a PyTorch snapshot, plain or gzipped.
///
/// A log is read as it is needed, and a snapshot all at once. Nothing in a snapshot is ever run: only
/// the opcodes for plain values are known. Its entries count as lines from 1, and what was live
/// before them is allocated at line 0.
pub struct TraceReader<'a>(Format<'a>);

enum Format<'a> {
    Log(Box<LogReader<'a>>, Option<Relabels>),
    Snapshot(vec::IntoIter<Event>, Assumptions),
}

/// What a reader has had to assume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assumptions {
    /// The file has no header, so its columns were taken to be in their usual order.
    pub lacks_header: bool,
    /// The log was cut off at this line, which was skipped.
    pub cut_off_at: Option<u64>,
    /// The snapshot's blocks that were live before its first entry. They were allocated first.
    pub live_before: u64,
    /// The snapshot has several devices, and this one has the most entries.
    pub chosen_device: Option<usize>,
}

impl<'a> TraceReader<'a> {
    /// Of a snapshot with several devices, takes the one with the most entries.
    pub fn new(input: impl Read + 'a) -> Result<Self, TraceError> {
        Self::open(input, None)
    }

    /// Of a snapshot, takes this device. A log has only one.
    pub fn for_device(input: impl Read + 'a, device: usize) -> Result<Self, TraceError> {
        Self::open(input, Some(device))
    }

    fn open(input: impl Read + 'a, device: Option<usize>) -> Result<Self, TraceError> {
        let (input, start) = decode(input)?;
        Ok(Self(match start[..] {
            [snapshot::PROTO, ..=0x1f, ..] => {
                let snapshot::Snapshot { events, assumptions } =
                    snapshot::Snapshot::read(input, device)?;
                Format::Snapshot(events.into_iter(), assumptions)
            }
            _ => {
                let log = Box::new(LogReader::new(input)?);
                let relabels = log.is_recording().then(Relabels::default);
                Format::Log(log, relabels)
            }
        }))
    }

    /// What it has assumed so far.
    pub fn assumptions(&self) -> Assumptions {
        match &self.0 {
            Format::Log(log, _) => log.assumptions(),
            Format::Snapshot(_, assumptions) => *assumptions,
        }
    }
}

impl Iterator for TraceReader<'_> {
    type Item = Result<Event, TraceError>;

    fn next(&mut self) -> Option<Self::Item> {
        match &mut self.0 {
            Format::Log(log, None) => log.next(),
            Format::Log(log, Some(relabels)) => relabels.next(|| log.next()),
            Format::Snapshot(events, _) => events.next().map(Ok),
        }
    }
}

impl fmt::Debug for TraceReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceReader")
            .field("assumptions", &self.assumptions())
            .finish_non_exhaustive()
    }
}
