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
    /// Where it is being written and the file that it will replace, unless it is written in place.
    draft: Option<(PathBuf, PathBuf)>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        // A link must stay one, and a pipe or a device cannot be replaced.
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        let is_special = fs::symlink_metadata(&real).is_ok_and(|existing| !existing.is_file());
        let mut draft = real.clone().into_os_string();
        draft.push(format!(".{}.part", std::process::id()));
        let file = if is_special { File::create(path) } else { File::create_new(&draft) };
        let file = file.map_err(|error| Failure::in_file(Status::BadInput, path, error))?;
        Ok(Self { file, path: path.into(), draft: (!is_special).then(|| (draft.into(), real)) })
    }

    pub fn bad(&self, cause: impl Display) -> Failure {
        Failure::in_file(Status::BadInput, &self.path, cause)
    }

    /// Writes the rest, and puts the file in its place.
    pub fn keep(self, rest: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Failure> {
        let rename =
            |()| self.draft.as_ref().map_or(Ok(()), |(draft, real)| fs::rename(draft, real));
        rest(&self.file).and_then(rename).map_err(|error| self.bad(error))
    }
}

/// The same for two names of one file, also before it exists.
pub fn real_path(path: &Path) -> Option<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path)).ok()
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some((draft, _)) = &self.draft {
            _ = fs::remove_file(draft);
        }
    }
}
