//! Writing a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

pub fn write_whole(path: &Path, write: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    /// Two recorders may save to one path at once.
    static DRAFTS: AtomicU64 = AtomicU64::new(0);

    // A link must stay one, and a pipe or a device cannot be replaced.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    if fs::symlink_metadata(&real).is_ok_and(|existing| !existing.is_file()) {
        return write(File::create(path)?);
    }
    let mut draft = real.clone().into_os_string();
    draft.push(format!(".{}-{}.part", std::process::id(), DRAFTS.fetch_add(1, Relaxed)));
    write(File::create(&draft)?)
        .and_then(|()| fs::rename(&draft, real))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}
