//! A block's label, details and frames, as keys of a snapshot's record.

use super::pickler::{Pickler, Stored};
use crate::trace::{
    details,
    record::{Allocated, Frame, frames_of},
};
use hashbrown::HashMap;
use std::io::{self, Write};

/// Writes each list of frames once: a long run has few that differ.
#[derive(Default)]
pub struct OriginWriter {
    lists: HashMap<Vec<Frame>, Stored, ahash::RandomState>,
    /// For blocks with a backtrace, which is slow to read. They outlive the writer.
    blocks: HashMap<*const Allocated, Stored, ahash::RandomState>,
}

impl OriginWriter {
    pub fn write(
        &mut self,
        out: &mut Pickler<impl Write>,
        block: Option<&Allocated>,
    ) -> io::Result<()> {
        if let Some(label) = block.and_then(Allocated::label) {
            out.key("user_metadata")?.text(&label)?;
        }
        if let Some(block) = block {
            out.key(details::KEY)?.text(&block.details.to_string())?;
        }
        out.key("frames")?;
        let traced = block.filter(|it| it.backtrace.is_some()).map(std::ptr::from_ref);
        if let Some(&stored) = traced.and_then(|block| self.blocks.get(&block)) {
            return out.recall(stored);
        }
        let stored = self.write_frames(out, block.map(frames_of).unwrap_or_default())?;
        self.blocks.extend(traced.map(|block| (block, stored)));
        Ok(())
    }

    fn write_frames(
        &mut self,
        out: &mut Pickler<impl Write>,
        frames: Vec<Frame>,
    ) -> io::Result<Stored> {
        if let Some(&stored) = self.lists.get(&frames) {
            return out.recall(stored).map(|()| stored);
        }
        out.list(&frames, |out, frame| {
            out.dict(|out| {
                out.key("filename")?.text(&frame.file)?;
                out.key("name")?.text(&frame.name)?;
                out.key("line")?.number(frame.line.into())
            })
        })?;
        out.store().inspect(|&stored| _ = self.lists.insert(frames, stored))
    }
}
