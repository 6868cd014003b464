//! This module checks for the programs and the kernel features that volumes need.

use std::path::Path;

use crate::filesystem::{ext4, xfs};
use crate::{HostError, Result, cgroup, files, lvm, tracking};

const OLDEST_KERNEL: (u32, u32) = (5, 14);
/// Before this version, a loop device passes discards on even when `discard_max_bytes` is 0.
const FIRST_TO_STOP_DISCARDS: (u32, u32) = (5, 19);

pub fn missing_programs(with_lvm: bool) -> Vec<(&'static str, HostError)> {
    let always = [&ext4::MKFS, &ext4::FSCK, &ext4::RESIZE, &xfs::MKFS, &crate::disk::BLKID];
    let all = always.into_iter().chain(with_lvm.then_some(&lvm::LVM));
    all.filter_map(|program| Some((program.name, program.locate().err()?))).collect()
}

/// Returns the name of each missing feature, with a message that gives the cause and the fix.
pub fn missing_features(
    io_cgroup: Option<&Path>,
    has_file_pools: bool,
) -> Result<Vec<(&'static str, String)>> {
    let mut missing = missing_in_release(&kernel_release(), has_file_pools);
    if files::kind("/dev/loop-control".as_ref())?.is_none() {
        let problem = "/dev/loop-control does not exist; load the kernel module `loop`";
        missing.push(("loop", problem.to_owned()));
    }
    if let Err(error) = tracking::check(None) {
        let problem = format!(
            "changed blocks are not tracked ({}), so a copy of a volume in use compares hashes of \
             all of it; use a kernel with BTF and BPF tracing, and let Holdfast call bpf(2)",
            error.without_remedy()
        );
        missing.push(("tracking", problem));
    }
    if let Some(path) = io_cgroup
        && let Some(unfit) = cgroup::unfitness(path)?
    {
        let problem = format!(
            "I/O limits are refused, since the cgroup {path:?} {unfit}, or set no ioCgroup"
        );
        missing.push(("io.max", problem));
    }
    Ok(missing)
}

fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn version_in(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(['.', '-']).map_while(|number| number.parse().ok());
    numbers.next().zip(numbers.next())
}

pub(crate) fn kernel_is_at_least(version: (u32, u32)) -> bool {
    version_in(&kernel_release()) >= Some(version)
}

fn missing_in_release(release: &str, has_file_pools: bool) -> Vec<(&'static str, String)> {
    let Some(version) = version_in(release) else { return Vec::new() };
    let mut missing = Vec::new();
    if version < OLDEST_KERNEL {
        let problem =
            format!("Linux {release} cannot set the flags of a detached mount; use 5.14 or later");
        missing.push(("mount_setattr", problem));
    }
    if version < FIRST_TO_STOP_DISCARDS && has_file_pools {
        let problem = format!(
            "on Linux {release}, a trim takes the reserved space from a thick volume in a file \
             pool, until the agent reserves it again; use 5.19 or later or an LVM pool, or \
             run no fstrim on volumes"
        );
        missing.push(("discard_max_bytes", problem));
    }
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_stop_discards_is_named_only_where_there_are_file_pools() {
        let missing = |release, has_file_pools| -> Vec<_> {
            missing_in_release(release, has_file_pools).iter().map(|(name, _)| *name).collect()
        };
        assert_eq!(missing("5.15.0-91-generic", true), ["discard_max_bytes"]);
        assert_eq!(missing("5.10.0", false), ["mount_setattr"]);
        assert!(missing("5.15.0", false).is_empty() && missing("5.19.0", true).is_empty());
    }
}
