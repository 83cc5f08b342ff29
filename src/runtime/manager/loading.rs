//! Adding a network: all of it, or nothing.

use super::{ManagedDevice, catalog::Entry};
use crate::{
    Error,
    runtime::{
        Device, Graph, Network, Pending, RuntimeError,
        device::{
            AdmissionControl, Hardware, Job, LoadedFunction, LoadedNetwork, Needs, NetworkDraft,
            Reservation, ReserveOutcome,
        },
        error::{catch_and_log_panic, catch_panic_in},
        signal::{Promise, WaitGuard, promise},
    },
    sync::Mutex,
};
use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

type LoadPromise = Promise<Result<(), RuntimeError>>;

struct Loading<B: Device> {
    device: Arc<ManagedDevice>,
    hardware: Arc<Hardware<B>>,
    name: Arc<str>,
    functions: Vec<Arc<str>>,
    needs: Needs,
    transient: AtomicUsize,
    rest: Mutex<Option<(NetworkDraft<B>, LoadPromise, WaitGuard)>>,
}

pub(super) fn add<B: Device>(
    device: &Arc<ManagedDevice>,
    hardware: &Arc<Hardware<B>>,
    network: Network<B>,
) -> Result<Pending<Result<(), RuntimeError>>, RuntimeError> {
    let (guard, name) = (device.state.enter()?, network.name.clone());
    let admission = &device.state.admission;
    let functions = Vec::from_iter(network.functions.iter().map(|it| it.name.clone()));
    let (draft, needs) = catch_panic_in(&name, || {
        let draft = NetworkDraft::new(hardware, network)?;
        let needs = draft.needs(admission, hardware);
        Ok((draft, needs))
    })?;
    device.catalog.lock().take_names(&name, &functions)?;
    let (promise, pending) = promise();
    let loading = Arc::new(Loading {
        device: Arc::clone(device),
        hardware: Arc::clone(hardware),
        name,
        functions,
        needs,
        transient: AtomicUsize::new(0),
        rest: Mutex::new(Some((draft, promise, guard))),
    });
    let reserved = admission.expect_network(&*loading, needs.resident).and_then(|()| {
        let reserved = admission.reserve(loading.clone(), || true);
        reserved.inspect_err(|_| admission.abandon_network(0, needs.resident))
    });
    match reserved {
        Ok(ReserveOutcome::Queued) => {}
        Ok(ReserveOutcome::Granted) => loading.proceed(admission, Ok(())),
        Err(error) => {
            device.catalog.lock().drop_names(&loading.name, &loading.functions);
            return Err(error);
        }
    }
    Ok(pending)
}

impl<B: Device> Reservation for Loading<B> {
    fn needed(&self, _: &AdmissionControl, headroom: &dyn Fn() -> usize) -> usize {
        let Needs { resident, preparation, run } = self.needs;
        resident.saturating_add(preparation.max(run).max(headroom()))
    }

    fn take(&self, _: &AdmissionControl, needed: usize, _: bool) -> Result<(), Error> {
        self.transient.store(needed, Relaxed);
        Ok(())
    }

    fn proceed(self: Arc<Self>, _: &AdmissionControl, granted: Result<(), RuntimeError>) {
        Arc::clone(&self.device.state.workers)
            .run(Job::Task(Box::new(move || self.finish(granted))));
    }
}

impl<B: Device> Loading<B> {
    fn finish(&self, granted: Result<(), RuntimeError>) {
        let Some((draft, promise, _guard)) = self.rest.lock().take() else { return };
        let (device, transient) = (&self.device, self.transient.load(Relaxed));
        let loaded = catch_panic_in(&self.name, || {
            let (network, functions) = granted.and_then(|()| self.load(draft))?;
            device.state.admission.add_resident(transient, network.bytes, network.run_size)?;
            Ok((network, functions))
        });
        let outcome = match loaded {
            Ok((network, functions)) => {
                device.catalog.lock().publish(network, functions);
                Ok(())
            }
            Err(error) => {
                let error = device.state.health.check_for_loss(error);
                catch_and_log_panic(|| _ = device.state.trim());
                device.state.admission.abandon_network(transient, self.needs.resident);
                device.catalog.lock().drop_names(&self.name, &self.functions);
                Err(error)
            }
        };
        promise.fulfil(outcome);
    }

    fn load(
        &self,
        draft: NetworkDraft<B>,
    ) -> Result<(Arc<LoadedNetwork>, Vec<Entry>), RuntimeError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (resources, signatures) = draft.load(&self.hardware)?;
        let network = Arc::new(LoadedNetwork {
            name: self.name.clone(),
            wait_group: Arc::default(),
            resources,
            functions: self.functions.clone(),
            bytes: self.needs.resident,
            run_size: self.needs.run,
        });
        let mut functions = Vec::new();
        for (index, (name, signature)) in self.functions.iter().cloned().zip(signatures).enumerate()
        {
            let (id, network) = (NEXT_ID.fetch_add(1, Relaxed), Arc::clone(&network));
            let function = Arc::new(LoadedFunction { id, name, signature, network, index });
            let graph =
                Graph::of_function(&self.device.state, &self.device.submit_queue, &function)?;
            functions.push((function, graph));
        }
        Ok((network, functions))
    }
}
