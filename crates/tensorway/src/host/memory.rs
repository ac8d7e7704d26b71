//! How much memory this process can have.

use std::os::unix::fs::MetadataExt;

use procfs_core::process::Status;
use procfs_core::{FromRead, Meminfo};
use rustix::process::{Resource, getrlimit};

use super::cgroup::{self, Cgroup};
use super::read;

fn limit(group: &Cgroup) -> Option<usize> {
    let file = if group.is_v1 { "memory.limit_in_bytes" } else { "memory.max" };
    read(group.directory.join(file))?.parse().ok()
}

fn headroom(group: &Cgroup) -> Option<usize> {
    // The list has the lines of `memory.stat` for what the kernel takes back before it kills.
    let (file, reclaimable): (_, &[_]) = match group.is_v1 {
        true => ("memory.usage_in_bytes", &["total_active_file", "total_inactive_file"]),
        false => ("memory.current", &["active_file", "inactive_file", "slab_reclaimable"]),
    };
    let (limit, usage) = (limit(group)?, read(group.directory.join(file))?.parse::<usize>().ok()?);
    let stat = read(group.directory.join("memory.stat"))?;
    let lines = stat.lines().filter_map(|line| line.split_once(' '));
    let cached = lines.filter(|(name, _)| reclaimable.contains(name));
    let cached: usize = cached.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum();
    Some(limit.saturating_sub(usage.saturating_sub(cached)))
}

/// The host's memory, or the container's if that is less.
pub fn total_memory() -> usize {
    // A sandbox's `meminfo` may lack lines that the parser requires.
    let host = Meminfo::from_file("/proc/meminfo").map(|it| it.mem_total as usize);
    let host = host.unwrap_or_else(|_| {
        let system = rustix::system::sysinfo();
        system.totalram as usize * system.mem_unit as usize
    });
    cgroup::of_this_process("memory").iter().filter_map(limit).fold(host, usize::min)
}

/// What the host and the container could give now without killing a process for it.
pub fn available_memory() -> Option<usize> {
    let (host, groups) = (Meminfo::from_file("/proc/meminfo"), cgroup::of_this_process("memory"));
    let (available, swap) = host.map_or((None, 0), |host| (host.mem_available, host.swap_free));
    let free = groups.iter().filter_map(headroom).chain(available.map(|bytes| bytes as usize));
    Some(free.min()?.saturating_add(swap as usize))
}

/// Names the innermost control group that limits this process's memory, if any does.
pub fn limiting_cgroup() -> Option<u64> {
    // Version 1 shows the absence of a limit as a huge number.
    let is_limited = |group: &Cgroup| limit(group).is_some_and(|limit| limit < 1 << 60);
    let find = || cgroup::of_this_process("memory").into_iter().find(is_limited);
    thread_local!(static FOUND: std::cell::OnceCell<Option<u64>> = const { std::cell::OnceCell::new() });
    FOUND.with(|found| *found.get_or_init(|| Some(find()?.directory.metadata().ok()?.ino())))
}

/// How many mappings a process may have.
pub fn max_mappings() -> usize {
    thread_local!(static MOST: Option<usize> = read("/proc/sys/vm/max_map_count").and_then(|it| it.parse().ok()));
    MOST.with(|most| most.unwrap_or(65530))
}

/// How many more bytes `ulimit -v` lets this process map. `None` if there is no limit.
pub fn free_addresses() -> Option<usize> {
    let limit = getrlimit(Resource::As).current?;
    let mapped = Status::from_file("/proc/self/status").ok()?.vmsize? << 10;
    Some(limit.saturating_sub(mapped) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tree::Tree;

    #[test]
    fn the_tightest_limit_above_the_process_counts() {
        let tree = Tree::new();
        tree.file("job/memory.max", 4096);
        tree.file("job/step/memory.max", "max");
        tree.file("memory/memory.limit_in_bytes", 8192);
        tree.file("job/memory.current", 4000);
        tree.file("job/memory.stat", "shmem 900\ninactive_file 1000");
        let groups = |memberships| cgroup::under(&tree.0, memberships, "memory");
        let limits = ["0::/job/step\n", "4:memory:/unseen\n3:cpu:/job\n", "0::/\n"]
            .map(|memberships| groups(memberships).iter().filter_map(limit).min());
        assert_eq!(limits, [Some(4096), Some(8192), None]);
        assert_eq!(groups("0::/job/step\n").iter().filter_map(headroom).min(), Some(1096));
    }
}
