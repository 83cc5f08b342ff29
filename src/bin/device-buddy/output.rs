//! An output file that appears whole or not at all.

use crate::failure::{Failure, Status};
use std::{
    fmt::Display,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

pub struct Output {
    pub file: File,
    path: PathBuf,
    /// Where it is being written, unless that is `path` itself.
    draft: Option<PathBuf>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        // A pipe or a device cannot be replaced, and a link must stay one.
        let is_special = fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file());
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".{}.part", std::process::id()));
        let file = if is_special { File::create(path) } else { File::create_new(&draft) };
        let file = file.map_err(|error| Failure::in_file(Status::BadInput, path, error))?;
        Ok(Self { file, path: path.into(), draft: (!is_special).then(|| draft.into()) })
    }

    pub fn bad(&self, cause: impl Display) -> Failure {
        Failure::in_file(Status::BadInput, &self.path, cause)
    }

    /// Writes the rest, and puts the file in its place.
    pub fn keep(self, rest: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Failure> {
        let rename = |()| self.draft.as_ref().map_or(Ok(()), |draft| fs::rename(draft, &self.path));
        rest(&self.file).and_then(rename).map_err(|error| self.bad(error))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(draft) = &self.draft {
            _ = fs::remove_file(draft);
        }
    }
}
