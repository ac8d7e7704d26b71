//! The limits that keep a process from registering memory, and what lifts them.

use std::io;
use std::path::PathBuf;

use rustix::process::{Resource, getrlimit};
use tensorway_proto::units::Size;

use super::cgroup::{self, Cgroup};
use super::{read, status};

const CAP_IPC_LOCK: u32 = 14;
pub(crate) const RAISE_LOCKED_MEMORY: &str = "run `ulimit -l unlimited` before starting the process \
    (Slurm: `srun --propagate=NONE`; Docker: `--ulimit memlock=-1`; Kubernetes: add the capability IPC_LOCK)";

/// The most bytes that this process may pin, if there is a limit that applies to it.
pub(crate) fn locked_memory() -> Option<u64> {
    let capable = status().is_some_and(|status| status.capeff >> CAP_IPC_LOCK & 1 == 1);
    // The kernel counts the capability only in the first user namespace, which maps every id.
    let first = read("/proc/self/uid_map").is_none_or(|map| map.ends_with(" 4294967295"));
    getrlimit(Resource::Memlock).current.filter(|_| !(capable && first))
}

/// The lines of `rdma.max` that limit this process's control group or one above it, each with
/// its file.
pub(crate) fn rdma_cgroup() -> Vec<(String, PathBuf)> {
    rdma_limits(&cgroup::of_this_process("rdma"))
}

fn rdma_limits(groups: &[Cgroup]) -> Vec<(String, PathBuf)> {
    let mut limits = Vec::new();
    for file in groups.iter().map(|group| group.directory.join("rdma.max")) {
        let text = read(&file).unwrap_or_default();
        let is_set = |line: &&str| line.split(' ').skip(1).any(|limit| !limit.ends_with("=max"));
        let set = text.lines().map(str::trim).filter(is_set);
        limits.extend(set.map(|line| (line.to_owned(), file.clone())));
    }
    limits
}

/// Says why a device refused something, with the limit that is to blame if there is one.
/// `pinning` is the bytes that were to be pinned.
pub(crate) fn explain(error: &io::Error, pinning: usize) -> String {
    use io::ErrorKind::{OutOfMemory, PermissionDenied, WouldBlock};
    match (error.kind(), locked_memory(), rdma_cgroup()) {
        (OutOfMemory | PermissionDenied, Some(limit), _) => {
            let kib = status().and_then(|status| status.vmpin);
            let (limit, pinned) = (Size(limit), Size(kib.unwrap_or(0) << 10));
            let wanted = if pinning > 0 {
                format!("{} wanted, but ", Size(pinning as u64))
            } else {
                String::new()
            };
            format!(
                "{wanted}the locked-memory limit (RLIMIT_MEMLOCK) is {limit}, with {pinned} in use; {RAISE_LOCKED_MEMORY}"
            )
        }
        (WouldBlock | OutOfMemory, _, limits) if !limits.is_empty() => {
            let limits: Vec<_> = limits
                .iter()
                .map(|(limit, file)| format!("{limit} in {}", file.display()))
                .collect();
            format!("the control group's limit is reached ({}); raise it", limits.join(", "))
        }
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tree::Tree;

    #[test]
    fn only_limits_that_are_set_are_named() {
        let tree = Tree::new();
        tree.file(
            "job/rdma.max",
            "mlx5_0 hca_handle=max hca_object=20 \nmlx5_1 hca_handle=max hca_object=max ",
        );
        tree.file("job/step/rdma.max", "mlx5_0 hca_handle=max hca_object=max ");
        let limits = rdma_limits(&cgroup::under(&tree.0, "3:cpu:/job\n0::/job/step\n", "rdma"));
        let [(limit, file)] = limits.as_slice() else { panic!("{limits:?}") };
        assert!(limit.contains("hca_object=20") && file.ends_with("job/rdma.max"), "{limit}");
    }
}
