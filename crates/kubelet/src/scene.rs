//! The node's mount namespaces and Pods, as its processes show them.

use std::collections::{HashMap, HashSet};

use holdfast_host::mount_table::MountTable;
use holdfast_host::processes::{self, Namespace, View};

use crate::error::{Error, Result};

pub struct Scene {
    pub namespaces: Vec<Namespace>,
    pub pods: Pods,
}

/// The Pod of each process that is in one, by UID.
#[derive(Default)]
pub struct Pods {
    by_process: HashMap<u32, String>,
    running: HashSet<String>,
}

impl Pods {
    pub fn read() -> Result<Self> {
        let in_pod = |pid| Some((pid, pod_in(&processes::cgroups_of(pid))?));
        let by_process: HashMap<_, _> = processes::all()?.into_iter().filter_map(in_pod).collect();
        Ok(Self { running: by_process.values().cloned().collect(), by_process })
    }

    pub fn of(&self, pid: u32) -> Option<&str> {
        self.by_process.get(&pid).map(String::as_str)
    }

    pub fn of_namespace(&self, namespace: &Namespace) -> Option<&str> {
        // A Pod's process may have entered the host's namespace.
        namespace.pids.iter().find_map(|pid| self.of(*pid)).filter(|_| !namespace.pids.contains(&1))
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_running(&self, pod: &str) -> bool {
        self.running.contains(pod)
    }
}

impl Scene {
    pub fn read() -> Result<Self> {
        Ok(Self { namespaces: processes::namespaces()?, pods: Pods::read()? })
    }
}

/// The mounts as kubelet sees them. Fails in a Pod that sees only its own processes, where every
/// volume would look unused.
pub fn host_table() -> Result<MountTable> {
    let is_in_a_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match processes::view_of(1) {
        _ if processes::describe(1).command == "pause" => Err(Error::Blind),
        View::Other(table) => Ok(table),
        View::Same if !is_in_a_pod => Ok(MountTable::read()?),
        View::Same | View::Hidden => Err(Error::Blind),
    }
}

/// Kubelet names a Pod's cgroup `podUID` or, under systemd, `...-podUID.slice` with `_` for `-`.
fn pod_in(cgroups: &str) -> Option<String> {
    cgroups.rsplit(['/', '\n']).find_map(|part| {
        let (_, uid) = part.trim_end_matches(".slice").rsplit_once("pod")?;
        let uid = uid.split([':', '.']).next()?.replace('_', "-");
        let is_uid =
            uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_uid.then_some(uid)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        let uid = "0f8fad5b-d9cb-469f-a165-70867728950e";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for cgroups in [
            format!("3:cpu:/kubepods/pod{uid}/abc\n0::/\n"),
            format!("0::/../../kubepods-burstable.slice/{slice}/cri-containerd-abc.scope\n"),
            format!("0::/system.slice/containerd.service/{slice}:cri-containerd:abc\n"),
        ] {
            assert_eq!(pod_in(&cgroups).as_deref(), Some(uid), "{cgroups}");
        }
        assert_eq!(pod_in("0::/kubepods.slice/podman.service\n"), None);
    }
}
