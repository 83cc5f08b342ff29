//! The settings of a CUDA backend that matter with several devices or processes.

use super::{
    Cuda,
    driver::{Contained, Context, call, has_attribute, outcome, output},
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
    peers: Vec<Contained<Arc<CudaContext>>>,
    mapper: Mapper,
}

const FILE_DESCRIPTOR: u32 = 0x1;
const FABRIC: u32 = 0x8;

impl CudaBuilder {
    pub(super) fn new(home: CudaQueue) -> Self {
        let device = home.owner.context().cu_device();
        let mapper = Mapper { device, peers: Vec::new(), handle_types: 0, is_rdma_capable: false };
        Self { home, peers: Vec::new(), mapper }
    }

    /// Lets kernels of another device read and write the pool's memory. Copies need no grant.
    pub fn peer(mut self, context: &Arc<CudaContext>) -> Self {
        let device = context.cu_device();
        if device != self.mapper.device {
            self.peers.push(Contained::new(Arc::clone(context)));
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

    /// Fails if the device cannot do what was asked for.
    pub fn build(self) -> Result<Cuda, BackendError> {
        let Self { home, peers, mapper } = self;
        let properties = home.stream.context.run(|| {
            check_flags(&mapper)?;
            properties(&mapper)
        })?;
        for peer in &peers {
            admit(peer, home.stream.context, mapper.device)?;
        }
        Ok(Cuda { home, mapper, properties, _peers: peers, borrowed: None })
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

/// Opens chunks to `peer`. Ranges need a grant on each mapping besides.
fn admit(peer: &CudaContext, owner: Context, device: sys::CUdevice) -> Result<(), BackendError> {
    // SAFETY: the call writes one integer.
    if unsafe { output(|can| call!(cuDeviceCanAccessPeer(can, peer.cu_device(), device))) }? == 0 {
        return Err(BackendError::Unsupported("peer access between these devices"));
    }
    // SAFETY: both contexts are alive.
    Context::of(peer).run(|| match unsafe { sys::cuCtxEnablePeerAccess(owner.0, 0) } {
        sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
        code => outcome("cuCtxEnablePeerAccess", code),
    })
}

fn properties(mapper: &Mapper) -> Result<Properties, BackendError> {
    // SAFETY: the call writes one size.
    let capacity: usize =
        unsafe { output(|bytes| call!(cuDeviceTotalMem_v2(bytes, mapper.device))) }?;
    let ranges = mapper.page_size()?.map(|page| Ranges {
        page,
        span: capacity.saturating_mul(2),
        piece: DEVICE_PIECE.checked_next_multiple_of(page),
    });
    Ok(Properties { capacity, ranges, has_exact_sizes: true, ..Properties::new(256) })
}
