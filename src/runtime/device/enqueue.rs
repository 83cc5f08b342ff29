//! Queueing one node on a device: its inputs' copies, its function, and its outputs' copies.

use super::{
    AnyParcel, Device, Routine,
    hardware::{Hardware, Streams, follow},
    transfer::transfer,
};
use crate::{
    Budget, BudgetUsage,
    backend::BackendError,
    pool::{Guest, OwnLines, Parcel},
    runtime::{
        RuntimeError,
        error::contain_in,
        run::{Flight, Origin},
    },
    sync::Mutex,
    workspace::{Arg, Id, Lease, Workspace},
};
use std::{any::Any, sync::Arc};

/// Blocks until a node's work on the device has ended.
pub type Wait = Box<dyn FnOnce() -> Result<(), BackendError> + Send>;

/// What a node has left on the device, whether it has failed or not. After an error that is not known.
pub type Left = Result<Option<Wait>, BackendError>;

/// A network, for code that does not know its backend.
pub(super) trait Body: Send + Sync {
    fn enqueue(&self, call: &Call<'_>) -> Left;
    fn usage(&self) -> BudgetUsage;
    fn unload(&self);
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    routine: &'a Routine,
    flight: &'a Flight,
    node: u32,
    runner: usize,
}

impl Routine {
    /// A failure of the function or of a copy goes to `flight` at once.
    #[inline]
    pub fn enqueue(&self, flight: &Flight, node: u32, runner: usize) -> Left {
        self.residence.body.enqueue(&Call { routine: self, flight, node, runner })
    }
}

pub(super) struct Loaded<B: Device> {
    /// One for each runner, until the network is evicted.
    pub seats: Vec<OwnLines<Mutex<Option<Seat<B>>>>>,
    pub hardware: Arc<Hardware<B>>,
    pub budget: Budget<B>,
}

pub(super) struct Seat<B: Device> {
    pub lease: Lease<B>,
    pub residents: Arc<[Resident<B>]>,
    /// Each one's persistent slots, at home on the lease's stream.
    pub kept: Vec<Arc<Guest<B>>>,
}

pub(super) struct Resident<B: Device> {
    pub workspace: Workspace<B>,
    pub constants: Vec<(Id, Parcel<B>, usize)>,
    pub has_args: bool,
}

/// Which of a runner's streams for copies a node has used.
#[derive(Default)]
struct Copies {
    uploads: bool,
    downloads: bool,
}

impl<B: Device> Body for Loaded<B> {
    fn enqueue(&self, call: &Call<'_>) -> Left {
        let (Call { routine, flight, node, runner }, mut copies) = (*call, Copies::default());
        let streams = &self.hardware.streams[runner];
        let outcome = contain_in(&routine.name, || {
            let seat = self.seats[runner].lock();
            let seat = seat.as_ref().expect("a run keeps its networks");
            if seat.residents[routine.index].has_args {
                self.call_with_args(call, seat, &mut copies)
            } else {
                seat.run(call, &mut []).map_err(|error| flight.place(node).judge(error))
            }
        });
        if let Err(error) = outcome {
            flight.fail(error);
        }

        match (streams.compute.backend().fence(streams.compute.home_stream())?, copies) {
            (None, Copies { uploads: false, downloads: false }) => Ok(None),
            (end, copies) => self.left_on(streams, end, copies),
        }
    }

    fn usage(&self) -> BudgetUsage {
        self.budget.usage()
    }

    fn unload(&self) {
        drop(Vec::from_iter(self.seats.iter().map(|seat| seat.lock().take())));
    }
}

impl<B: Device> Loaded<B> {
    /// `end` is that of the work on the compute stream.
    #[inline(never)]
    fn left_on(&self, streams: &Streams<B>, end: Option<B::Fence>, copies: Copies) -> Left {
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
        seat: &Seat<B>,
        copies: &mut Copies,
    ) -> Result<(), RuntimeError> {
        let Call { flight, node, runner, .. } = *call;
        self.fetch_inputs(call, copies).map_err(|error| flight.judge_copy(error))?;
        // Only here is an error sure to be this device's own.
        seat.compute(call).map_err(|error| flight.place(node).judge(error))?;
        download_outputs(call, &self.hardware.streams[runner], copies)
            .map_err(|error| flight.judge_copy(error))
    }

