//! Writing a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

/// A file that is written beside its place. It is removed unless it is published.
pub struct Draft {
    /// `None` once it is published, since the name is then free for other drafts.
    path: Option<PathBuf>,
}

impl Draft {
    pub fn write(place: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Self> {
        // A process id is not unique among containers that share a folder, so names are tried in turn.
        let mut number = 0u64;
        loop {
            let mut path = place.to_owned().into_os_string();
            path.push(format!(".{number}.part"));
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                Err(error) => return Err(error),
                Ok(file) => {
                    let draft = Self { path: Some(path.into()) };
                    return write(&file).map(|()| draft);
                }
            }
        }
    }

    pub fn publish(mut self, place: &Path) -> io::Result<()> {
        self.path.iter().try_for_each(|path| fs::rename(path, place))?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            _ = fs::remove_file(path);
        }
    }
}
