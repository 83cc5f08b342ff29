//! Arming a buffer's checks, and making them when it is freed or on demand.

use super::{
    Guarded,
    probe::{FREED, FRESH, Probe, RED, fill},
};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, BackendError},
    pool::{
        Error, Pool,
        allocation::Allocation,
        core::{Core, Request},
        notes::Note,
    },
};
use std::mem::ManuallyDrop;

/// What becomes of a checked block that has been freed.
pub(in crate::pool) enum Verdict<B: Backend> {
    /// It is to be freed as any other, behind these uses.
    Free(B::Usage),
    /// The checks have taken it, and the pool's unit that it stood for is still to be given up.
    Taken(Result<(), Error>),
}

impl<B: Backend> Core<B> {
    /// The bytes that are checked on either side of a buffer.
    pub fn zone(&self) -> usize {
        if self.config.checks.red_zones { self.config.backend.alignment.max(64) } else { 0 }
    }

    /// The bytes before the buffer, and the request for it with both zones.
    pub fn with_red_zones(&self, request: Request) -> Result<(usize, Request), Error> {
        let zone = self.zone();
        let front = if zone == 0 { 0 } else { zone.max(request.align) };
        match front + request.size + zone {
            size @ ..=MAX_REQUEST => Ok((front, Request { size, ..request })),
            _ => Err(Error::TooLarge { len: request.size, element_size: 1 }),
        }
    }

    /// Fills the zones and the poison of a new buffer of `size` bytes at `address`.
    pub fn arm(
        &self,
        block: &Allocation<B>,
        address: usize,
        size: usize,
    ) -> Result<Option<Guarded<B>>, Error> {
        // In a capture nothing is written until later, and nothing can be read.
        if !self.config.checks.reads_memory() || !self.source.may_release(block.stream()) {
            return Ok(None);
        }
        let (zone, end) = (self.zone(), address + size);
        let payload = if self.config.checks.poison { address..end } else { end..end };
        let patterns = [(address - zone..address, RED), (end..end + zone, RED), (payload, FRESH)];
        // SAFETY: the block has room for the zones, and has not been handed out.
        let filled = patterns
            .into_iter()
            .try_for_each(|(bytes, value)| unsafe { fill(block, bytes, value) });
        filled.inspect_err(|error| self.notice(error))?;
        Ok(Some(Guarded(block.to_grant(address))))
    }

    /// Checks a block whose buffer has been dropped, and poisons it.
    pub fn check_freed(&self, block: ManuallyDrop<Allocation<B>>, note: Note<B>) -> Verdict<B> {
        let address = note.guarded.map(|Guarded(place)| place.address);
        let payload = address.map_or(0..0, |address| address..address + note.bytes);
        let mut probe = Probe { block, payload, label: note.label, site: note.site };
        if address.is_some() && self.source.may_release(probe.block.stream()) {
            match probe.check_zones(self.zone()) {
                Ok(Some(misuse)) => {
                    self.retire(&probe, &misuse);
                    return Verdict::Taken(Err(Error::Misuse(Box::new(misuse))));
                }
                Ok(None) if self.config.checks.poison => match self.poison(&probe) {
                    Ok(()) => match self.put_in_quarantine(probe) {
                        Ok(()) => return Verdict::Taken(Ok(())),
                        Err(refused) => probe = refused,
                    },
                    Err(error) => self.notice(&error),
                },
                Ok(None) => {}
                Err(error) => self.notice(&error),
            }
        }
        Verdict::Free(std::mem::take(&mut probe.block.usage))
    }

    /// Waits for the poison, or a stray write on another stream could land first and be covered by it.
    fn poison(&self, probe: &Probe<B>) -> Result<(), BackendError> {
        // SAFETY: the buffer is gone, and the block is not yet free.
        unsafe { fill(&probe.block, probe.payload.clone(), FREED) }?;
        probe
            .find_change(
                probe.payload.start..probe.payload.start + 1,
                FREED,
                super::MisuseKind::WriteAfterFree,
            )
            .map(drop)
    }
}

impl<B: Backend> Pool<B> {
    /// Waits for all work on the device, and verifies the red zones of every live buffer and the poison
    /// of every freed one in the quarantine. Gives the first [`Error::Misuse`].
    ///
    /// Without [checks](crate::PoolBuilder::red_zones) there is nothing to verify.
    pub fn check_buffers(&self) -> Result<(), Error> {
        let core = self.core();
        if !core.config.checks.reads_memory() {
            return Ok(());
        }
        // While this is held, no checked block is freed.
        let quarantine = core.quarantine.lock();
        let state = core.state.lock();
        let probe = |note: &Note<B>| {
            let Guarded(place) = note.guarded.as_ref()?;
            let (block, address) = Allocation::of(*place);
            let (block, label) = (ManuallyDrop::new(block), note.label.clone());
            Some(Probe { block, payload: address..address + note.bytes, label, site: note.site })
        };
        let mut live: Vec<_> = state.notes.values().filter_map(probe).collect();
        drop(state);
        live.sort_by_key(|probe| probe.payload.start);

        let found = self.backend().synchronize().and_then(|()| {
            let live = live.iter().map(|probe| probe.check_zones(core.zone()));
            let freed = quarantine.probes().map(|probe| core.check_quarantined(probe));
            live.chain(freed).find_map(Result::transpose).transpose()
        });
        drop((live, quarantine));
        core.conclude(found.map_err(Error::from))?
            .map_or(Ok(()), |it| Err(Error::Misuse(Box::new(it))))
    }
}
