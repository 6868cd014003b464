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
        let in_pod = |pid| Some((pid, processes::pod_of(pid)?));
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
