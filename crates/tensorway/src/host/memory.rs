//! How much memory this process can have.

use std::fs::read_to_string;
use std::path::Path;

fn meminfo(text: &str, field: &str) -> Option<usize> {
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The files of one version of control groups.
struct Files {
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for what the kernel takes back before it kills.
    reclaimable: &'static [&'static str],
}

const V1: Files = Files {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
const V2: Files = Files {
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

type Measure = fn(&Files, &Path) -> Option<usize>;

fn number(path: &Path) -> Option<usize> {
    read_to_string(path).ok()?.trim().parse().ok()
}

fn limit(files: &Files, group: &Path) -> Option<usize> {
    number(&group.join(files.limit))
}

fn headroom(files: &Files, group: &Path) -> Option<usize> {
    let (limit, usage) = (limit(files, group)?, number(&group.join(files.usage))?);
    let stat = read_to_string(group.join("memory.stat")).ok()?;
    let lines = stat.lines().filter_map(|line| line.split_once(' '));
    let cached = lines.filter(|(name, _)| files.reclaimable.contains(name));
    let cached: usize = cached.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum();
    Some(limit.saturating_sub(usage.saturating_sub(cached)))
}

/// The least that `measure` finds in this process's control group and those above it.
fn tightest(memberships: &str, root: &Path, measure: Measure) -> Option<usize> {
    let found = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, files) = match controllers {
            "" => (root.to_owned(), &V2),
            _ if controllers.split(',').any(|name| name == "memory") => (root.join("memory"), &V1),
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| measure(files, &root.join(group))).min()
    });
    found.min()
}

fn of_container(measure: Measure) -> Option<usize> {
    tightest(&read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"), measure)
}

/// The host's memory, or the container's if that is less.
pub fn total_memory() -> usize {
    let host = read_to_string("/proc/meminfo").ok().and_then(|text| meminfo(&text, "MemTotal"));
    host.into_iter().chain(of_container(limit)).min().unwrap_or(usize::MAX)
}

/// What the host and the container could give now without killing a process for it.
pub fn available_memory() -> Option<usize> {
    let text = read_to_string("/proc/meminfo").ok()?;
    let free = meminfo(&text, "MemAvailable")?.min(of_container(headroom).unwrap_or(usize::MAX));
    Some(free + meminfo(&text, "SwapFree").unwrap_or(0))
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
            .map(|text| tightest(text, &root, limit));
        fs::write(root.join("job/memory.current"), "4000\n").unwrap();
        fs::write(root.join("job/memory.stat"), "shmem 900\ninactive_file 1000\n").unwrap();
        let left = tightest("0::/job/step\n", &root, headroom);
        fs::remove_dir_all(root).unwrap();
        assert_eq!(limits, [Some(4096), Some(8192), None]);
        assert_eq!(left, Some(1096));
    }
}
