//! The memory that the machine and the process's cgroups have available.

use super::{cgroup::Hierarchies, entry, read};
use once_cell::race::OnceBox;
use std::path::Path;

pub fn free_and_total() -> Option<(usize, usize)> {
    // The table of mounts can be long, and cgroup file systems stay where they are.
    static MOUNTED: OnceBox<Hierarchies> = OnceBox::new();
    let root = Path::new("/");
    let mounted = MOUNTED.get_or_try_init(|| Hierarchies::under(root).map(Box::new).ok_or(()));
    read_under(root, mounted.ok())
}

/// `root` is the folder that holds `proc`.
pub fn read_under(root: &Path, mounted: Option<&Hierarchies>) -> Option<(usize, usize)> {
    let table = read(root.join("proc/meminfo"))?;
    let bytes = |name| entry(&table, name).map(|kib| kib.saturating_mul(1024));
    let (free, total) = (bytes("MemAvailable:")?, bytes("MemTotal:")?);
    let limits = mounted.map(|it| it.limits_below(total)).unwrap_or_default();
    Some(limits.iter().fold((free, total), |(free, total), limit| {
        (free.min(limit.bytes.saturating_sub(limit.used)), total.min(limit.bytes))
    }))
}
