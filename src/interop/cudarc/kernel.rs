//! Buffers as kernel arguments.

use super::launch::Described;
use crate::{
    Buffer, Error, Growable, SharedBuffer, Uninit, View, ViewMut,
    backend::{
        Cuda,
        cuda::{
            Access::{self, Read, Write},
            Use,
        },
    },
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
/// Unlike `.arg(&buffer)`, it orders the launch whether or not cudarc tracks events, reports a refusal
/// at once, and marks the end of this very launch, so that other streams wait for no later one.
///
/// It may serve several launches, and each graph that captures one keeps the buffer. Give the stream to a pool, with
/// [`on_stream`](crate::Pool::on_stream), if this is used outside a capture and dropped within one. Otherwise nothing can
/// ever mark the end of that work: later uses of the buffer fail, and its block is never reused.
///
/// # Panics
///
/// `.arg` and [`address`](Self::address) do if a capture has begun or ended since this was made, and the use
/// [cannot be ordered](super#panics) anew.
#[derive(Debug)]
#[must_use]
pub struct OnStream<'a> {
    address: CUdeviceptr,
    begun: Use<'a>,
}

impl<'a> OnStream<'a> {
    /// For work on `stream` that only reads `buffer`.
    pub fn read<T: 'a>(
        buffer: impl Into<View<'a, T, Cuda>>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        Self::begin(buffer.into(), stream, Read)
    }

    /// For work on `stream` that may write `buffer`.
    pub fn write<T: 'a>(
        buffer: impl Into<ViewMut<'a, T, Cuda>>,
        stream: &'a CudaStream,
    ) -> Result<Self, Error> {
        let ViewMut { allocation, extent } = buffer.into();
        Self::begin(View { allocation, extent }, stream, Write)
    }

    /// For work on `stream` that fills `buffer`.
    pub fn fill<T>(buffer: &'a mut Uninit<T, Cuda>, stream: &'a CudaStream) -> Result<Self, Error> {
        Self::begin(View { allocation: &buffer.allocation, extent: buffer.extent }, stream, Write)
    }

    fn begin<T>(
        view: View<'a, T, Cuda>,
        stream: &'a CudaStream,
        access: Access,
    ) -> Result<Self, Error> {
        view.allocation.core().check_awake()?;
        let begun = view.allocation.checked(view.operand(access).begin(stream))?;
        Ok(Self { address: view.extent.address as u64, begun })
    }

    /// The device address, for libraries that take one. It serves while this lives, until a capture of the stream begins
    /// or ends: then ask for it again.
    pub fn address(&self) -> CUdeviceptr {
        *self.address_for_work()
    }

    #[inline]
    fn address_for_work(&self) -> &CUdeviceptr {
        if let Err(error) = self.begun.expect_work() {
            super::refuse(&error.into(), self.begun.context());
        }
        &self.address
    }
}

// SAFETY: the argument is a device address that outlives the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b OnStream<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b OnStream<'_>) -> &mut Self {
        self.arg(buffer.address_for_work())
    }
}

macro_rules! kernel_argument {
    ($access:expr, $($reference:ty),+) => {$(
        // SAFETY: the argument is a device address that outlives the launch. `Cuda` exists only
        // where a `usize` is as wide as one.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<$reference> for LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, buffer: $reference) -> &mut Self {
                let buffer: &'b _ = &*buffer;
                let view = View { allocation: &buffer.allocation, extent: buffer.extent };
                let backend = view.allocation.backend();
                let begun = view.allocation.core().check_awake().and_then(|()| {
                    let (operand, launch) = (view.operand($access), Described::new(self));
                    view.allocation.checked(backend.begin_argument(&operand, &launch))
                });
                match begun {
                    Ok(Some(placeholder)) => self.arg(placeholder),
                    Ok(None) => self.arg(&buffer.extent.address),
                    Err(error) => {
                        super::refuse(&error, backend.stream().context());
                        self.arg(&buffer.extent.address)
                    }
                }
            }
        }
    )+};
}

kernel_argument!(Read, &'b Buffer<T, Cuda>, &'b SharedBuffer<T, Cuda>, &'b Growable<T, Cuda>);
kernel_argument!(Read, &'b View<'_, T, Cuda>, &'b ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Buffer<T, Cuda>, &'b mut ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Uninit<T, Cuda>, &'b mut Growable<T, Cuda>);
