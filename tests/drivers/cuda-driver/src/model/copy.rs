//! Copies and fills.

use std::sync::Arc;

use super::Driver;
use super::access::{Agent, Operation, Origin};
use super::contents::Contents;
use super::history::Mode;
use super::storage::{Piece, gather, scatter};
use super::timeline::QueueId;
use crate::status::{Code, Outcome, require};

impl Driver {
    pub fn fill(&mut self, to: usize, byte: u8, len: usize, stream: usize) -> Outcome {
        let queue = self.queue(stream)?;
        let agent = Agent::Kernel(self.timeline.device(queue));
        let target = self.resolve(to, len, agent, Mode::Write)?;
        self.store(queue, agent, Contents::filled(byte, len), target)
    }

    pub fn copy(&mut self, to: usize, from: usize, len: usize, stream: usize) -> Outcome {
        let queue = self.queue(stream)?;
        let agent = Agent::Copy(self.timeline.device(queue));
        let source = self.resolve(from, len, agent, Mode::Read)?;
        let target = self.resolve(to, len, agent, Mode::Write)?;
        require!(
            !source.iter().any(|read| target.iter().any(|written| written.overlaps(read))),
            "the {len} bytes at {from:#x} and at {to:#x} overlap in memory"
        );
        if len > 0 {
            let (reads, writes) = (source, target);
            let effect = Arc::new(|from: &[Piece], to: &[Piece]| scatter(&gather(from), to));
            self.issue(queue, Operation { agent, reads, writes, effect: Some(effect) })?;
        }
        Ok(())
    }

    /// Each end is an address and the context said to own it.
    pub fn copy_between_contexts(
        &mut self,
        to: (usize, usize),
        from: (usize, usize),
        len: usize,
        stream: usize,
    ) -> Outcome {
        let queue = self.queue(stream)?;
        self.forbid_in_capture(queue, Code::CAPTURE_UNSUPPORTED, "cannot copy between contexts")?;
        for (address, context) in [to, from] {
            let device = self.live_context(context)?;
            require!(
                self.region_at(address).is_none_or(|(_, region)| region.device == device),
                "{address:#x} does not belong to the context of device {device}"
            );
        }
        self.copy(to.0, from.0, len, stream)
    }

    /// Calls `stage` for the source's bytes if they are pageable.
    pub fn copy_to_device(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        stream: usize,
        stage: impl FnOnce() -> Vec<u8>,
    ) -> Outcome {
        if len == 0 || self.is_pinned(from)? {
            return self.copy(to, from, len, stream);
        }
        let queue = self.pageable_queue(stream)?;
        let agent = Agent::Copy(self.timeline.device(queue));
        let target = self.resolve(to, len, agent, Mode::Write)?;
        self.store(queue, agent, Contents::from_vec(stage()), target)
    }

    /// Blocks and returns the bytes to store if the destination is pageable.
    pub fn copy_to_host(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        stream: usize,
    ) -> Outcome<Option<Vec<u8>>> {
        if len == 0 || self.is_pinned(to)? {
            return self.copy(to, from, len, stream).map(|()| None);
        }
        let queue = self.pageable_queue(stream)?;
        let agent = Agent::Copy(self.timeline.device(queue));
        let reads = self.resolve(from, len, agent, Mode::Read)?;
        let operation = Operation { agent, reads, writes: Vec::new(), effect: None };
        self.submit(queue, &operation);
        self.block_until(&self.timeline.end_of_queue(queue));
        Ok(Some(gather(&operation.reads).to_vec()))
    }

    fn store(&mut self, queue: QueueId, agent: Agent, bytes: Contents, to: Vec<Piece>) -> Outcome {
        if to.is_empty() {
            return Ok(());
        }
        let (reads, writes) = (Vec::new(), to);
        let effect = Arc::new(move |_: &[Piece], to: &[Piece]| scatter(&bytes, to));
        self.issue(queue, Operation { agent, reads, writes, effect: Some(effect) })
    }

    /// A graph would keep the host pointer, and nothing could tell whether it was still valid.
    fn pageable_queue(&mut self, stream: usize) -> Outcome<QueueId> {
        let queue = self.queue(stream)?;
        self.forbid_in_capture(queue, Code::CAPTURE_UNSUPPORTED, "cannot copy pageable memory")?;
        Ok(queue)
    }

    fn is_pinned(&self, host: usize) -> Outcome<bool> {
        require!(host != 0, "the host pointer is null");
        let origin = self.region_at(host).map(|(_, region)| &region.origin);
        require!(
            matches!(origin, None | Some(Origin::Pinned)),
            "the host pointer {host:#x} is a device address"
        );
        Ok(origin.is_some())
    }
}
