//! This module reads the node's mount namespaces and Pods from its processes.

use std::collections::{HashMap, HashSet};

use holdfast_host::mount_table::MountTable;
use holdfast_host::processes::{self, Namespace, View};

use crate::error::{Error, Result};

pub struct Namespaces {
    pub all: Vec<Namespace>,
    pub pods: Pods,
}

/// `Pods` maps each process that runs in a Pod to the UID of that Pod.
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

impl Namespaces {
    pub fn read() -> Result<Self> {
        Ok(Self { all: processes::namespaces()?, pods: Pods::read()? })
    }
}

/// Returns the mount table that kubelet sees. It fails in a Pod that sees only its own processes,
/// because every volume would look unused there.
pub fn host_table() -> Result<MountTable> {
    let is_in_a_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match processes::view_of(1) {
        _ if processes::describe(1).command == "pause" => Err(Error::NoHostPid),
        View::Other(table) => Ok(table),
        View::Same if !is_in_a_pod => Ok(MountTable::read()?),
        View::Same | View::Hidden => Err(Error::NoHostPid),
    }
}
