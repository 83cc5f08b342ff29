//! Making pools and handles on them, and calls on a whole pool.

use crate::{
    handles::{Handle, Object, Share, cuda, open, with_share},
    status::{Outcome, Status, answer, call, null},
};
use device_buddy::{
    Contents, Error, Limit, Pool,
    backend::{Backend, Cuda, Host},
};
use std::{
    borrow::Cow,
    ffi::{CStr, c_char, c_void},
};

/// A new pool's settings. Zeros are the defaults. `DEVICE_BUDDY_CHECK` and `DEVICE_BUDDY_RECORD` in the environment apply too.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The most bytes that it may reserve, or 0 for no limit.
    pub limit: usize,
    /// Whether it catches overruns and writes after free, with red zones and poison.
    pub is_checked: bool,
}

fn build<B: Backend>(backend: B, options: Option<&Options>) -> Outcome<Share<B>> {
    let Options { limit, is_checked } = options.copied().unwrap_or_default();
    let limit = if limit == 0 { Limit::None } else { Limit::Bytes(limit) };
    Ok(Share {
        pool: Pool::builder(backend)
            .limit(limit)
            .red_zones(is_checked)
            .poison(is_checked)
            .build()?,
        budget: None,
    })
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn text<'a>(name: *const c_char) -> Outcome<Cow<'a, str>> {
    // SAFETY: the pointer is not null, so it leads to a C string.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy()).ok_or_else(null)
}

/// Makes a pool of host memory. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_host_pool(options: *const Options, pool: *mut Handle) -> Status {
    // SAFETY: each pointer is null or valid.
    unsafe { answer(pool, || open(Object::Host(build(Host::new(), options.as_ref())?))) }
}

/// Makes a pool of a CUDA device's memory. The handle allocates for the default stream. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_cuda_pool(
    device: u32,
    options: *const Options,
    pool: *mut Handle,
) -> Status {
    let backend = || Cuda::open(device as usize).map_err(Error::from);
    // SAFETY: each pointer is null or valid.
    unsafe { answer(pool, || open(Object::Cuda(build(backend()?, options.as_ref())?))) }
}

/// Makes a handle on the same CUDA pool for another stream, which must never be destroyed. The calls that name that stream get quicker too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_on_stream(
    pool: Handle,
    stream: *mut c_void,
    handle: *mut Handle,
) -> Status {
    const STREAM_PER_THREAD: usize = 2;
    // SAFETY: the caller keeps the handle open, and the stream of its context alive for good.
    unsafe {
        answer(handle, || {
            let pool = cuda(pool)?;
            let on_stream =
                pool.on_stream(pool.stream().context().wrap_borrowed_stream(stream.cast()))?;
            // Registering the per-thread handle would need a promise about captures.
            if stream.addr() != STREAM_PER_THREAD {
                pool.register_stream(stream.cast());
            }
            open(Object::Cuda(Share { pool: on_stream, budget: None }))
        })
    }
}

/// Makes a handle on the same pool, whose blocks have this label in reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_labelled(
    pool: Handle,
    label: *const c_char,
    handle: *mut Handle,
) -> Status {
    // SAFETY: the caller keeps the handle open, and each pointer is null or valid.
    unsafe {
        answer(handle, || {
            with_share!(pool, |it, object| open(object(Share {
                pool: it.pool.labelled(text(label)?),
                budget: None
            })))
        })
    }
}

/// Makes a handle on the same pool, whose blocks count against a new budget of `limit` bytes, and against any that `pool` has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_budget(
    pool: Handle,
    name: *const c_char,
    limit: usize,
    handle: *mut Handle,
) -> Status {
    // SAFETY: the caller keeps the handle open, and each pointer is null or valid.
    unsafe {
        answer(handle, || {
            with_share!(pool, |it, object| {
                let budget = it.pool.budget(&text(name)?, limit);
                open(object(Share { pool: Pool::clone(&budget), budget: Some(budget) }))
            })
        })
    }
}

/// Changes the limit of the budget that `db_budget` made this handle for, or else of the pool, which it trims if need be. `SIZE_MAX` is no
/// limit. One below what is held is a bad argument.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_set_limit(pool: Handle, limit: usize) -> Status {
    // SAFETY: the caller keeps the handle open.
    call(|| unsafe {
        with_share!(pool, |it, _| Ok(it
            .budget
            .as_ref()
            .map_or_else(|| it.pool.set_limit(limit), |it| it.set_limit(limit))?))
    })
}

/// Gives the pool's idle memory back to the system. It waits for the streams that have freed any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_trim(pool: Handle) -> Status {
    // SAFETY: the caller keeps the handle open.
    call(|| unsafe { with_share!(pool, |it, _| Ok(it.pool.trim().map(drop)?)) })
}

/// Waits for the whole device, and then frees the blocks that were kept for recorded streams which have no handle. CUDA ends any capture
/// that is running, so call it only when none is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_synchronize(pool: Handle) -> Status {
    // SAFETY: the caller keeps the handle open.
    call(|| Ok(unsafe { cuda(pool) }?.synchronize_context()?))
}

/// Gives all the pages of a CUDA pool back, and keeps their addresses. The contents go to host memory, or else come back as zeros. All work on
/// the pool's blocks has ended, no other thread is using the pool, and nothing uses a block until `db_wake`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_sleep(pool: Handle, keeps_contents: bool) -> Status {
    let contents = if keeps_contents { Contents::Save } else { Contents::Discard };
    // SAFETY: the caller keeps the handle open, and everything else away from the pool.
    call(|| Ok(unsafe { cuda(pool)?.sleep(contents) }.map(drop)?))
}

/// Maps a sleeping pool's pages again. After a failure it can be tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn db_wake(pool: Handle) -> Status {
    // SAFETY: the caller keeps the handle open.
    call(|| Ok(unsafe { cuda(pool) }?.wake()?))
}
