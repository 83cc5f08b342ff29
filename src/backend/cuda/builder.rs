//! The settings of a CUDA backend that matter with several devices or processes.

use super::{
    Cuda,
    context::ContextNeutral,
    driver::{call, has_attribute, output},
    guard::Guards,
    peers::{self, Peers},
    queue::CudaQueue,
    vmm::Mapper,
};
use crate::backend::{BackendError, Properties, Ranges, properties::DEVICE_PIECE};
use cudarc::driver::{CudaContext, sys, sys::CUdevice_attribute as Attribute};
use std::sync::Arc;

/// A kind of handle by which other processes can map a range's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharing {
    /// A POSIX file descriptor, within one machine.
    FileDescriptor,
    /// A fabric handle, across machines that NVLink joins.
    Fabric,
}

/// Sets up a [`Cuda`] backend; see [`Cuda::builder`].
#[derive(Debug)]
#[must_use]
pub struct CudaBuilder {
    home: CudaQueue,
    peers: Vec<ContextNeutral<Arc<CudaContext>>>,
    admits_all_peers: bool,
    mapper: Mapper,
}

const FILE_DESCRIPTOR: u32 = 0x1;
const FABRIC: u32 = 0x8;

impl CudaBuilder {
    pub(super) fn new(home: CudaQueue) -> Self {
        let device = home.owner().context().cu_device();
        let mapper = Mapper { device, peers: Vec::new(), handle_types: 0, is_rdma_capable: false };
        Self { home, peers: Vec::new(), admits_all_peers: true, mapper }
    }

    /// Whether the kernels of every device that can reach this one may read and write the pool's memory,
    /// as they may by default. Without that, mapping is quicker where there are many devices. Copies need
    /// no grant.
    pub fn all_peers(mut self, have_access: bool) -> Self {
        self.admits_all_peers = have_access;
        self
    }

    /// Gives this device access in any case, and makes [`build`](Self::build) fail if it cannot have it.
    pub fn peer(mut self, context: &Arc<CudaContext>) -> Self {
        let device = context.cu_device();
        if device != self.mapper.device {
            self.peers.push(ContextNeutral::new(Arc::clone(context)));
            self.mapper.peers.retain(|&known| known != device);
            self.mapper.peers.push(device);
        }
        self
    }

    /// Creates a range's memory so that it can be exported in this way too.
    pub fn sharing(mut self, sharing: Sharing) -> Self {
        self.mapper.handle_types |= match sharing {
            Sharing::FileDescriptor => FILE_DESCRIPTOR,
            Sharing::Fabric => FABRIC,
        };
        self
    }

    /// Creates a range's memory so that network cards can reach it, by GPUDirect RDMA.
    pub fn rdma(mut self, is_capable: bool) -> Self {
        self.mapper.is_rdma_capable = is_capable;
        self
    }

    /// Fails if the device cannot do what was asked for. If it cannot map memory although it says so,
    /// the backend has only chunks.
    pub fn build(self) -> Result<Cuda, BackendError> {
        let Self { home, peers: named, admits_all_peers, mut mapper } = self;
        let context = home.stream().context;
        let (properties, unnamed) = context.run_relaxed(|| {
            check_flags(&mapper)?;
            named
                .iter()
                .try_for_each(|peer| peers::enable_for_named(peer, home.owner().context()))?;
            let mut unnamed = Vec::new();
            if admits_all_peers {
                unnamed = peers::capable_of(mapper.device)?;
                unnamed.retain(|device| !mapper.peers.contains(device));
            }
            Ok((properties(&mut mapper, &unnamed)?, unnamed))
        })?;
        let properties = Properties { device: home.owner().context().ordinal(), ..properties };
        let peers = Peers::new(context, named, unnamed);
        let (tails, pending, released, unfenced, registered, has_unrecorded_work) =
            Default::default();
        Ok(Cuda {
            staging: Default::default(),
            tails,
            peers,
            pending,
            released,
            unfenced,
            registered,
            legacy_follower: Default::default(),
            has_unrecorded_work,
            _guards: Guards::of(home.events()),
            home,
            mapper,
            physical: Default::default(),
            properties,
            borrowed: None,
        })
    }
}

fn check_flags(mapper: &Mapper) -> Result<(), BackendError> {
    let needs = [
        (
            mapper.handle_types & FILE_DESCRIPTOR != 0,
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            "sharing this device's memory by file descriptor",
        ),
        (
            mapper.is_rdma_capable,
            Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            "RDMA to this device's virtual ranges",
        ),
    ];
    for (is_asked, attribute, what) in needs {
        if is_asked && !has_attribute(mapper.device, attribute)? {
            return Err(BackendError::Unsupported(what));
        }
    }
    Ok(())
}

/// The page size, if mapping works. `mapper` then also grants each of the `unnamed` peers that it can.
fn working_page(mapper: &mut Mapper, unnamed: &[sys::CUdevice]) -> Result<usize, BackendError> {
    let page = mapper.page_size()?.ok_or(BackendError::Unsupported("mapping on this device"))?;
    mapper.try_one_page(page)?;
    let mut try_with = |peers: &[sys::CUdevice]| {
        let before = mapper.peers.len();
        mapper.peers.extend(peers);
        mapper.try_one_page(page).inspect_err(|_| mapper.peers.truncate(before)).is_ok()
    };
    if !unnamed.is_empty() && !try_with(unnamed) {
        unnamed.chunks(1).for_each(|peer| _ = try_with(peer));
    }
    Ok(page)
}

fn properties(mapper: &mut Mapper, unnamed: &[sys::CUdevice]) -> Result<Properties, BackendError> {
    // SAFETY: the call writes one size.
    let capacity: usize =
        unsafe { output(|bytes| call!(cuDeviceTotalMem_v2(bytes, mapper.device))) }?;
    let needs_mappings = mapper.handle_types != 0 || mapper.is_rdma_capable;
    let page = match working_page(mapper, unnamed) {
        Err(error) if needs_mappings || matches!(error, BackendError::Lost { .. }) => {
            return Err(error);
        }
        Err(error) => {
            tracing::info!(%error, "the device cannot map memory, so pools grow by chunks");
            None
        }
        Ok(page) => Some(page),
    };
    let ranges = page.map(|page| Ranges {
        huge_page: None,
        page,
        span: capacity.saturating_mul(2),
        piece: DEVICE_PIECE.checked_next_multiple_of(page),
    });
    Ok(Properties { capacity, ranges, has_exact_sizes: true, ..Properties::new(256) })
}
