//! The pool of each device, which is made at its first use and lasts as long as the process.

use crate::{
    bridge::Bridge,
    driver::{self, Context, Outcome},
    errors::code_of,
    settings::Settings,
    startup,
};
use cudarc::driver::{CudaContext, DriverError};
use device_buddy::{
    Error, Pool,
    backend::{BackendError, Cuda},
};
use std::{
    cell::Cell,
    panic::{catch_unwind, resume_unwind},
    sync::{Mutex, OnceLock, PoisonError},
};

#[derive(Debug)]
pub struct Device {
    /// The device's primary context, which the pool keeps alive.
    pub context: Context,
    /// Its home is the per-thread stream, as candle's is.
    pub pool: Pool<Cuda>,
    pub bridge: Bridge,
    pub has_memory_pools: bool,
}

static DEVICES: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();

/// The devices that have a pool, with their numbers.
#[inline]
pub fn opened() -> impl Iterator<Item = (usize, &'static Device)> {
    let slots = DEVICES.get().map_or(&[][..], |slots| slots);
    slots.iter().enumerate().filter_map(|(ordinal, slot)| Some((ordinal, slot.get()?)))
}

/// The device whose pool is of this very context.
#[inline]
pub fn with_pool_in(context: Context) -> Option<&'static Device> {
    opened().map(|(_, device)| device).find(|device| device.context == context)
}

/// The device whose pool has this address.
pub fn containing(address: usize) -> Option<&'static Device> {
    opened().map(|(_, device)| device).find(|device| device.pool.contains(address))
}

thread_local!(static IS_OPENING: Cell<bool> = const { Cell::new(false) });

/// The device of any context, unless the call comes from the argument of `install!`.
#[inline]
pub fn of(context: Context) -> Outcome<Option<&'static Device>> {
    with_pool_in(context).map_or_else(|| open_for_hook(context), |device| Ok(Some(device)))
}

#[cold]
fn open_for_hook(context: Context) -> Outcome<Option<&'static Device>> {
    if IS_OPENING.get() {
        return Ok(None);
    }
    match open(context.ordinal()?) {
        // A bad setting would fail every later call too, and no code could say why.
        Err(error @ (Error::Config(_) | Error::Backend(BackendError::Other(_)))) => {
            startup::refuse(error)
        }
        outcome => outcome.map(Some).map_err(code_of),
    }
}

/// A failure is not remembered, since it may be for want of memory.
#[cold]
pub fn open(ordinal: usize) -> Result<&'static Device, Error> {
    static OPENING: Mutex<()> = Mutex::new(());

    let missing = Error::Config("the program lacks the line `device_buddy_candle::install!();`");
    let settings = Settings::installed().ok_or(missing)?;
    let count = CudaContext::device_count().map_err(failure("cuInit"))?;
    let slots = DEVICES.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
    let slot = slots.get(ordinal).ok_or(BackendError::NoDevice(ordinal))?;
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    if IS_OPENING.get() {
        return Err(Error::Config(
            "the argument of `install!` cannot use a pool that is not made yet",
        ));
    }
    let _opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    IS_OPENING.set(true);
    let made = catch_unwind(|| Context::restoring(|| Device::new(ordinal, settings)));
    IS_OPENING.set(false);
    let made =
        made.unwrap_or_else(|panic| resume_unwind(panic)).map_err(call("cuCtxGetCurrent"))??;
    let device = slot.get_or_init(|| made);
    device.bridge.register();
    Ok(device)
}

fn call(call: &'static str) -> impl Fn(driver::Code) -> BackendError {
    move |code| BackendError::Call { call, code: code as i32 }
}

fn failure(name: &'static str) -> impl Fn(DriverError) -> BackendError {
    move |DriverError(code)| call(name)(code as driver::Code)
}

impl Device {
    fn new(ordinal: usize, settings: &Settings) -> Result<Self, Error> {
        let owner = CudaContext::new(ordinal).map_err(failure("cuDevicePrimaryCtxRetain"))?;
        let context = Context::new(owner.cu_ctx()).ok_or(BackendError::NoDevice(ordinal))?;
        let has_memory_pools =
            driver::has_memory_pools(ordinal).map_err(call("cuDeviceGetAttribute"))?;
        let pool =
            settings.apply(Pool::builder(Cuda::on_stream(&owner.per_thread_stream())?)).build()?;
        // SAFETY: the per-thread stream lasts as long as the context. The hooks begin every capture through the pool.
        unsafe { pool.register_stream(owner.per_thread_stream().cu_stream()) };
        Ok(Self { context, bridge: Bridge::new(&pool, &owner)?, pool, has_memory_pools })
    }
}
