//! The only way in which a recorder writes to disk: to a file that it has made itself.
//!
//! If the wanted name is taken, the file gets the first vacant one of `job-2.csv`, `job-3.csv` and so on.
//! It is replaced only while it is still as this process left it. A pipe or a device is written in place.

use super::{
    draft::Draft,
    names::{behind_links, fill_if_vacant, is_vacant, with_suffix},
};
use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    path::{self, Path, PathBuf},
    process,
    time::SystemTime,
};

pub struct OwnFile {
    /// Absolute, since the program may change its directory.
    wanted: PathBuf,
    made: Option<Made>,
    appender: Option<File>,
}

struct Made {
    name: PathBuf,
    /// A forked child does not own its parent's files.
    process: u32,
    inode: u64,
    len: u64,
    /// Unknown after an append.
    modified: Option<SystemTime>,
}

impl OwnFile {
    /// Touches nothing yet.
    pub fn new(wanted: &Path) -> Self {
        let wanted = path::absolute(wanted).unwrap_or_else(|_| wanted.into());
        Self { wanted, made: None, appender: None }
    }

    pub fn wanted(&self) -> &Path {
        &self.wanted
    }

    /// The name that it got, once it has been made.
    pub fn name(&self) -> Option<&Path> {
        self.made.as_ref().map(|made| &*made.name)
    }

    /// Whether the wanted name is a pipe, a device or anything else that is not a regular file.
    pub fn is_special(&self) -> bool {
        fs::metadata(&self.wanted).is_ok_and(|it| !it.is_file())
    }

    /// Its name, if the file there is still as this process left it.
    pub fn intact_name(&self) -> Option<&Path> {
        let made = self.made.as_ref().filter(|made| made.process == process::id())?;
        let now = fs::metadata(&made.name).ok()?;
        let is_untouched = made.modified.is_none() || made.modified == now.modified().ok();
        (is_untouched && (made.inode, made.len) == (inode(&now), now.len())).then_some(&made.name)
    }

    /// Begins a new file in place, so that whoever has it open already sees what is appended.
    pub fn create(&mut self, write: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        let begin = |path: &Path| {
            let file = File::options().append(true).create(true).open(path)?;
            write(&file).map(|()| file)
        };
        self.appender = Some(match self.is_special() {
            true => begin(&self.wanted)?,
            false => self.take_name(|place| fill_if_vacant(place, || begin(place)))?,
        });
        Ok(())
    }

    /// Writes the file anew. It appears whole.
    pub fn replace(&mut self, write: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        if self.is_special() {
            return write(&File::create(&self.wanted)?);
        }
        self.appender = None;
        if let Some(name) = self.intact_name().map(Path::to_owned) {
            let place = behind_links(&name);
            let draft = Draft::write(&place, &write)?;
            // The name may have changed hands while the draft was written.
            if self.intact_name().is_some() {
                return draft.publish(&place).map(|()| self.note_made(name));
            }
        }
        self.take_name(|place| {
            let draft = Draft::write(place, &write)?;
            fill_if_vacant(place, || draft.publish(place))
        })
    }

    /// Adds to what `create` or `replace` wrote. Nothing is buffered, so the bytes outlive the process.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = match self.appender.take() {
            Some(file) => file,
            None => File::options().append(true).open(self.name().unwrap_or(&self.wanted))?,
        };
        self.appender.insert(file).write_all(bytes)?;
        if let Some(made) = &mut self.made {
            (made.len, made.modified) = (made.len + bytes.len() as u64, None);
        }
        Ok(())
    }

    /// Moves the file, and appends to it as before. One that is no longer intact is left where it is.
    pub fn rename(&mut self, wanted: PathBuf) -> io::Result<()> {
        let old = self.intact_name().map(behind_links);
        self.wanted = wanted;
        let Some(old) = old else { return Ok(()) };
        self.take_name(|place| fill_if_vacant(place, || fs::rename(&old, place)))
    }

    pub fn remove(&mut self) {
        self.appender = None;
        if let Some(name) = self.intact_name() {
            _ = fs::remove_file(name);
        }
        self.made = None;
    }

    /// `fill` gives `None` if it has lost that name to another recorder.
    fn take_name<T>(&mut self, fill: impl Fn(&Path) -> io::Result<Option<T>>) -> io::Result<T> {
        let (mut name, mut number) = (self.wanted.clone(), 1u64);
        loop {
            if is_vacant(&name)
                && let Some(filled) = fill(&behind_links(&name))?
            {
                if number > 1 {
                    let (wanted, name) = (self.wanted.display(), name.display());
                    let notice = format!("device-buddy: {wanted} is taken; recording to {name}\n");
                    _ = io::stderr().write_all(notice.as_bytes());
                }
                self.note_made(name);
                return Ok(filled);
            }
            number += 1;
            name = with_suffix(&self.wanted, &format!("-{number}"));
        }
    }

    /// Someone may have moved the file away already, which is no failure to write it.
    fn note_made(&mut self, name: PathBuf) {
        self.made = fs::metadata(&name).ok().map(|now| {
            let (inode, len, modified) = (inode(&now), now.len(), now.modified().ok());
            Made { name, process: process::id(), inode, len, modified }
        });
    }
}

#[cfg(unix)]
fn inode(metadata: &Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::ino(metadata)
}

/// `std` gives no file index here, so the length and the time must tell files apart.
#[cfg(not(unix))]
fn inode(_: &Metadata) -> u64 {
    0
}
