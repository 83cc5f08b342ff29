//! Writing a file so that it appears whole or not at all.

use std::{fs::File, io, path::Path};
use tempfile::{Builder, TempPath};

/// A file that is written beside its place. It is removed unless it is published.
pub struct Draft(TempPath);

impl Draft {
    pub fn write(place: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Self> {
        // `tempfile_in` would make a file that only its owner can read.
        let folder = place.parent().unwrap_or(place);
        let file = Builder::new().suffix(".part").make_in(folder, |it| File::create_new(it))?;
        write(file.as_file()).map(|()| Self(file.into_temp_path()))
    }

    pub fn publish(self, place: &Path) -> io::Result<()> {
        Ok(self.0.persist(place)?)
    }
}
