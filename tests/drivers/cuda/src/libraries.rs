//! Finds and loads the stand-in's shared libraries, here and in child processes.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

#[derive(Debug)]
pub struct Libraries {
    pub driver: Library,
    _cublas: Library,
    driver_path: PathBuf,
    cublas_path: PathBuf,
}

impl Libraries {
    /// From here on, each library answers a `dlopen` of its SONAME.
    ///
    /// Panics if one is missing: a broken build must not pass as a skipped test.
    pub fn load() -> Self {
        let driver_path = find("libstand_in_cuda_driver.so");
        let cublas_path = find("libstand_in_cublas.so");
        Self { driver: open(&driver_path), _cublas: open(&cublas_path), driver_path, cublas_path }
    }

    pub fn expose_to(&self, command: &mut Command) {
        // A folder of its own, since Cargo's are searched by tests that want the real driver.
        let folder = self.driver_path.with_file_name("stand-in-cuda");
        for (target, name) in
            [(&self.driver_path, "libcuda.so"), (&self.cublas_path, "libcublas.so")]
        {
            link(target, &folder, name).unwrap_or_else(|error| {
                panic!("cannot link {name} in {}: {error}", folder.display())
            });
        }
        let inherited = match command.get_envs().find(|(name, _)| *name == SEARCH_PATH) {
            Some((_, value)) => value.map(OsStr::to_owned),
            None => env::var_os(SEARCH_PATH),
        };
        let folders = [folder].into_iter().chain(inherited.iter().flat_map(env::split_paths));
        command.env(SEARCH_PATH, env::join_paths(folders).expect("the build path has no colon"));
    }
}

/// Tests sit beside the libraries, and examples one folder over. Doctests are built elsewhere,
/// and have only the search path that Cargo sets.
fn find(file: &str) -> PathBuf {
    let executable = env::current_exe().expect("the executable has a path");
    let beside = executable.ancestors().skip(1).take(2).map(|folder| folder.join("deps"));
    let search_path = env::var_os(SEARCH_PATH).unwrap_or_default();
    beside
        .chain(env::split_paths(&search_path))
        .find_map(|folder| folder.join(file).canonicalize().ok())
        .unwrap_or_else(|| {
            panic!("{file} is not near {} or on {SEARCH_PATH}", executable.display())
        })
}

fn open(path: &Path) -> Library {
    // SAFETY: the stand-in libraries run no code of their own when loaded.
    unsafe { Library::new(path) }
        .unwrap_or_else(|error| panic!("cannot load {}: {error:?}", path.display()))
}

#[cfg(unix)]
fn link(target: &Path, folder: &Path, name: &str) -> io::Result<()> {
    // Renaming replaces a stale link without other test processes seeing a gap.
    let fresh = folder.join(format!("{name}.{}", std::process::id()));
    std::fs::create_dir_all(folder)?;
    static ONE_THREAD_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_THREAD_AT_A_TIME.lock();
    std::os::unix::fs::symlink(target, &fresh)?;
    std::fs::rename(fresh, folder.join(name))
}

#[cfg(not(unix))]
fn link(_target: &Path, _folder: &Path, _name: &str) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
