//! This module lets a child process outlive this process's container.
//!
//! A container runtime, Nomad and systemd all stop a service by killing every process in its
//! cgroup. A child that must finish is therefore moved to the cgroups of PID 1. That needs the
//! host's PID namespace, since no process outlives its own.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::thread::LinkNameSpaceType;

use crate::mount_table::{Mount, MountTable};
use crate::sys;

/// Moves a process to the cgroups of PID 1. A failure is only logged, since the process does its
/// work in any cgroup.
pub(crate) fn move_out(pid: u32) {
    if let Err(error) = join_init(pid) {
        tracing::warn!(pid, %error, "a helper process stays in this container's cgroup");
    }
}

fn join_init(pid: u32) -> io::Result<()> {
    if fs::read("/proc/1/cgroup")? == fs::read("/proc/self/cgroup")? {
        return Ok(());
    }
    // The kernel shows cgroup paths, and allows moves, relative to the caller's cgroup namespace.
    sys::in_namespace(&File::open("/proc/1/ns/cgroup")?, LinkNameSpaceType::ControlGroup, || {
        let table = MountTable::read_from("/proc/1/mountinfo".as_ref())?;
        let cgroups = fs::read_to_string("/proc/1/cgroup")?;
        let directories = cgroups.lines().filter_map(|line| directory_of(line, &table));
        let join = |directory: PathBuf| fs::write(directory.join("cgroup.procs"), pid.to_string());
        directories.map(join).fold(Ok(()), Result::and)
    })
}

/// Returns the directory of the cgroup that a line of `/proc/1/cgroup` names.
fn directory_of(line: &str, table: &MountTable) -> Option<PathBuf> {
    let (controllers, cgroup) = line.split_once(':')?.1.split_once(':')?;
    let is_its_hierarchy = |mount: &&Mount| match controllers.split(',').next() {
        Some("") | None => mount.filesystem == "cgroup2",
        Some(first) => {
            mount.filesystem == "cgroup" && mount.filesystem_options.split(',').any(|o| o == first)
        }
    };
    table.iter().filter(is_its_hierarchy).find_map(|mount| {
        let within = Path::new(cgroup).strip_prefix(&mount.root).ok()?;
        Some(Path::new("/proc/1/root").join(mount.path.strip_prefix("/").ok()?).join(within))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cgroup_is_found_in_its_own_hierarchy() {
        let table = MountTable::parse(
            b"2 1 0:2 /node /cg/cpuset rw - cgroup x rw,cpuset\n\
              3 1 0:3 /node /cg/cpu rw - cgroup x rw,cpu,cpuacct\n\
              4 1 0:4 / /cg/unified rw - cgroup2 x rw\n",
        )
        .unwrap();
        let find = |line| directory_of(line, &table);
        assert_eq!(find("3:cpu,cpuacct:/node/a"), Some("/proc/1/root/cg/cpu/a".into()));
        assert_eq!(find("0::/init.scope"), Some("/proc/1/root/cg/unified/init.scope".into()));
        assert_eq!(find("5:name=systemd:/"), None);
    }
}
