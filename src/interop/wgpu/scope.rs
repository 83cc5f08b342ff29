//! Commands that are not yet submitted, and the buffers that they need.

use super::{
    Binding, Kept, ScopeError,
    chunks::{Origin, Place},
    dispatch,
    kept::Delivery,
    memory::Fallback,
    recorder::Recorder,
    values::Value,
};
use crate::{
    Buffer, Error, Pod, Pool, SharedBuffer, View, ViewMut,
    alloc::Allocation,
    arena::MAX_REQUEST,
    backend::Wgpu,
    buffer::{Extent, equal_lengths},
};
use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Records dispatches and copies, and retains their buffers until it has submitted them.
///
/// ```no_run
/// # use device_buddy::{Pool, backend::Wgpu, interop::wgpu::*};
/// # fn f(pool: &Pool<Wgpu>, double: &wgpu::ComputePipeline) -> Result<(), ScopeError> {
/// let x = pool.alloc_from_slice(&[1.0f32; 64])?;
///
/// let mut scope = CommandScope::new(pool)?;
/// let mut last = scope.read(&x)?;
/// for _ in 0..3 {
///     let next = scope.output::<f32>(64)?;
///     scope.dispatch(double, &[last.read_only(), next], [1, 1, 1])?;
///     scope.release(last)?; // later outputs reuse its memory
///     last = next;
/// }
/// let y = scope.keep::<f32>(last)?;
/// scope.submit()?;
/// assert_eq!(y.into_buffer()?.read_to_vec()?, [8.0; 64]);
/// # Ok(()) }
/// ```
///
/// It borrows a buffer or view for `'a`, or else [holds](Self::hold) it. Only [`submit`](Self::submit)
/// runs its commands: a scope that is dropped or forgotten does nothing. So no memory that it uses can be
/// freed under it:
///
/// ```compile_fail,E0505
/// # use device_buddy::{Buffer, backend::Wgpu, interop::wgpu::*};
/// fn free_early(pool: &device_buddy::Pool<Wgpu>, x: Buffer<f32, Wgpu>) -> Result<(), ScopeError> {
///     let mut scope = CommandScope::new(pool)?;
///     scope.read(&x)?;
///     drop(x);
///     scope.submit()
/// }
/// ```
///
/// Nor can a buffer's own copies, which are submitted at once, overtake its commands:
///
/// ```compile_fail,E0502
/// # use device_buddy::{Buffer, backend::Wgpu, interop::wgpu::*};
/// fn overtake(pool: &device_buddy::Pool<Wgpu>, mut x: Buffer<f32, Wgpu>) -> Result<(), ScopeError> {
///     let mut scope = CommandScope::new(pool)?;
///     scope.read(&x)?;
///     x.set_zero()?;
///     scope.submit()
/// }
/// ```
///
/// Nor can scratch memory or a workspace's slot pass to its next user:
///
/// ```compile_fail,E0499
/// # use device_buddy::{Pool, backend::Wgpu, interop::wgpu::*, workspace::Scratch};
/// fn pop_early(pool: &Pool<Wgpu>, mut scratch: Scratch<Wgpu>) -> Result<(), ScopeError> {
///     let mut scope = CommandScope::new(pool)?;
///     scope.write(scratch.frame().push::<f32>(64)?)?;
///     scratch.frame();
///     scope.submit()
/// }
/// ```
#[must_use = "its commands run only if it is submitted"]
pub struct CommandScope<'a> {
    recorder: Recorder,
    shared: Vec<Arc<Allocation<Wgpu>>>,
    kept: Vec<(Allocation<Wgpu>, Delivery)>,
    borrowed: PhantomData<View<'a, u8, Wgpu>>,
}

impl<'a> CommandScope<'a> {
    /// An empty scope on the device of `pool`, from which it also takes its outputs. It accepts the
    /// buffers of any pool on that device.
    pub fn new(pool: &Pool<Wgpu>) -> Result<Self, ScopeError> {
        let (recorder, shared, kept) = (Recorder::new(pool)?, Vec::new(), Vec::new());
        Ok(Self { recorder, shared, kept, borrowed: PhantomData })
    }

