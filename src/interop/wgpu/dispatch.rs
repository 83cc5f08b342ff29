//! Recording one compute pass, with the copies that wgpu's rules for bindings make necessary.

use super::{
    Binding, ScopeError,
    chunks::Place,
    memory::Memory,
    recorder::Recorder,
    staging::{self, Operand},
};
use crate::backend::{Wgpu, wgpu::WORD};

#[track_caller]
pub(super) fn compute_pass(
    recorder: &mut Recorder,
    pipeline: &wgpu::ComputePipeline,
    bindings: &[Binding],
    record: impl FnOnce(&mut wgpu::ComputePass<'_>),
) -> Result<(), ScopeError> {
    let (places, Memory { pool, chunks, .. }) = (recorder.place(bindings)?, &recorder.memory);
    let operands = staging::choose(bindings, &places, chunks, &pool.backend().gpu.limits)?;
    let mut rooms = Vec::new();
    let outcome = stage(&mut recorder.memory, &operands, &mut rooms).and_then(|bound| {
        let group = bind_group(&recorder.memory, pipeline, &bound)?;
        recorder.clear_fresh(bindings)?;
        let staged = || operands.iter().zip(&bound).filter(|(own, _)| own.is_staged);
        for (own, room) in staged() {
            // The rest of its last word would show an earlier owner's bytes.
            if room.place.size > own.place.size {
                let start = room.place.end() - WORD as usize;
                recorder.zero(Place { start, size: WORD as usize, ..room.place })?;
            }
            recorder.copy(room.place, own.place)?;
            recorder.staged_bytes += own.cost() as u64;
        }
        run(recorder, pipeline, &group, record)?;
        let mut outputs = staged().filter(|(own, _)| own.is_writable);
        outputs.try_for_each(|(own, room)| recorder.copy(own.place, room.place))
    });
    rooms.into_iter().for_each(|room| recorder.memory.give_back(room));
    outcome
}

/// The operands as they are bound. It adds the places that it takes to `rooms`.
#[track_caller]
fn stage(
    memory: &mut Memory,
    operands: &[Operand],
    rooms: &mut Vec<Place>,
) -> Result<Vec<Operand>, ScopeError> {
    let mut bound = operands.to_vec();
    for at in (0..operands.len()).filter(|&at| operands[at].is_staged) {
        let Operand { place: Place { size, .. }, is_writable, .. } = operands[at];
        let opposite = bound.iter().filter(|it| it.is_writable != is_writable && !it.is_staged);
        let room =
            memory.take_for_staging(size, &Vec::from_iter(opposite.map(|it| it.place.chunk)))?;
        rooms.push(room);
        let place = Place { size: size.next_multiple_of(WORD as usize), ..room };
        bound[at] = Operand { place, is_writable, is_staged: false };
    }
    Ok(bound)
}

fn bind_group(
    Memory { pool, chunks, .. }: &Memory,
    pipeline: &wgpu::ComputePipeline,
    bound: &[Operand],
) -> Result<wgpu::BindGroup, ScopeError> {
    let ranges = Vec::from_iter(bound.iter().map(|it| chunks.range(it.place)));
    let Wgpu { gpu, access, .. } = pool.backend();
    let group = pool.check_for_loss(gpu.guard("Device::create_bind_group", || {
        gpu.bind_group(&pipeline.get_bind_group_layout(0), &ranges)
    }))?;
    if bound.iter().any(|it| !it.is_writable) {
        let declared = pool.check_for_loss(access.writable_bindings(gpu, pipeline, &ranges))?;
        let mut pairs = bound.iter().zip(&*declared);
        if let Some(index) = pairs.position(|(it, &can_write)| can_write && !it.is_writable) {
            return Err(ScopeError::DeclaredWritable { index });
        }
    }
    Ok(group)
}

fn run(
    recorder: &mut Recorder,
    pipeline: &wgpu::ComputePipeline,
    group: &wgpu::BindGroup,
    record: impl FnOnce(&mut wgpu::ComputePass<'_>),
) -> Result<(), ScopeError> {
    let mut pass = None;
    recorder.record(|commands, _| {
        let begun = commands.encoder.begin_compute_pass(&Default::default());
        let pass = pass.insert(begun.forget_lifetime());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, group, &[]);
        Ok(())
    })?;
    // Outside the guard, so that the caller's panics stay the caller's.
    pass.as_mut().map(record);
    recorder.record(|_, _| {
        drop(pass);
        Ok(())
    })
}
