//! Virtual memory management: reservations, physical handles and the mappings between them.

use super::access::{Origin, Region, span};
use super::history::Mode;
use super::storage::Storage;
use super::{Driver, MAX_DEVICES, next_serial};
use crate::os::{DeviceAddresses, page_size};
use crate::status::{Code, Outcome, misuse, require};

const GRANULARITY: usize = 2 << 20;
const LOCATION_DEVICE: u32 = 1;
const ALLOCATION_PINNED: u32 = 1;
const HANDLE_POSIX_FILE_DESCRIPTOR: u32 = 1;

/// `CUmemLocation`.
#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

/// The leading fields of `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32_metadata: usize,
    _compression: u8,
    rdma_capable: u8,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessDescription {
    location: Location,
    flags: u32,
}

pub struct Reservation {
    pub serial: usize,
    pub len: usize,
    _addresses: DeviceAddresses,
}

pub struct Physical {
    pub device: usize,
    pub len: usize,
    pub released: bool,
    /// The requested handle types, and whether RDMA was asked for.
    flags: (u32, bool),
    /// The mappings, plus the handle until it is released.
    references: usize,
    storage: Storage,
}

fn check_granular(what: &str, value: usize) -> Outcome {
    require!(
        value > 0 && value.is_multiple_of(GRANULARITY),
        "the {what} {value:#x} is not a positive multiple of the granularity"
    );
    Ok(())
}

impl Driver {
    pub fn granularity(&self, properties: &AllocationProperties, option: u32) -> Outcome<usize> {
        self.check_vmm_supported()?;
        self.device_for(properties)?;
        require!(option <= 1, "unknown granularity option {option}");
        Ok(GRANULARITY)
    }

    /// Never honours `hint`, which no caller may rely on.
    pub fn reserve(&mut self, len: usize, align: usize, hint: usize, flags: u64) -> Outcome<usize> {
        self.begin_vmm(flags)?;
        require!(
            len > 0 && len.is_multiple_of(page_size()) && hint.is_multiple_of(page_size()),
            "the size {len:#x} and hint {hint:#x} must be multiples of the host page size"
        );
        require!(
            align == 0 || align.is_power_of_two(),
            "the alignment {align:#x} is not a power of two"
        );
        let addresses =
            DeviceAddresses::reserve(len, align.max(GRANULARITY)).ok_or(Code::OUT_OF_MEMORY)?;
        let start = addresses.start();
        let reservation = Reservation { serial: next_serial(), len, _addresses: addresses };
        self.reservations.insert(start, reservation);
        Ok(start)
    }

    pub fn free_reservation(&mut self, start: usize, len: usize) -> Outcome {
        self.begin_vmm(0)?;
        require!(
            self.reservations.get(&start).is_some_and(|reservation| reservation.len == len),
            "{len} bytes at {start:#x} are not exactly one reservation"
        );
        require!(
            self.regions.range(start..start + len).next().is_none(),
            "the reservation at {start:#x} still has mappings"
        );
        self.reservations.remove(&start);
        Ok(())
    }

    pub fn create_physical(
        &mut self,
        len: usize,
        properties: &AllocationProperties,
        flags: u64,
    ) -> Outcome<usize> {
        self.begin_vmm(flags)?;
        let device = self.device_for(properties)?;
        check_granular("size", len)?;
        self.devices.list[device].take_memory(len)?;
        let (handle, storage) = (next_serial(), Storage::device(len));
        let flags = (properties.handle_types, properties.rdma_capable != 0);
        let physical = Physical { device, len, released: false, flags, references: 1, storage };
        self.physical.insert(handle, physical);
        Ok(handle)
    }

    /// The flags of the physical memory that is mapped at `address`.
    pub fn creation_flags(&self, address: usize) -> Option<(u32, bool)> {
        let Origin::Mapping { handle, .. } = self.region_at(address)?.1.origin else { return None };
        Some(self.physical.get(&handle)?.flags)
    }

    pub fn release_physical(&mut self, handle: usize) -> Outcome {
        self.begin_vmm(0)?;
        self.unreleased(handle)?.released = true;
        self.drop_physical_reference(handle);
        Ok(())
    }

    pub fn map(
        &mut self,
        start: usize,
        len: usize,
        offset: usize,
        handle: usize,
        flags: u64,
    ) -> Outcome {
        self.begin_vmm(flags)?;
        require!(offset == 0, "the offset must be zero");
        check_granular("address", start)?;
        check_granular("size", len)?;
        let end = span(start, len)?.end;
        let reservation = self.reservations.range(..=start).next_back();
        require!(
            reservation.is_some_and(|(base, reservation)| end <= base + reservation.len),
            "{start:#x}..{end:#x} is not inside one reservation"
        );
        let last_before_end = self.regions.range(..end).next_back();
        require!(
            last_before_end.is_none_or(|(base, region)| base + region.len <= start),
            "part of {start:#x}..{end:#x} is already mapped"
        );
        let physical = self.unreleased(handle)?;
        require!(len == physical.len, "the size {len} is not the handle's size {}", physical.len);
        physical.references += 1;
        let origin = Origin::Mapping { handle, granted: [None; MAX_DEVICES] };
        let region = Region::new(origin, physical.device, len, physical.storage.clone());
        self.regions.insert(start, region);
        Ok(())
    }

