//! Adding a network: all of it, or nothing.

use super::{
    Claim, Device, Job, Place, Residence, Routine, Verdict,
    catalog::Entry,
    enqueue::{Loaded, Resident, Seat},
    hardware::Hardware,
};
use crate::{
    Budget, Error,
    pool::Parcel,
    runtime::{
        Graph, Network, Pending, RuntimeError,
        error::{contain_callback, contain_in},
        network::{Constant, Signature},
        signal::{Pass, Promise, promise},
    },
    sync::Mutex,
    workspace::{Arg, Id, Lifetime, MemoryGroup, Workspace},
};
use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

type Answer = Promise<Result<(), RuntimeError>>;

/// A network that is laid out, and holds no device memory yet.
struct Draft<B: Device> {
    budget: Budget<B>,
    functions: Vec<Part<B>>,
}

struct Part<B: Device> {
    workspace: Workspace<B>,
    constants: Vec<(Id, Box<dyn Constant>)>,
    signature: Signature,
}

#[derive(Clone, Copy, Default)]
struct Needs {
    /// For as long as it stays.
    resident: usize,
    /// On top of that, while one of its functions is prepared.
    passing: usize,
    /// On top of that, for one run of its largest function.
    run: usize,
}

struct Loading<B: Device> {
    place: Arc<Place>,
    hardware: Arc<Hardware<B>>,
    name: Arc<str>,
    functions: Vec<Arc<str>>,
    needs: Needs,
    lent: AtomicUsize,
    rest: Mutex<Option<(Draft<B>, Answer, Pass)>>,
}

pub(super) fn add<B: Device>(
    place: &Arc<Place>,
    hardware: &Arc<Hardware<B>>,
    network: Network<B>,
) -> Result<Pending<Result<(), RuntimeError>>, RuntimeError> {
    let (pass, name) = (place.enter()?, network.name.clone());
    let functions = Vec::from_iter(network.functions.iter().map(|it| it.name.clone()));
    let (draft, needs) = contain_in(&name, || {
        let draft = Draft::new(hardware, network)?;
        let needs = draft.needs(place, hardware.streams.len());
        Ok((draft, needs))
    })?;
    place.catalog.lock().take_names(&name, &functions)?;
    let (promise, pending) = promise();
    let loading = Arc::new(Loading {
        place: Arc::clone(place),
        hardware: Arc::clone(hardware),
        name,
        functions,
        needs,
        lent: AtomicUsize::new(0),
        rest: Mutex::new(Some((draft, promise, pass))),
    });
    match place.check_fit(&*loading).and_then(|()| place.claim(loading.clone(), || true)) {
        Ok(Verdict::InLine) => {}
        Ok(Verdict::Granted) => loading.proceed(place, Ok(())),
        Err(error) => {
            place.catalog.lock().drop_names(&loading.name, &loading.functions);
            return Err(error);
        }
    }
    Ok(pending)
}

impl<B: Device> Draft<B> {
    fn new(hardware: &Hardware<B>, network: Network<B>) -> Result<Self, RuntimeError> {
        let (budget, mut functions) = (hardware.pool.budget(&network.name, usize::MAX), Vec::new());
        for function in network.functions {
            function.check_ports()?;
            let workspace = Workspace::new(&budget, function.name, function.operator)?;
            functions.push(Part {
                workspace,
                constants: function.constants,
                signature: function.signature,
            });
        }
        Ok(Self { budget, functions })
    }

    fn needs(&self, place: &Place, runners: usize) -> Needs {
        let total = |sizes: &mut dyn Iterator<Item = usize>| {
            sizes.map(|size| place.footprint(size)).fold(0, usize::saturating_add)
        };
        let (mut needs, mut temporary) = (Needs::default(), 0);
        for Part { workspace, constants, signature } in &self.functions {
            let with_slots = |is_copied: bool, lifetime| {
                let those =
                    constants.iter().filter(|(id, _)| workspace.keeps_copy_of(*id) == is_copied);
                total(&mut those.map(|(_, it)| it.bytes().len()).chain([workspace.bytes(lifetime)]))
            };
            needs.resident = needs.resident.saturating_add(with_slots(false, Lifetime::Persistent));
            needs.passing = needs.passing.max(with_slots(true, Lifetime::Prepare));
            needs.run = needs.run.max(total(&mut signature.ports().map(|port| port.size.max(1))));
            temporary = temporary.max(place.footprint(workspace.bytes(Lifetime::Temporary)));
        }
        Needs {
            resident: needs.resident.saturating_add(temporary.saturating_mul(runners)),
            ..needs
        }
    }

