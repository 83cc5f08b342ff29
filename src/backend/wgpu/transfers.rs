//! Moving bytes between the host and the device, in pieces that bound the staging memory.

use super::{Gpu, Place, WORD, commands::pieces};
use crate::backend::BackendError;
use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};
use wgpu::BufferUsages;

const PIECE: u64 = 4 << 20;

impl Gpu {
    /// Whole words, which still fit a buffer together with the words at their two edges.
    fn piece(&self) -> u64 {
        (PIECE.min(self.limits.max_buffer_size) / WORD).saturating_sub(1).max(1) * WORD
    }

    /// A buffer to copy from, with `bytes` after `lead` others. `Queue::write_buffer` would lose the
    /// device where this runs out of memory.
    pub(super) fn upload(&self, lead: u64, bytes: &[u8]) -> Result<wgpu::Buffer, BackendError> {
        let size = (lead + bytes.len() as u64).next_multiple_of(WORD);
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let buffer = self.create_buffer("device-buddy upload", size, usage)?;
        let written = self.guard("Buffer::unmap", || {
            let within = lead as usize..lead as usize + bytes.len();
            let written = buffer
                .get_mapped_range_mut(..)
                .map(|mut all| all.slice(within).copy_from_slice(bytes));
            buffer.unmap();
            written
        })?;
        written.map(|()| buffer).map_err(|error| self.mapping_failed(error))
    }

    pub(super) fn write(&self, target: Place<'_>, source: &[u8]) -> Result<(), BackendError> {
        let mut in_flight = None;
        for (at, size) in pieces(source.len() as u64, self.piece()) {
            let staged = self.upload(target.lead(), &source[at as usize..][..size as usize])?;
            let from = Place::start_of(&staged).skip(target.lead());
            let submitted = self.run(|commands| commands.copy(target.skip(at), from, size))?;
            in_flight.replace(submitted).map_or(Ok(()), |earlier| self.wait(&earlier))?;
        }
        Ok(())
    }

    pub(super) fn fill(&self, target: Place<'_>, size: u64, value: u8) -> Result<(), BackendError> {
        let staged = self.upload(target.lead(), &vec![value; size.min(self.piece()) as usize])?;
        let from = Place::start_of(&staged).skip(target.lead());
        let submitted = self.run(|commands| {
            pieces(size, self.piece())
                .try_for_each(|(at, size)| commands.copy(target.skip(at), from, size))
        });
        submitted.map(drop)
    }

    pub(super) fn read(&self, source: Place<'_>, target: &mut [u8]) -> Result<(), BackendError> {
        let (_, room) = source.covering(self.piece().min(target.len() as u64));
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staged = self.create_buffer("device-buddy download", room, usage)?;
        for (at, size) in pieces(target.len() as u64, self.piece()) {
            let (from, words) = source.skip(at).covering(size);
            let submitted = self.run(|commands| {
                commands.copy_words(Place::start_of(&staged), from, words);
                Ok(())
            })?;
            self.map(&staged, &submitted)?;
            let target = &mut target[at as usize..][..size as usize];
            let copied = self.guard("Buffer::unmap", || {
                let copied = staged.get_mapped_range(..).map(|all| {
                    target.copy_from_slice(&all[source.lead() as usize..][..size as usize]);
                });
                staged.unmap();
                copied
            })?;
            copied.map_err(|error| self.mapping_failed(error))?;
        }
        Ok(())
    }

    /// Devices share no memory, so this goes through the host.
    pub(super) fn copy_from_device(
        &self,
        target: Place<'_>,
        other: &Gpu,
        source: Place<'_>,
        size: u64,
    ) -> Result<(), BackendError> {
        let mut bytes = vec![0; size.min(PIECE) as usize];
        pieces(size, PIECE).try_for_each(|(at, size)| {
            let bytes = &mut bytes[..size as usize];
            other.read(source.skip(at), bytes).map_err(|error| match error {
                // That would poison the pool of this device, which is well.
                BackendError::Lost { .. } => {
                    BackendError::Other("the source's device is lost".into())
                }
                error => error,
            })?;
            self.write(target.skip(at), bytes)
        })
    }

    fn map(
        &self,
        buffer: &wgpu::Buffer,
        last_use: &wgpu::SubmissionIndex,
    ) -> Result<(), BackendError> {
        let (sender, receiver) = mpsc::channel();
        self.guard("Buffer::map_async", || {
            buffer.map_async(wgpu::MapMode::Read, .., move |mapped| _ = sender.send(mapped));
        })?;
        loop {
            self.wait(last_use)?;
            // Another thread's poll may have taken the callback, and not have called it yet.
            match receiver.recv_timeout(Duration::from_millis(1)) {
                Ok(mapped) => return mapped.map_err(|error| self.mapping_failed(error)),
                Err(RecvTimeoutError::Timeout) => _ = self.submit(None)?,
                Err(error) => return Err(self.mapping_failed(error)),
            }
        }
    }

    fn mapping_failed(&self, error: impl std::error::Error) -> BackendError {
        self.unless_lost("Buffer::map_async", BackendError::Other(error.to_string().into()))
    }
}
