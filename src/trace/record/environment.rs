//! Recording that is switched on with no rebuild.

use super::{Recorder, recorder::is_log};
use crate::{Error, backend::BackendError, pool::Observer};
use std::{
    env,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

const RING_EVENTS: usize = 1 << 20;

/// The recorder for a new pool, if the environment asks for one.
pub fn observer_from_environment() -> Result<Option<Arc<dyn Observer>>, Error> {
    static POOLS: AtomicUsize = AtomicUsize::new(0);
    let is_set = |name| env::var_os(name).filter(|value| !value.is_empty() && value != "0");
    let Some(mut path) = is_set("DEVICE_BUDDY_RECORD").map(PathBuf::from) else { return Ok(None) };
    if let number @ 1.. = POOLS.fetch_add(1, Ordering::Relaxed) {
        let ending = path.extension().unwrap_or_default().to_string_lossy();
        path = path.with_extension(format!("{number}.{ending}"));
    }

    // Either way a file is written at once, so that a bad path is known at once.
    let recorder = if is_log(&path) {
        Recorder::to_file(&path).inspect(|it| it.0.state.lock().flushes_each_row = true)
    } else {
        let recorder = Recorder::ring(RING_EVENTS).dump_on_out_of_memory(&path);
        recorder.0.state.lock().dump_on_close = Some(path.clone());
        recorder.save(&path).map(|()| recorder)
    };
    let unwritable =
        |error| BackendError::Other(format!("cannot record to {}: {error}", path.display()).into());
    let recorder = recorder.map_err(unwritable)?;
    let takes_backtraces = is_set("DEVICE_BUDDY_RECORD_BACKTRACES").is_some();
    Ok(Some(if takes_backtraces { recorder.with_backtraces() } else { recorder }.0))
}
