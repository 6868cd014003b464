//! Whether the drivers' mounts reach the Pods.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use holdfast_host::mount_table::{Index, Mount};
use holdfast_host::processes;
use holdfast_peer::proto::Finding;

use crate::directories::GLOBAL;
use crate::reconstruction::{Volume, place_of};
use crate::scene::Scene;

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
        Finding::new(
            kind,
            &path,
            evidence,
            format!(
                "run `mount --make-rshared` on {path:?}, at every boot too, and restart the CSI drivers"
            ),
        )
    };
    if let Some(mount) = unshared(root) {
        return vec![finding(
            "not-shared",
            mount,
            format!("the mount that holds kubelet's directory is {}", kind_of(mount)),
        )];
    }
    let mut inner: Vec<_> =
        ["pods", "plugins", GLOBAL].iter().filter_map(|name| unshared(&root.join(name))).collect();
    inner.dedup();
    let evidence = |mount| {
        format!("kubelet's directory is shared, but this mount in it is {}", kind_of(mount))
    };
    inner
        .into_iter()
        .map(|mount| finding("not-recursively-shared", mount, evidence(mount)))
        .collect()
}

/// Kubelet, the container runtime and the drivers, if their mounts would not reach the host.
pub fn of_services(
    scene: &Scene,
    host: &Index,
    root: &Path,
    plugins: &BTreeMap<u32, String>,
) -> Vec<Finding> {
    let pods = root.join("pods");
    let Some(original) = host.covering(&pods).filter(|mount| mount.shared.is_some()) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for namespace in scene.namespaces.iter().filter(|namespace| !namespace.pids.contains(&1)) {
        // One that lacks the directory has some other way to mount.
        let is_cut_off = |copy: &&Mount| {
            place_of(copy, &pods) == place_of(original, &pods) && copy.shared != original.shared
        };
        let Some(copy) = namespace.table.covering(&pods).filter(is_cut_off) else { continue };
        for pid in &namespace.pids {
            let (command, pod) = (processes::describe(*pid).command, scene.pods.of(*pid));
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

/// The containers that were given a bare mount point for a volume.
pub fn of_publishes(scene: &Scene, host: &Index, volumes: &[Volume]) -> Vec<Finding> {
    let publishes = volumes
        .iter()
        .flat_map(|volume| volume.publishes.iter().map(move |publish| (volume, publish)));
    let mut bare: HashMap<_, _> = publishes
        .filter_map(|(volume, publish)| {
            let beneath = host.covering(publish.target.parent()?)?;
            Some((place_of(beneath, &publish.target)?, (volume, publish)))
        })
        .collect();
    let mut findings = Vec::new();
    for namespace in &scene.namespaces {
        for mount in namespace.table.iter().filter(|_| scene.pods.of_namespace(namespace).is_some())
        {
            let Some((volume, publish)) = bare.remove(&(mount.device, mount.root.clone())) else {
                continue;
            };
            let evidence = format!(
                "the Pod {} has the node's own disk at {:?}, since its volume's mount never arrived",
                publish.pod, mount.path
            );
            let remedy = "copy its files out of this directory, mend the driver's mount propagation, and then delete the Pod";
            findings.push(Finding {
                pod: publish.pod.clone(),
                driver: volume.driver.clone().unwrap_or_default(),
                volume: volume.handle.clone().unwrap_or_default(),
                ..Finding::new(
                    "writing-to-root-disk",
                    publish.target.to_string_lossy(),
                    evidence,
                    remedy,
                )
            });
        }
    }
    findings
}
