//! A replay as one self-contained web page.

mod addresses;
mod block;
mod census;
mod curves;
mod data;
mod html;
mod labels;
mod peak;
mod sample;
#[cfg(test)]
mod tests;

use self::{block::Block, census::Census, curves::Curves, peak::Peak, sample::Sample};
use std::{io, sync::Arc};

/// What happened during a replay, kept for [`write_html`](Self::write_html).
///
/// Its memory grows with the blocks that are live at once, and not with the number of events.
#[derive(Debug, Default)]
pub struct Timeline {
    /// How many there have been, which is also the number of the next.
    events: u64,
    /// By slot.
    live: Vec<Option<Block>>,
    live_bytes: u64,
    curves: Curves,
    peak: Peak,
    /// Of freed blocks. The live ones join a copy when the page is written.
    sample: Sample,
    /// Of freed blocks, likewise.
    census: Census,
}

impl Timeline {
    /// A timeline with no events.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forgets any earlier run. The first series is our pool, and the others are models.
    pub(super) fn start(&mut self, series: &[&str]) {
        *self = Self { curves: Curves::new(series), ..Self::default() };
    }

    /// `slot` pairs a free with its allocation, and `origin` is a label or call site. `reserved`
    /// has each series' bytes after this event, or `None` once a model has run out of memory.
    pub(super) fn allocate(
        &mut self,
        slot: usize,
        address: u64,
        size: usize,
        origin: Option<&Arc<str>>,
        reserved: &[Option<usize>],
    ) {
        if slot >= self.live.len() {
            self.live.resize(slot + 1, None);
        }
        let size = size as u64;
        self.live[slot] = Some(Block { born: self.events, address, size, origin: origin.cloned() });
        self.live_bytes += size;
        self.peak.allocated(self.events, self.live_bytes);
        self.end_event(reserved);
    }

    pub(super) fn free(&mut self, slot: usize, reserved: &[Option<usize>]) {
        if let Some(block) = self.live.get_mut(slot).and_then(Option::take) {
            self.live_bytes -= block.size;
            self.census.count(&block, self.events);
            self.sample.offer(&block, self.events);
            self.peak.freed(block);
        }
        self.end_event(reserved);
    }

    /// Writes a page that opens offline, of under 5 MB.
    ///
    /// After a run that failed, `note` says why it stopped, and the page shows it up to there.
    pub fn write_html(
        &self,
        title: &str,
        note: Option<&str>,
        output: impl io::Write,
    ) -> io::Result<()> {
        html::write(&data::collect(self, title, note), output)
    }

    fn end_event(&mut self, reserved: &[Option<usize>]) {
        self.curves.record(self.events, self.live_bytes, reserved);
        self.events += 1;
    }

    fn live_blocks(&self) -> impl Iterator<Item = &Block> {
        self.live.iter().flatten()
    }
}