    /// Copies what was made elsewhere. The first reader on a device does so for all.
    fn fetch_inputs(&self, call: &Call<'_>, copies: &mut Copies) -> Result<(), RuntimeError> {
        let (Call { flight, node, runner, .. }, streams) = (*call, &self.hardware.streams);
        let mut uploaders = Vec::new();
        for &value in &flight.node(node).inputs {
            let Some(origin) = flight.origin(value, node) else { continue };
            let (cell, len) = (flight.cell(value, node), flight.size_of(value));
            let mut arrival = cell.arrival.lock();
            let uploader = match *arrival {
                Some((arrived, uploader)) if arrived == value => uploader,
                _ => {
                    copies.uploads = true;
                    let mut parcel = cell.parcel.write();
                    own_mut::<B>(&mut parcel).fill_on(&streams[runner].upload, len, |target| {
                        match origin {
                            Origin::Input(it) => {
                                transfer(B::target(target), held(&it.read()).source())
                            }
                            Origin::Device(it) => {
                                transfer(B::target(target), held(&it.parcel.read()).source(len))
                            }
                        }
                    })?;
                    arrival.insert((value, runner)).1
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

impl<B: Device> Seat<B> {
    #[inline(always)]
    fn run(&self, call: &Call<'_>, args: &mut [Arg<'_, B>]) -> Result<(), RuntimeError> {
        let index = call.routine.index;
        Ok(self.residents[index].workspace.run_bound(&self.lease, &self.kept[index], args)?)
    }

    fn compute(&self, call: &Call<'_>) -> Result<(), RuntimeError> {
        let Call { routine, flight, node, .. } = *call;
        let (stream, constants) = (self.lease.pool(), &self.residents[routine.index].constants);
        let (values, ports) = (flight.node(node), &routine.signature);
        let inputs =
            Vec::from_iter(values.inputs.iter().map(|&it| flight.cell(it, node).parcel.read()));
        let inputs =
            inputs.iter().zip(&ports.inputs).map(|(it, port)| (port.id, own::<B>(it), port.size));
        let read = inputs.chain(constants.iter().map(|(id, parcel, len)| (*id, parcel, *len)));
        let read = Vec::from_iter(read.map(|(id, parcel, len)| (id, parcel.read_on(stream, len))));
        let mut outputs =
            Vec::from_iter(values.outputs.iter().map(|&it| flight.cell(it, node).parcel.write()));
        let mut written = Vec::new();
        for (parcel, port) in outputs.iter_mut().zip(&ports.outputs) {
            written.push((port.id, own_mut::<B>(parcel).write_on(stream, port.size)?));
        }
        let mut args = Vec::from_iter(read.iter().map(|(id, berth)| Arg::input(*id, berth.view())));
        args.extend(written.iter_mut().map(|(id, berth)| Arg::output(*id, berth.view())));
        self.run(call, &mut args)
    }
}

fn download_outputs<B: Device>(
    &Call { flight, node, .. }: &Call<'_>,
    streams: &Streams<B>,
    copies: &mut Copies,
) -> Result<(), RuntimeError> {
    for &value in &flight.node(node).outputs {
        for output in flight.exports_of(value) {
            if !std::mem::replace(&mut copies.downloads, true) {
                follow(&streams.download, &streams.compute)?;
            }
            let (parcel, mut output) = (flight.cell(value, node).parcel.read(), output.write());
            let berth = own::<B>(&parcel).read_on(&streams.download, flight.size_of(value));
            transfer(output.as_mut().expect(HELD).target(), B::source(berth.view()))?;
        }
    }
    Ok(())
}

const HELD: &str = "a run keeps each buffer until its last use";
const OWN: &str = "a device's parcels are of its backend";

fn held<T>(buffer: &Option<T>) -> &T {
    buffer.as_ref().expect(HELD)
}

fn own<B: Device>(parcel: &Option<Box<dyn AnyParcel>>) -> &Parcel<B> {
    (&**held(parcel) as &dyn Any).downcast_ref().expect(OWN)
}

fn own_mut<B: Device>(parcel: &mut Option<Box<dyn AnyParcel>>) -> &mut Parcel<B> {
    (parcel.as_deref_mut().expect(HELD) as &mut dyn Any).downcast_mut().expect(OWN)
}
