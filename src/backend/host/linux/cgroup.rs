//! The memory limits of the process's cgroup and of its ancestors, in cgroup v1 and v2.
//!
//! `/proc/self/cgroup` names the group within its hierarchy, and `/proc/self/mountinfo` says which
//! part of that hierarchy is mounted where. A container often sees only the part from its own group down.

use super::{entry, number, read};
use std::path::{Component, Path, PathBuf};

/// One group's limit.
pub struct Limit {
    pub bytes: usize,
    /// By the group and those below it, without the caches that the kernel would reclaim first.
    pub used: usize,
}

/// The mounted hierarchies that can have a memory controller.
pub struct Hierarchies {
    /// The file that names the process's groups. It is read each time, since a process can be moved.
    membership: PathBuf,
    mounts: Vec<Mount>,
}

struct Mount {
    version: Version,
    /// The group that `folder` shows.
    top: PathBuf,
    folder: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

impl Hierarchies {
    /// `root` is the folder that holds `proc`, and that mount points are relative to.
    pub fn under(root: &Path) -> Option<Self> {
        let table = read(root.join("proc/self/mountinfo"))?;
        let mounts = table.lines().filter_map(|line| Mount::parse(line, root)).collect();
        Some(Self { membership: root.join("proc/self/cgroup"), mounts })
    }

    /// The limits on this process that are lower than the machine's `total` bytes.
    pub fn limits_below(&self, total: usize) -> Vec<Limit> {
        let membership = read(&self.membership).unwrap_or_default();
        let mut limits = Vec::new();
        for mount in &self.mounts {
            let Some(own) = mount.folder_of_process(&membership) else { continue };
            for group in own.ancestors().take_while(|group| group.starts_with(&mount.folder)) {
                let limit = match mount.version {
                    Version::V2 => limit_in_v2(group, total),
                    // On older kernels a group can be set to leave its children out of its count.
                    Version::V1 if group != own && file(group, "use_hierarchy") == Some(0) => break,
                    Version::V1 => limit_in_v1(group, total, group == mount.folder),
                };
                limits.extend(limit);
            }
        }
        limits
    }
}

impl Mount {
    /// A line is `id parent device top folder options... - type source options`.
    fn parse(line: &str, root: &Path) -> Option<Self> {
        let (place, kind) = line.split_once(" - ")?;
        let mut kind = kind.split(' ');
        let version = match (kind.next()?, kind.nth(1)?) {
            ("cgroup2", _) => Version::V2,
            ("cgroup", options) if names_memory(options) => Version::V1,
            _ => return None,
        };
        let mut paths = place.split(' ').skip(3).map(unescape);
        let (top, folder) = (paths.next()?, paths.next()?);
        Some(Self { version, top: top.into(), folder: root.join(folder.trim_start_matches('/')) })
    }

    /// `None` if the process's group lies outside this mount. A line is `id:controllers:group`.
    fn folder_of_process(&self, membership: &str) -> Option<PathBuf> {
        let group = membership.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            match self.version {
                Version::V1 => names_memory(controllers).then_some(group),
                Version::V2 => controllers.is_empty().then_some(group),
            }
        })?;
        let below = Path::new(group).strip_prefix(&self.top).ok()?;
        let is_inside = below.components().all(|part| part != Component::ParentDir);
        is_inside.then(|| self.folder.join(below))
    }
}

fn names_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// The kernel writes these four characters of a mount's path in octal.
fn unescape(path: &str) -> String {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(path.to_owned(), |path, (code, plain)| path.replace(code, plain))
}

/// `None` if the file is missing, or says `max`.
fn file(group: &Path, name: &str) -> Option<usize> {
    number(&read(group.join(format!("memory.{name}")))?)
}

fn used(group: &Path, usage: &str, caches: &[&str]) -> usize {
    let table = read(group.join("memory.stat")).unwrap_or_default();
    let caches = caches.iter().filter_map(|name| entry(&table, name));
    caches.fold(file(group, usage).unwrap_or(0), usize::saturating_sub)
}

/// `memory.high` counts too: past it the kernel throttles the group until it has shrunk.
fn limit_in_v2(group: &Path, total: usize) -> Option<Limit> {
    let bytes = ["max", "high"].iter().filter_map(|name| file(group, name)).min()?;
    // `file` would include tmpfs and shared memory, which cannot be dropped.
    let caches = ["active_file", "inactive_file", "slab_reclaimable"];
    (bytes < total).then(|| Limit { bytes, used: used(group, "current", &caches) })
}

/// The highest group that is mounted also gives the least limit of those that are hidden above it.
fn limit_in_v1(group: &Path, total: usize, is_top: bool) -> Option<Limit> {
    let hidden = || entry(&read(group.join("memory.stat"))?, "hierarchical_memory_limit");
    let bytes =
        file(group, "limit_in_bytes").into_iter().chain(is_top.then(hidden).flatten()).min()?;
    let caches = ["total_active_file", "total_inactive_file"];
    (bytes < total).then(|| Limit { bytes, used: used(group, "usage_in_bytes", &caches) })
}
