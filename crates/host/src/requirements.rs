//! The programs and the features of the kernel that volumes need.

use std::path::Path;

use crate::filesystem::{ext4, xfs};
use crate::{HostError, Result, cgroup, files, lvm};

const OLDEST_KERNEL: (u32, u32) = (5, 14);

pub fn missing_programs(with_lvm: bool) -> Vec<(&'static str, HostError)> {
    let always = [&ext4::MKFS, &ext4::FSCK, &ext4::RESIZE, &xfs::MKFS, &crate::disk::BLKID];
    let all = always.into_iter().chain(with_lvm.then_some(&lvm::LVM));
    all.filter_map(|program| Some((program.name, program.locate().err()?))).collect()
}

/// Each with its cause and its fix.
pub fn missing_features(io_cgroup: Option<&Path>) -> Result<Vec<(&'static str, String)>> {
    let mut missing = Vec::new();
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map_while(|number| number.parse().ok());
    if numbers.next().zip(numbers.next()).is_some_and(|version| version < OLDEST_KERNEL) {
        missing.push((
            "mount_setattr",
            format!("Linux {release} cannot set the flags of a detached mount; use 5.14 or later"),
        ));
    }
    if files::kind("/dev/loop-control".as_ref())?.is_none() {
        missing.push((
            "loop",
            "/dev/loop-control does not exist; load the kernel module `loop`".to_owned(),
        ));
    }
    if let Some(path) = io_cgroup
        && let Some(unfit) = cgroup::unfitness(path)?
    {
        missing.push((
            "io.max",
            format!(
                "I/O limits are refused, since the cgroup {path:?} {unfit}, or set no ioCgroup"
            ),
        ));
    }
    Ok(missing)
}