    pub fn unmap(&mut self, start: usize, len: usize) -> Outcome {
        self.begin_vmm(0)?;
        for base in self.whole_mappings(start, len)? {
            self.check_idle(base);
            self.remove_region(base);
        }
        Ok(())
    }

    pub fn set_access(&mut self, start: usize, len: usize, list: &[AccessDescription]) -> Outcome {
        self.begin_vmm(0)?;
        require!(!list.is_empty(), "there are no access descriptions");
        let grants = list.iter().map(|entry| self.grant(entry)).collect::<Outcome<Vec<_>>>()?;
        let bases = self.whole_mappings(start, len)?;
        for owner in bases.iter().map(|base| self.regions[base].device) {
            let can_reach = |device| device == owner || self.devices.can_access_peer(device, owner);
            if grants.iter().any(|&(device, mode)| mode.is_some() && !can_reach(device)) {
                return Err(Code::INVALID_DEVICE.into());
            }
        }
        for base in bases {
            let mut revoked = false;
            if let Some(Region { origin: Origin::Mapping { granted, .. }, .. }) =
                self.regions.get_mut(&base)
            {
                for &(device, mode) in &grants {
                    revoked |= std::mem::replace(&mut granted[device], mode) > mode;
                }
            }
            if revoked {
                self.check_idle(base);
            }
        }
        Ok(())
    }

    pub(super) fn drop_physical_reference(&mut self, handle: usize) {
        let physical = self.physical.get_mut(&handle).expect("a reference keeps it alive");
        physical.references -= 1;
        if physical.references == 0 {
            self.devices.list[physical.device].used -= physical.len;
            self.physical.remove(&handle);
        }
    }

    /// The start of each mapping in a range that whole mappings cover exactly.
    fn whole_mappings(&self, start: usize, len: usize) -> Outcome<Vec<usize>> {
        require!(len > 0, "the size is zero");
        let end = span(start, len)?.end;
        let mut bases = Vec::new();
        let mut at = start;
        while at < end {
            let Some((base, Region { origin: Origin::Mapping { .. }, len, .. })) =
                self.region_at(at)
            else {
                return Err(misuse(Code::INVALID_VALUE, format!("{at:#x} is not mapped")));
            };
            require!(
                base == at && base + len <= end,
                "{start:#x}..{end:#x} covers only part of the mapping at {base:#x}"
            );
            bases.push(base);
            at += len;
        }
        Ok(bases)
    }

    fn grant(&self, description: &AccessDescription) -> Outcome<(usize, Option<Mode>)> {
        let mode = match description.flags {
            0 => None,
            1 => Some(Mode::Read),
            3 => Some(Mode::Write),
            flags => return Err(misuse(Code::INVALID_VALUE, format!("unknown access {flags}"))),
        };
        Ok((self.device_at(&description.location)?, mode))
    }

    fn unreleased(&mut self, handle: usize) -> Outcome<&mut Physical> {
        self.physical.get_mut(&handle).filter(|physical| !physical.released).ok_or_else(|| {
            misuse(Code::INVALID_VALUE, format!("{handle:#x} is not a live physical handle"))
        })
    }

    fn device_for(&self, properties: &AllocationProperties) -> Outcome<usize> {
        require!(properties.kind == ALLOCATION_PINNED, "the allocation type must be pinned");
        require!(properties.win32_metadata == 0, "the Windows metadata must be null");
        if properties.handle_types & !HANDLE_POSIX_FILE_DESCRIPTOR != 0 {
            return Err(Code::NOT_SUPPORTED.into());
        }
        self.device_at(&properties.location)
    }

    fn device_at(&self, location: &Location) -> Outcome<usize> {
        require!(location.kind == LOCATION_DEVICE, "the location must be a device");
        let unknown = |_| misuse(Code::INVALID_DEVICE, format!("no device {}", location.id));
        self.devices.index(location.id).map_err(unknown)
    }

    fn begin_vmm(&self, flags: u64) -> Outcome {
        self.check_vmm_supported()?;
        self.current_device()?;
        require!(flags == 0, "the flags must be zero");
        Ok(())
    }

    fn check_vmm_supported(&self) -> Outcome {
        if self.devices.vmm_supported { Ok(()) } else { Err(Code::NOT_SUPPORTED.into()) }
    }
}
