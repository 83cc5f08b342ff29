//! A scope's encoder, with the memory and the values that its commands name.

use super::{
    Binding, ScopeError,
    chunks::{Chunks, Place},
    memory::Memory,
    values::Values,
};
use crate::{
    Error, Pool,
    backend::{BackendError, Wgpu, wgpu::Commands},
};

pub(super) struct Recorder {
    pub encoder: wgpu::CommandEncoder,
    pub memory: Memory,
    pub values: Values,
    /// The bytes that its commands copy to suit the rules for bindings.
    pub staged_bytes: u64,
    /// The error that has left the encoder with half a command.
    pub failure: Option<Error>,
}

impl Recorder {
    pub fn new(pool: &Pool<Wgpu>) -> Result<Self, Error> {
        let encoder = pool.check_for_loss(pool.backend().gpu.encoder())?;
        let (memory, values) = (Memory::new(pool.clone()), Values::new());
        Ok(Self { encoder, memory, values, staged_bytes: 0, failure: None })
    }

    pub fn record(
        &mut self,
        record: impl FnOnce(&mut Commands<'_>, &Chunks) -> Result<(), BackendError>,
    ) -> Result<(), ScopeError> {
        let Memory { pool, chunks, .. } = &self.memory;
        let recorded = pool.backend().copier.record(&mut self.encoder, |it| record(it, chunks));
        let recorded = pool.check_for_loss(recorded);
        Ok(recorded.inspect_err(|error| _ = self.failure.get_or_insert_with(|| error.clone()))?)
    }

    pub fn zero(&mut self, target: Place) -> Result<(), ScopeError> {
        self.record(|commands, chunks| commands.zero(chunks.position(target), target.size as u64))
    }

    /// Copies as many bytes as the smaller place has.
    pub fn copy(&mut self, target: Place, source: Place) -> Result<(), ScopeError> {
        let size = target.size.min(source.size) as u64;
        self.record(|commands, it| commands.copy(it.position(target), it.position(source), size))
    }

    /// The chunks that some bindings lie in so far.
    pub fn chunks_of(
        &mut self,
        bindings: impl IntoIterator<Item = Binding>,
    ) -> Result<Vec<usize>, ScopeError> {
        let places = bindings.into_iter().filter_map(|it| self.values.place_of(it).transpose());
        places.map(|place| Ok(place?.chunk)).collect()
    }

    /// The place of each binding of one command, unless it is empty. An output that has none gets one now, where it can in
    /// a chunk that the command does not use the other way.
    #[track_caller]
    pub fn place(&mut self, bindings: &[Binding]) -> Result<Vec<Option<Place>>, ScopeError> {
        for &binding in bindings.iter().filter(|it| it.size() > 0) {
            if self.values.get(binding)?.place.is_none() {
                let opposite = bindings.iter().filter(|it| it.is_writable != binding.is_writable);
                let avoided = self.chunks_of(opposite.copied())?;
                let value = self.values.get(binding)?;
                value.place = Some(self.memory.take_anywhere(value.size, &avoided)?);
            }
        }
        bindings.iter().map(|&binding| self.values.place_of(binding)).collect()
    }

    /// Records the zeros of the fresh outputs among `bindings`, before a command uses them.
    pub fn clear_fresh(&mut self, bindings: &[Binding]) -> Result<(), ScopeError> {
        for &binding in bindings {
            let value = self.values.get(binding)?;
            if let Some(place) = value.place.filter(|_| value.is_fresh) {
                let size = value.size;
                value.is_fresh = false;
                self.zero(Place { size, ..place })?;
            }
        }
        Ok(())
    }

    /// Like `clear_fresh`, before a command that writes every byte of `target`.
    pub fn prepare_overwrite(&mut self, target: Binding) -> Result<(), ScopeError> {
        let value = self.values.get(target)?;
        value.is_fresh &= target.size() < value.size;
        self.clear_fresh(&[target])
    }
}
