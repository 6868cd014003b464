//! This module checks that the drivers' mounts propagate to the Pods.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use holdfast_host::mount_table::{Index, Mount};
use holdfast_host::processes;
use holdfast_peer::proto::Finding;

use crate::directories::GLOBAL;
use crate::namespaces::Namespaces;
use crate::reconstruction::{Volume, source_of_path};

const SERVICES: [&str; 5] = ["kubelet", "containerd", "crio", "dockerd", "k3s-agent"];

fn kind_of(mount: &Mount) -> &'static str {
    match (mount.shared, mount.masters.is_empty()) {
        (_, false) => "a slave",
        (None, true) => "private",
        (Some(_), true) => "shared with other namespaces only",
    }
}

pub fn of_host(host: &Index, root: &Path) -> Vec<Finding> {
    let unshared = |path: &Path| host.covering(path).filter(|mount| mount.shared.is_none());
    let finding = |kind, mount: &Mount, evidence: String| {
        let path = mount.path.to_string_lossy();
        let remedy = format!(
            "run `mount --make-rshared` on {path:?}, at every boot too, and restart the CSI drivers"
        );
        Finding::new(kind, &path, evidence, remedy)
    };
    if let Some(mount) = unshared(root) {
        let evidence = format!("the mount that holds kubelet's directory is {}", kind_of(mount));
        return vec![finding("not-shared", mount, evidence)];
    }
    let mut inner: Vec<_> =
        ["pods", "plugins", GLOBAL].iter().filter_map(|name| unshared(&root.join(name))).collect();
    inner.dedup();
    let inner_finding = |mount| {
        let evidence =
            format!("kubelet's directory is shared, but this mount in it is {}", kind_of(mount));
        finding("not-recursively-shared", mount, evidence)
    };
    inner.into_iter().map(inner_finding).collect()
}

/// Reports kubelet, the container runtime and each driver whose mounts would not reach the host.
pub fn of_services(
    namespaces: &Namespaces,
    host: &Index,
    root: &Path,
    plugins: &BTreeMap<u32, String>,
) -> Vec<Finding> {
    let pods = root.join("pods");
    let Some(original) = host.covering(&pods).filter(|mount| mount.shared.is_some()) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for namespace in namespaces.all.iter().filter(|namespace| !namespace.pids.contains(&1)) {
        // A namespace that lacks the directory has some other way to mount, and is skipped.
        let is_isolated = |copy: &&Mount| {
            source_of_path(copy, &pods) == source_of_path(original, &pods)
                && copy.shared != original.shared
        };
        let Some(copy) = namespace.table.covering(&pods).filter(is_isolated) else { continue };
        for pid in &namespace.pids {
            let (command, pod) = (processes::describe(*pid).command, namespaces.pods.of(*pid));
            let (name, remedy) = match plugins.get(pid) {
                Some(driver) => (
                    driver,
                    "give its container kubelet's directory with mountPropagation: Bidirectional",
                ),
                None if pod.is_none() && SERVICES.contains(&command.as_str()) => (
                    &command,
                    "remove MountFlags=slave, PrivateMounts and the like from its service, and restart it",
                ),
                None => continue,
            };
            let evidence = format!(
                "the mounts that process {pid} makes do not reach the host: its mount at {:?} is {}",
                copy.path,
                kind_of(copy)
            );
            findings.push(Finding {
                pod: pod.unwrap_or_default().to_owned(),
                ..Finding::new("slave-namespace", name, evidence, remedy)
            });
        }
    }
    findings
}

/// Reports the containers that were given the directory under a mount point, and not the volume.
pub fn of_publishes(namespaces: &Namespaces, host: &Index, volumes: &[Volume]) -> Vec<Finding> {
    let mut bare = HashMap::new();
    for volume in volumes {
        for publish in &volume.publishes {
            let beneath = publish.target.parent().and_then(|parent| host.covering(parent));
            if let Some(source) = beneath.and_then(|mount| source_of_path(mount, &publish.target)) {
                bare.insert(source, (volume, publish));
            }
        }
    }
    let mut findings = Vec::new();
    for namespace in &namespaces.all {
        for mount in
            namespace.table.iter().filter(|_| namespaces.pods.of_namespace(namespace).is_some())
        {
            let Some((volume, publish)) = bare.remove(&(mount.device, mount.root.clone())) else {
                continue;
            };
            let evidence = format!(
                "the Pod {} has the node's own disk at {:?}, since its volume's mount never arrived",
                publish.pod, mount.path
            );
            let remedy = "copy its files out of this directory, mend the driver's mount propagation, and then delete the Pod";
            let subject = publish.target.to_string_lossy();
            findings.push(Finding {
                pod: publish.pod.clone(),
                driver: volume.driver.clone().unwrap_or_default(),
                volume: volume.handle.clone().unwrap_or_default(),
                ..Finding::new("writing-to-root-disk", subject, evidence, remedy)
            });
        }
    }
    findings
}
