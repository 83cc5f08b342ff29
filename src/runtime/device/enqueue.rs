//! Queueing one node on a device: its inputs' copies, its function, and its outputs' copies.

use super::{
    Device,
    function::{AnyResources, Call, PendingWork, Wait},
    hardware::{AnyBuffer, Hardware, Streams, follow},
    transfer::transfer,
    value_buffer::ValueBuffer,
    values::{Input, Origin, Output},
};
use crate::{
    Budget, BudgetUsage, StreamView,
    runtime::{RuntimeError, error::catch_panic_in},
    sync::CachePadded,
    sync::Mutex,
    workspace::{Arg, Id, Lease, Workspace},
};
use std::{any::Any, sync::Arc};

pub(super) struct Resources<B: Device> {
    /// One context for each runner. Eviction empties them.
    pub contexts: Vec<CachePadded<Mutex<Option<WorkerContext<B>>>>>,
    pub hardware: Arc<Hardware<B>>,
    pub budget: Budget<B>,
}

pub(super) struct WorkerContext<B: Device> {
    pub lease: Lease<B>,
    pub prepared: Arc<[PreparedFunction<B>]>,
    /// Each function's persistent slots, bound to the lease's stream.
    pub kept: Vec<Arc<StreamView<B>>>,
}

pub(super) struct PreparedFunction<B: Device> {
    pub workspace: Workspace<B>,
    pub constants: Vec<(Id, ValueBuffer<B>, usize)>,
    pub has_args: bool,
}

/// Which of a runner's copy streams a node has used.
#[derive(Default)]
struct Copies {
    uploads: bool,
    downloads: bool,
}

impl<B: Device> AnyResources for Resources<B> {
    fn enqueue(&self, call: &Call<'_>) -> PendingWork {
        let (Call { device, function, run, runner, .. }, mut copies) = (*call, Copies::default());
        let streams = &self.hardware.streams[runner];
        let outcome = catch_panic_in(&function.name, || {
            let context = self.contexts[runner].lock();
            let context = context.as_ref().expect("a run keeps its networks");
            if context.prepared[function.index].has_args {
                self.call_with_args(call, context, &mut copies)
            } else {
                context.run(call, &mut []).map_err(|error| device.health.check_for_loss(error))
            }
        });
        if let Err(error) = outcome {
            run.fail(error);
        }

        match (streams.compute.backend().fence(streams.compute.home_stream())?, copies) {
            (None, Copies { uploads: false, downloads: false }) => Ok(None),
            (end, copies) => self.pending_work_on(streams, end, copies),
        }
    }

    fn usage(&self) -> BudgetUsage {
        self.budget.usage()
    }

    fn unload(&self) {
        drop(Vec::from_iter(self.contexts.iter().map(|context| context.lock().take())));
    }
}

impl<B: Device> Resources<B> {
    /// Builds the wait for the streams that a node has used. `end` is the fence of the compute
    /// stream.
    #[inline(never)]
    fn pending_work_on(
        &self,
        streams: &Streams<B>,
        end: Option<B::Fence>,
        copies: Copies,
    ) -> PendingWork {
        let mut ends = Vec::from_iter(end);
        for (stream, is_used) in
            [(&streams.upload, copies.uploads), (&streams.download, copies.downloads)]
        {
            ends.extend(if is_used { stream.backend().fence(stream.home_stream())? } else { None });
        }
        Ok((!ends.is_empty()).then(|| {
            let hardware = Arc::clone(&self.hardware);
            Box::new(move || ends.iter().try_for_each(|end| hardware.pool.backend().wait(end)))
                as Wait
        }))
    }

    #[inline(never)]
    fn call_with_args(
        &self,
        call: &Call<'_>,
        context: &WorkerContext<B>,
        copies: &mut Copies,
    ) -> Result<(), RuntimeError> {
        let Call { device, run, runner, .. } = *call;
        self.fetch_inputs(call, copies)
            .map_err(|error| run.check_copy_for_loss(call.node, error))?;
        // Only an error of the computation is sure to be this device's own. A copy involves two.
        context.compute(call).map_err(|error| device.health.check_for_loss(error))?;
        download_outputs(call, &self.hardware.streams[runner], copies)
            .map_err(|error| run.check_copy_for_loss(call.node, error))
    }

