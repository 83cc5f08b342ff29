//! Buffers as kernel arguments.

use crate::{
    Buffer, Error, Growable, SharedBuffer, Uninit, View, ViewMut,
    backend::{
        Cuda,
        cuda::{
            Access::{self, Read, Write},
            Use,
        },
    },
    pool::Allocation,
};
use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg, sys::CUdeviceptr};

/// A buffer's use on one stream, as a kernel argument. Keep it until the launch has been made.
///
/// ```no_run
/// # use cudarc::driver::*;
/// # use device_buddy::{Buffer, backend::Cuda, interop::cudarc::OnStream};
/// # fn f(side: &CudaStream, scale: &CudaFunction, x: &Buffer<f32, Cuda>, y: &mut Buffer<f32, Cuda>)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let (x, y) = (OnStream::read(x, side)?, OnStream::write(y, side)?);
/// unsafe { side.launch_builder(scale).arg(&x).arg(&y).launch(LaunchConfig::for_num_elems(64)) }?;
/// # Ok(()) }
/// ```
///
/// It does not make the host wait, whether or not cudarc tracks events.
#[derive(Debug)]
#[must_use]
pub struct OnStream<'a> {
    address: CUdeviceptr,
    _use: Use<'a>,
}

impl<'a> OnStream<'a> {
    /// For work on `stream` that only reads `buffer`.
    pub fn read<T: 'a>(
        buffer: impl Into<View<'a, T, Cuda>>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        let View { allocation, extent } = buffer.into();
        Self::begin(allocation, extent.address, stream, Read)
    }

    /// For work on `stream` that may write `buffer`.
    pub fn write<T: 'a>(
        buffer: impl Into<ViewMut<'a, T, Cuda>>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        let ViewMut { allocation, extent } = buffer.into();
        Self::begin(allocation, extent.address, stream, Write)
    }

    /// For work on `stream` that fills `buffer`.
    pub fn fill<T>(buffer: &'a mut Uninit<T, Cuda>, stream: &'a CudaStream) -> Result<Self, Error> {
        Self::begin(&buffer.allocation, buffer.extent.address, stream, Write)
    }

    fn begin(
        block: &'a Allocation<Cuda>,
        address: usize,
        stream: &'a CudaStream,
        access: Access,
    ) -> Result<Self, Error> {
        let _use = block.observe(block.usage.begin(Some(block.stream()), stream, access))?;
        Ok(Self { address: address as u64, _use })
    }

    /// The device address, for libraries that take one.
    pub fn address(&self) -> CUdeviceptr {
        self.address
    }
}

// SAFETY: the argument is a device address that outlives the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b OnStream<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b OnStream<'_>) -> &mut Self {
        self.arg(&buffer.address)
    }
}

macro_rules! kernel_argument {
    ($access:expr, $($reference:ty),+) => {$(
        // SAFETY: the argument is a device address that outlives the launch. `Cuda` exists only
        // where a `usize` is as wide as one.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<$reference> for LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, buffer: $reference) -> &mut Self {
                let (usage, home) = (&buffer.allocation.usage, buffer.allocation.stream());
                // Neither the home stream nor a per-thread one needs a guard to see the use end.
                drop(usage.begin_for_cudarc(Some(home), &home.owner, $access));
                self.arg(&buffer.extent.address)
            }
        }
    )+};
}

kernel_argument!(Read, &'b Buffer<T, Cuda>, &'b SharedBuffer<T, Cuda>, &'b Growable<T, Cuda>);
kernel_argument!(Read, &'b View<'_, T, Cuda>, &'b ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Buffer<T, Cuda>, &'b mut ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Uninit<T, Cuda>, &'b mut Growable<T, Cuda>);
