//! How much memory this process can have.

use std::fs::read_to_string;
use std::path::Path;

fn meminfo(text: &str, field: &str) -> Option<usize> {
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The tightest limit of this process's control group and those above it.
fn cgroup_limit(memberships: &str, root: &Path) -> Option<usize> {
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| {
            read_to_string(root.join(group).join(file)).ok()?.trim().parse::<usize>().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The host's memory, or the container's if that is less.
pub fn total_memory() -> usize {
    let host = read_to_string("/proc/meminfo").ok().and_then(|text| meminfo(&text, "MemTotal"));
    let group = read_to_string("/proc/self/cgroup")
        .ok()
        .and_then(|text| cgroup_limit(&text, Path::new("/sys/fs/cgroup")));
    host.into_iter().chain(group).min().unwrap_or(usize::MAX)
}

/// What the host could give now without killing a process for it.
pub fn available_memory() -> Option<usize> {
    let text = read_to_string("/proc/meminfo").ok()?;
    Some(meminfo(&text, "MemAvailable")? + meminfo(&text, "SwapFree").unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn the_tightest_limit_above_the_process_counts() {
        let root = std::env::temp_dir().join(format!("tensorway-cgroup-{}", std::process::id()));
        fs::create_dir_all(root.join("job/step")).unwrap();
        fs::create_dir_all(root.join("memory")).unwrap();
        fs::write(root.join("job/memory.max"), "4096\n").unwrap();
        fs::write(root.join("job/step/memory.max"), "max\n").unwrap();
        fs::write(root.join("memory/memory.limit_in_bytes"), "8192\n").unwrap();
        let limits = ["0::/job/step\n", "4:memory:/unseen\n3:cpu:/job\n", "0::/\n"]
            .map(|text| cgroup_limit(text, &root));
        fs::remove_dir_all(root).unwrap();
        assert_eq!(limits, [Some(4096), Some(8192), None]);
    }
}