    /// Has ended its work on the device if it succeeds.
    fn load(
        self,
        hardware: &Arc<Hardware<B>>,
    ) -> Result<(Loaded<B>, Vec<Signature>), RuntimeError> {
        let (pool, mut group) = (&*self.budget, MemoryGroup::new());
        let (mut residents, mut signatures) = (Vec::new(), Vec::new());
        for Part { workspace, constants: sources, signature } in self.functions {
            let (labelled, mut constants) = (pool.labelled(workspace.name()), Vec::new());
            for (id, source) in sources {
                let bytes = source.bytes();
                let mut parcel = Parcel::new(&labelled, bytes.len())?;
                parcel.fill_on(pool, bytes.len(), |mut all| all.write_from(bytes))?;
                constants.push((id, parcel, bytes.len()));
            }
            let args = constants.iter().map(|(id, parcel, len)| Arg::input(*id, parcel.view(*len)));
            workspace.prepare(pool, &mut Vec::from_iter(args))?;
            constants.retain(|(id, ..)| !workspace.keeps_copy_of(*id));
            group = group.operator(&workspace);
            let has_args = !constants.is_empty() || signature.ports().next().is_some();
            residents.push(Resident { workspace, constants, has_args });
            signatures.push(signature);
        }
        let (regions, residents) =
            (group.allocate(pool, hardware.streams.len())?, Arc::<[_]>::from(residents));
        let mut seats = Vec::new();
        for streams in &hardware.streams {
            let (lease, residents) = (regions.acquire(&streams.compute)?, Arc::clone(&residents));
            let kept = residents.iter().filter_map(|it| it.workspace.bind(&lease).transpose());
            let kept = kept.collect::<Result<_, _>>()?;
            seats.push(Mutex::new(Some(Seat { lease, residents, kept })).into());
        }
        pool.outwait_stream()?;
        Ok((Loaded { hardware: Arc::clone(hardware), budget: self.budget, seats }, signatures))
    }
}

impl<B: Device> Claim for Loading<B> {
    fn needed(&self, _: &Place, headroom: usize) -> usize {
        let Needs { resident, passing, run } = self.needs;
        resident.saturating_add(passing.max(run).max(headroom))
    }

    fn take(&self, _: &Place, needed: usize) -> Result<(), Error> {
        self.lent.store(needed, Relaxed);
        Ok(())
    }

    fn proceed(self: Arc<Self>, place: &Place, granted: Result<(), RuntimeError>) {
        place.crew.run(Job::Task(Box::new(move || self.finish(granted))));
    }
}

impl<B: Device> Loading<B> {
    fn finish(&self, granted: Result<(), RuntimeError>) {
        let Some((draft, promise, _pass)) = self.rest.lock().take() else { return };
        let (place, lent) = (&self.place, self.lent.load(Relaxed));
        let loaded = contain_in(&self.name, || granted.and_then(|()| self.load(draft)));
        let outcome = match loaded {
            Ok((residence, functions)) => {
                place.move_in(lent, residence.bytes, residence.run_size);
                place.catalog.lock().publish(residence, functions);
                Ok(())
            }
            Err(error) => {
                let error = place.judge(error);
                contain_callback(|| _ = place.trim());
                place.repay(lent);
                place.catalog.lock().drop_names(&self.name, &self.functions);
                Err(error)
            }
        };
        promise.keep(outcome);
    }

    fn load(&self, draft: Draft<B>) -> Result<(Arc<Residence>, Vec<Entry>), RuntimeError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (body, signatures) = draft.load(&self.hardware)?;
        let residence = Arc::new(Residence {
            name: self.name.clone(),
            gate: Arc::default(),
            body: Box::new(body),
            functions: self.functions.clone(),
            bytes: self.needs.resident,
            run_size: self.needs.run,
        });
        let mut functions = Vec::new();
        for (index, (name, signature)) in self.functions.iter().cloned().zip(signatures).enumerate()
        {
            let (id, residence) = (NEXT_ID.fetch_add(1, Relaxed), Arc::clone(&residence));
            let routine = Arc::new(Routine { id, name, signature, residence, index });
            let graph = Graph::of_function(&self.place, &self.place.desk, &routine)?;
            functions.push((routine, graph));
        }
        Ok((residence, functions))
    }
}
