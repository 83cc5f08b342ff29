//! Moving bytes between the host and the device, in parts that bound the staging memory.

use super::{Position, WORD, commands::Copier, words::parts};
use crate::backend::BackendError;
use wgpu::BufferUsages;

const MAX_PART: u64 = 4 << 20;

impl Copier {
    /// The size of one part of a transfer: whole words, which still fit a buffer together with the
    /// words at their two edges.
    fn part_size(&self) -> u64 {
        (MAX_PART.min(self.gpu.limits.max_buffer_size) / WORD).saturating_sub(1).max(1) * WORD
    }

    pub(super) fn write(&self, target: Position<'_>, source: &[u8]) -> Result<(), BackendError> {
        let mut in_flight = None;
        for (at, size) in parts(source.len() as u64, self.part_size()) {
            let staged = self.gpu.upload(target.lead(), &source[at as usize..][..size as usize])?;
            let from = Position::start_of(&staged).skip(target.lead());
            let submitted = self.run(|commands| commands.copy(target.skip(at), from, size))?;
            in_flight.replace(submitted).map_or(Ok(()), |earlier| self.gpu.wait(&earlier))?;
        }
        Ok(())
    }

    pub(super) fn fill(
        &self,
        target: Position<'_>,
        size: u64,
        value: u8,
    ) -> Result<(), BackendError> {
        let staged =
            self.gpu.upload(target.lead(), &vec![value; size.min(self.part_size()) as usize])?;
        let from = Position::start_of(&staged).skip(target.lead());
        let submitted = self.run(|commands| {
            parts(size, self.part_size())
                .try_for_each(|(at, size)| commands.copy(target.skip(at), from, size))
        });
        submitted.map(drop)
    }

    pub(super) fn read(&self, source: Position<'_>, target: &mut [u8]) -> Result<(), BackendError> {
        let (_, room) = source.covering(self.part_size().min(target.len() as u64));
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staged = self.gpu.create_buffer("device-buddy download", room, usage)?;
        for (at, size) in parts(target.len() as u64, self.part_size()) {
            let (from, words) = source.skip(at).covering(size);
            let submitted = self.run(|commands| {
                commands.copy_words(Position::start_of(&staged), from, words);
                Ok(())
            })?;
            self.gpu.map(&staged, &submitted)?;
            let target = &mut target[at as usize..][..size as usize];
            let copied = self.gpu.guard("Buffer::unmap", || {
                let copied = staged.get_mapped_range(..).map(|all| {
                    target.copy_from_slice(&all[source.lead() as usize..][..size as usize]);
                });
                staged.unmap();
                copied
            })?;
            copied.map_err(|error| self.gpu.mapping_failed(error))?;
        }
        Ok(())
    }

    /// Devices share no memory, so this goes through the host.
    pub(super) fn copy_from_device(
        &self,
        target: Position<'_>,
        other: &Self,
        source: Position<'_>,
        size: u64,
    ) -> Result<(), BackendError> {
        let mut bytes = vec![0; size.min(MAX_PART) as usize];
        parts(size, MAX_PART).try_for_each(|(at, size)| {
            let bytes = &mut bytes[..size as usize];
            other.read(source.skip(at), bytes)?;
            self.write(target.skip(at), bytes)
        })
    }
}