    /// Uploads the inputs that were produced elsewhere. A value's first reader on a device does so
    /// for all its readers there.
    fn fetch_inputs(&self, call: &Call<'_>, copies: &mut Copies) -> Result<(), RuntimeError> {
        let (runner, streams) = (call.runner, &self.hardware.streams);
        let mut uploaders = Vec::new();
        for Input { value, cell, size: len, origin } in call.inputs() {
            let Some(origin) = origin else { continue };
            let mut last_upload = cell.last_upload.lock();
            let uploader = match *last_upload {
                Some((uploaded, uploader)) if uploaded == value => uploader,
                _ => {
                    copies.uploads = true;
                    let mut buffer = cell.buffer.write();
                    own_mut::<B>(&mut buffer).fill_on(&streams[runner].upload, len, |target| {
                        match origin {
                            Origin::Input(it) => {
                                transfer(B::target(target), held(&it.read()).source())
                            }
                            Origin::Device(it) => {
                                transfer(B::target(target), held(&it.buffer.read()).source(len))
                            }
                        }
                    })?;
                    last_upload.insert((value, runner)).1
                }
            };
            if !uploaders.contains(&uploader) {
                uploaders.push(uploader);
            }
        }
        Ok(uploaders
            .iter()
            .try_for_each(|&at| follow(&streams[runner].compute, &streams[at].upload))?)
    }
}

impl<B: Device> WorkerContext<B> {
    #[inline(always)]
    fn run(&self, call: &Call<'_>, args: &mut [Arg<'_, B>]) -> Result<(), RuntimeError> {
        let index = call.function.index;
        Ok(self.prepared[index].workspace.run_bound(&self.lease, &self.kept[index], args)?)
    }

    fn compute(&self, call: &Call<'_>) -> Result<(), RuntimeError> {
        let (function, ports) = (call.function, &call.function.signature);
        let (stream, constants) = (self.lease.pool(), &self.prepared[function.index].constants);
        let inputs = Vec::from_iter(call.inputs().map(|it| it.cell.buffer.read()));
        let inputs =
            inputs.iter().zip(&ports.inputs).map(|(it, port)| (port.id, own::<B>(it), port.size));
        let read = inputs.chain(constants.iter().map(|(id, buffer, len)| (*id, buffer, *len)));
        let read = read.map(|(id, buffer, len)| Ok((id, buffer.read_on(stream, len)?)));
        let read = read.collect::<Result<Vec<_>, crate::Error>>()?;
        let mut outputs = Vec::from_iter(call.outputs().map(|it| it.cell.buffer.write()));
        let mut written = Vec::new();
        for (buffer, port) in outputs.iter_mut().zip(&ports.outputs) {
            written.push((port.id, own_mut::<B>(buffer).write_on(stream, port.size)?));
        }
        let mut args = Vec::from_iter(read.iter().map(|(id, bound)| Arg::input(*id, bound.view())));
        args.extend(written.iter_mut().map(|(id, bound)| Arg::output(*id, bound.view())));
        self.run(call, &mut args)
    }
}

fn download_outputs<B: Device>(
    call: &Call<'_>,
    streams: &Streams<B>,
    copies: &mut Copies,
) -> Result<(), RuntimeError> {
    for Output { cell, size, exports, ports } in call.outputs() {
        for &port in exports {
            if !std::mem::replace(&mut copies.downloads, true) {
                follow(&streams.download, &streams.compute)?;
            }
            let (buffer, mut output) = (cell.buffer.read(), ports[port].write());
            let bound = own::<B>(&buffer).read_on(&streams.download, size)?;
            transfer(output.as_mut().expect(HELD).target(), B::source(bound.view()))?;
        }
    }
    Ok(())
}

const HELD: &str = "a run keeps each buffer until its last use";
const OWN: &str = "a device's buffers are of its backend";

fn held<T>(buffer: &Option<T>) -> &T {
    buffer.as_ref().expect(HELD)
}

fn own<B: Device>(buffer: &Option<Box<dyn AnyBuffer>>) -> &ValueBuffer<B> {
    (&**held(buffer) as &dyn Any).downcast_ref().expect(OWN)
}

fn own_mut<B: Device>(buffer: &mut Option<Box<dyn AnyBuffer>>) -> &mut ValueBuffer<B> {
    (buffer.as_deref_mut().expect(HELD) as &mut dyn Any).downcast_mut().expect(OWN)
}
