//! Copies and fills.

use super::Driver;
use super::access::{Agent, Origin};
use super::contents::Contents;
use super::history::Mode;
use super::storage::{Piece, gather, scatter};
use super::timeline::QueueId;
use crate::status::{Outcome, require};

impl Driver {
    pub fn fill(&mut self, to: usize, byte: u8, len: usize, stream: usize) -> Outcome {
        let queue = self.queue(stream)?;
        let agent = Agent::Kernel(self.timeline.device(queue));
        let target = self.resolve(to, len, agent, Mode::Write)?;
        self.enqueue_store(queue, Contents::filled(byte, len), target);
        Ok(())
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
            let (reads, writes) = (source.clone(), target.clone());
            let action = Box::new(move || scatter(&gather(&source), &target));
            self.enqueue(queue, &reads, &writes, Some(action));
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
        let queue = self.queue(stream)?;
        let target =
            self.resolve(to, len, Agent::Copy(self.timeline.device(queue)), Mode::Write)?;
        self.enqueue_store(queue, Contents::from_vec(stage()), target);
        Ok(())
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
        let queue = self.queue(stream)?;
        let source =
            self.resolve(from, len, Agent::Copy(self.timeline.device(queue)), Mode::Read)?;
        self.enqueue(queue, &source, &[], None);
        self.block_until(&self.timeline.end_of_queue(queue));
        Ok(Some(gather(&source).to_vec()))
    }

    fn enqueue_store(&mut self, queue: QueueId, contents: Contents, target: Vec<Piece>) {
        if !target.is_empty() {
            let writes = target.clone();
            self.enqueue(queue, &[], &writes, Some(Box::new(move || scatter(&contents, &target))));
        }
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