    /// Borrows a buffer or a view, read-only.
    pub fn read<T: Pod>(
        &mut self,
        buffer: impl Into<View<'a, T, Wgpu>>,
    ) -> Result<Binding, ScopeError> {
        let View { allocation, extent } = buffer.into();
        Ok(self.bind(allocation, extent)?.read_only())
    }

    /// Borrows a buffer or a view, writable.
    pub fn write<T: Pod>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T, Wgpu>>,
    ) -> Result<Binding, ScopeError> {
        let ViewMut { allocation, extent } = buffer.into();
        self.bind(allocation, extent)
    }

    /// Takes a buffer, writable, and frees it when the scope ends, or at once if this fails.
    pub fn hold<T: Pod>(&mut self, buffer: Buffer<T, Wgpu>) -> Result<Binding, ScopeError> {
        let binding = self.bind(&buffer.allocation, buffer.extent)?;
        let value = self.recorder.values.get(binding)?;
        value.is_owned = true;
        value.place.inspect(|&place| self.recorder.memory.adopt(buffer.allocation, place));
        Ok(binding)
    }

    /// Becomes another owner of a shared buffer, read-only, so that yours can be dropped meanwhile.
    pub fn share<T: Pod>(&mut self, buffer: &SharedBuffer<T, Wgpu>) -> Result<Binding, ScopeError> {
        let binding = self.bind(&buffer.allocation, buffer.extent)?;
        self.shared.push(Arc::clone(&buffer.allocation));
        Ok(binding.read_only())
    }

    /// Takes a range of a `wgpu::Buffer` of your own, writable. wgpu checks its usages and its device.
    pub fn import(&mut self, slice: wgpu::BufferSlice<'_>) -> Result<Binding, ScopeError> {
        let too_large = |_| Error::TooLarge { len: usize::MAX, element_size: 1 };
        let end = usize::try_from(slice.offset() + slice.size()).map_err(too_large)?;
        let chunk = self.recorder.memory.chunks.index_of(slice.buffer(), || Origin::Import);
        let (start, size) = (slice.offset() as usize, end - slice.offset() as usize);
        let place = Some(Place { chunk, start, size });
        Ok(self.recorder.values.add(Value { size, place, is_owned: false, is_fresh: false }))
    }

    /// `len` zeros for a shader or a copy to write. They last until they are [released](Self::release) or the scope ends,
    /// unless they are [kept](Self::keep).
    ///
    /// Their memory is taken by the first command that uses them, away from that command's inputs. So it is that
    /// call which fails if there is none.
    pub fn output<T: Pod>(&mut self, len: usize) -> Result<Binding, ScopeError> {
        let size = len.checked_mul(size_of::<T>()).filter(|&size| size <= MAX_REQUEST);
        let size = size.ok_or(Error::TooLarge { len, element_size: size_of::<T>() })?;
        Ok(self.recorder.values.add(Value { size, place: None, is_owned: true, is_fresh: true }))
    }

    /// Like [`output`](Self::output), but its memory is taken now, in a chunk that none of `apart_from` lies in.
    #[track_caller]
    pub fn temporary<T: Pod>(
        &mut self,
        len: usize,
        apart_from: &[Binding],
    ) -> Result<Binding, ScopeError> {
        self.recorder.place(apart_from)?;
        let avoided = self.recorder.chunks_of(apart_from.iter().copied())?;
        let room = self.output::<T>(len)?;
        if room.size() > 0 {
            let place = self.recorder.memory.take(room.size(), &avoided, Fallback::None)?;
            self.recorder.values.get(room)?.place = Some(place);
        }
        Ok(room)
    }

    /// A read-only copy of what `source` holds at this point, in a chunk that none of `apart_from` lies
    /// in. One copy can so serve several dispatches, each of which would stage its own.
    #[track_caller]
    pub fn staged(
        &mut self,
        source: Binding,
        apart_from: &[Binding],
    ) -> Result<Binding, ScopeError> {
        self.recorder.values.get(source)?;
        let room = self.temporary::<u8>(source.size(), apart_from)?;
        self.copy(room, source)?;
        self.recorder.staged_bytes += source.size() as u64;
        Ok(room.read_only())
    }

    /// Says that no later command uses the buffer that `binding` is of, or any part of it. If the scope owns that buffer,
    /// its later outputs reuse the memory.
    pub fn release(&mut self, binding: Binding) -> Result<(), ScopeError> {
        let Value { place, is_owned, .. } = self.recorder.values.remove(binding)?;
        place.filter(|_| is_owned).inspect(|&place| self.recorder.memory.give_back(place));
        Ok(())
    }

    /// Has all of an output or a held buffer outlive the scope. The binding stays usable, and the result has what the last
    /// command leaves there. It is of the scope's pool and budget, and is copied if it has no such block to itself.
    #[track_caller]
    pub fn keep<T: Pod>(&mut self, binding: Binding) -> Result<Kept<T>, ScopeError> {
        let recorder = &mut self.recorder;
        let &mut Value { size, place, is_owned, is_fresh } = recorder.values.get(binding)?;
        if !is_owned || binding.size() != size {
            return Err(ScopeError::NotOwned);
        }
        let len = Extent::<u8>::new(0, size).cast::<T>()?.len;
        let exact = place.filter(|it| it.size == size);
        let (block, own) = match exact.and_then(|it| Some((recorder.memory.hand_over(it)?, it))) {
            Some((block, own)) => (block, Some(own)),
            None if size == 0 => (recorder.memory.pool.alloc_bytes(0)?.allocation, None),
            None => {
                let (block, own) = recorder.memory.allocate(size, &[], Fallback::None)?;
                place.filter(|_| !is_fresh).map_or(Ok(()), |old| recorder.copy(own, old))?;
                place.inspect(|&old| recorder.memory.give_back(old));
                (block, Some(own))
            }
        };
        *recorder.values.get(binding)? = Value { size, place: own, is_owned: false, is_fresh };
        let delivery = Delivery::default();
        self.kept.push((block, Arc::clone(&delivery)));
        recorder.clear_fresh(&[binding])?;
        Ok(Kept { delivery, extent: Extent::new(own.map_or(0, |it| it.start), len) })
    }

    /// Records setting every byte to zero.
    #[track_caller]
    pub fn zero(&mut self, target: Binding) -> Result<(), ScopeError> {
        if self.target(target)?.is_fresh {
            return Ok(());
        }
        let place = self.recorder.values.place_of(target)?;
        place.map_or(Ok(()), |place| self.recorder.zero(place))
    }

    /// Records a copy between equal sizes. They may be any bytes, and may share a chunk. The target
    /// comes first, as in an assignment and unlike in wgpu.
    #[track_caller]
    pub fn copy(&mut self, target: Binding, source: Binding) -> Result<(), ScopeError> {
        self.target(target)?;
        self.recorder.values.get(source)?;
        equal_lengths(source.size(), target.size())?;
        let [Some(to), Some(from)] = self.recorder.place(&[target, source.read_only()])?[..] else {
            return Ok(());
        };
        if to.overlaps(from) {
            return Err(ScopeError::Overlap);
        }
        self.recorder.clear_fresh(&[source])?;
        self.recorder.prepare_overwrite(target)?;
        self.recorder.copy(to, from)
    }

    /// Records a dispatch, with `bindings` as `@group(0)` and `@binding(0)`, `@binding(1)` and so on.
    ///
    /// Pass a read-only binding where the shader has `read` or `uniform`, and a writable one where it has
    /// `read_write`. A read-only binding there is refused, as [`ScopeError::DeclaredWritable`].
    ///
    /// Pooled buffers that wgpu cannot bind where they lie pass through a copy, which counts in
    /// [`Stats::staged_bytes`](crate::Stats::staged_bytes). The shader sees a size that is not whole words padded with zeros.
    ///
    /// wgpu keeps a shader's indices within each binding, though WebGPU itself promises only the chunk.
    #[track_caller]
    pub fn dispatch(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        bindings: &[Binding],
        [x, y, z]: [u32; 3],
    ) -> Result<(), ScopeError> {
        self.compute_pass(pipeline, bindings, |pass| pass.dispatch_workgroups(x, y, z))
    }

    /// Like [`dispatch`](Self::dispatch), but once the pipeline and group 0 are set, `record` does the
    /// rest: further groups, immediates and the dispatches.
    #[track_caller]
    pub fn compute_pass(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        bindings: &[Binding],
        record: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) -> Result<(), ScopeError> {
        dispatch::compute_pass(&mut self.recorder, pipeline, bindings, record)
    }

    /// Lends the encoder and the `wgpu::Buffer`s behind `bindings`, for render passes, texture copies and
    /// whatever else the scope has no method for. Nothing is staged, and wgpu's errors in `record` go to the device's handler.
    ///
    /// # Safety
    ///
    /// Each `wgpu::Buffer` is a whole chunk. It can be cloned, and it reaches every other buffer in the
    /// chunk, live or freed. wgpu keeps that from being undefined behaviour, but the pool's promises rest
    /// on these:
    ///
    /// - Only the given ranges are used, and read-only ones are not written. No chunk is destroyed.
    /// - They, and bind groups made of them, are used only in commands of a scope that retains those ranges,
    ///   and not after it has released or kept them.
    /// - The encoder is not swapped for another.
    #[track_caller]
    pub unsafe fn with_raw<const N: usize, R>(
        &mut self,
        bindings: [Binding; N],
        record: impl FnOnce(&mut wgpu::CommandEncoder, [wgpu::BufferBinding<'_>; N]) -> R,
    ) -> Result<R, ScopeError> {
        let places = self.recorder.place(&bindings)?.into_iter().enumerate();
        let places = places.map(|(index, place)| place.ok_or(ScopeError::Empty { index }));
        let places = places.collect::<Result<Vec<_>, _>>()?;
        self.recorder.clear_fresh(&bindings)?;
        let Recorder { encoder, memory, .. } = &mut self.recorder;
        Ok(record(encoder, std::array::from_fn(|index| memory.chunks.range(places[index]))))
    }

    /// Submits the commands, and lets go of the buffers. It does not wait: later work follows on the queue.
    ///
    /// wgpu makes most of its checks only now. If one fails, none of the commands runs.
    pub fn submit(self) -> Result<(), ScopeError> {
        let Recorder { encoder, memory, staged_bytes, failure, .. } = self.recorder;
        failure.map_or(Ok(()), Err)?;
        memory.pool.check_for_loss(memory.pool.backend().gpu.submit(Some(encoder)))?;
        memory.pool.core().staged_bytes.fetch_add(staged_bytes, Relaxed);
        self.kept.into_iter().for_each(|(block, delivery)| *delivery.lock() = Some(block));
        Ok(())
    }

    fn bind<T>(
        &mut self,
        block: &Allocation<Wgpu>,
        extent: Extent<T>,
    ) -> Result<Binding, ScopeError> {
        let size = extent.size();
        let place = self.recorder.memory.locate(block, extent.address, size)?;
        Ok(self.recorder.values.add(Value { size, place, is_owned: false, is_fresh: false }))
    }

    fn target(&mut self, binding: Binding) -> Result<&mut Value, ScopeError> {
        let value = self.recorder.values.get(binding)?;
        if binding.is_writable { Ok(value) } else { Err(ScopeError::ReadOnly) }
    }
}

impl fmt::Debug for CommandScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandScope").finish_non_exhaustive()
    }
}
