//! The control groups that limit this process.

use std::path::{Path, PathBuf};

use procfs_core::{FromRead, ProcessCGroups};

/// One control group's directory. Version 1 names its files differently from version 2.
pub(super) struct Cgroup {
    pub directory: PathBuf,
    pub is_v1: bool,
}

/// This process's group for `controller`, and every group above it.
pub(super) fn of_this_process(controller: &str) -> Vec<Cgroup> {
    let memberships = super::read("/proc/self/cgroup").unwrap_or_default();
    under(Path::new("/sys/fs/cgroup"), &memberships, controller)
}

pub(super) fn under(root: &Path, memberships: &str, controller: &str) -> Vec<Cgroup> {
    let mut groups = Vec::new();
    for own in ProcessCGroups::from_read(memberships.as_bytes()).into_iter().flatten() {
        let is_v1 = own.controllers.iter().any(|name| name == controller);
        if is_v1 || own.controllers.is_empty() {
            let root = if is_v1 { root.join(controller) } else { root.to_owned() };
            let paths = Path::new(own.pathname.trim_start_matches('/')).ancestors();
            groups.extend(paths.map(|path| Cgroup { directory: root.join(path), is_v1 }));
        }
    }
    groups
}
