//! An output file that appears whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

pub struct Output {
    pub file: File,
    /// Where it is being written, and where it goes.
    rename: Option<(PathBuf, PathBuf)>,
}

impl Output {
    pub fn create(path: &Path) -> io::Result<Self> {
        // A pipe or a device cannot be replaced, and a link must stay one.
        if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return Ok(Self { file: File::create(path)?, rename: None });
        }
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".{}.part", std::process::id()));
        Ok(Self { file: File::create_new(&draft)?, rename: Some((draft.into(), path.into())) })
    }

    pub fn keep(self) -> io::Result<()> {
        self.rename.as_ref().map_or(Ok(()), |(draft, path)| fs::rename(draft, path))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some((draft, _)) = &self.rename {
            _ = fs::remove_file(draft);
        }
    }
}
