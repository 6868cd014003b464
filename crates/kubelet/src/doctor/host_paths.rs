//! This module finds the mounts that Bidirectional propagation leaves on the host. They belong to
//! the user, so they are only reported.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use holdfast_host::mount_table::{Index, Mount, MountTable};
use holdfast_peer::proto::Finding;

use crate::namespaces::Namespaces;
use crate::reconstruction::source_of_path;
use crate::scan::Scan;

/// Returns whether the system or the container runtime normally mounts at this path.
fn is_system_path(path: &Path) -> bool {
    path.parent().is_none()
        || ["/proc", "/sys", "/dev", "/run"].iter().any(|top| path.starts_with(top))
}

pub fn stacked(table: &MountTable, host: &Index) -> Vec<Finding> {
    let mut layer_counts: BTreeMap<&Path, usize> = BTreeMap::new();
    for mount in table.iter().filter(|mount| !is_system_path(&mount.path)) {
        if host
            .parent(mount)
            .is_some_and(|beneath| beneath.path == mount.path && beneath.filesystem != "autofs")
        {
            let count = layer_counts.entry(&mount.path).or_insert(1);
            *count = count.saturating_add(1);
        }
    }
    let remedy = "have the container unmount, or look, before it mounts; then run `umount` on the path until one is left";
    let finding = |(path, count): (&Path, usize)| {
        let evidence = format!(
            "{count} mounts lie on top of each other, as restarts of a container leave them"
        );
        Finding::new("piled-mounts", path.to_string_lossy(), evidence, remedy)
    };
    layer_counts.into_iter().map(finding).collect()
}

/// Returns each mount of a Pod that shares a peer group with a host mount, as a tuple of the Pod's
/// UID, the mount, its parent if that is shared with the host too, and the host's mount.
fn bidirectional_mounts<'a>(
    namespaces: &'a Namespaces,
    host: &'a MountTable,
) -> impl Iterator<Item = (&'a str, &'a Mount, Option<&'a Mount>, &'a Mount)> {
    let peers: HashMap<u64, &Mount> =
        host.iter().filter_map(|mount| Some((mount.shared?, mount))).collect();
    let mut found = Vec::new();
    for namespace in &namespaces.all {
        let Some(pod) = namespaces.pods.of_namespace(namespace) else { continue };
        let index = namespace.table.index();
        let peer = |mount: &Mount| peers.get(&mount.shared?).copied();
        for mount in namespace.table.iter() {
            found.extend(peer(mount).map(|host_peer| {
                (pod, mount, index.parent(mount).filter(|parent| peer(parent).is_some()), host_peer)
            }));
        }
    }
    found.into_iter()
}

pub fn read_only(namespaces: &Namespaces, host: &MountTable) -> Vec<Finding> {
    let mut seen = HashSet::new();
    let differs = bidirectional_mounts(namespaces, host).filter(|(_, mount, parent, host_peer)| {
        // A volume that is read-only as a whole is meant to differ from the host.
        mount.has_flag("ro")
            && !host_peer.has_flag("ro")
            && parent.is_some_and(|parent| !parent.has_flag("ro"))
    });
    let finding = |(pod, mount, _, host_peer): (&str, &Mount, _, &Mount)| {
        let evidence = format!(
            "the Pod {pod} has it read-only at {:?}, but on the host it takes writes",
            mount.path
        );
        let remedy = "a remount does not propagate; make the mount read-only before it is attached, or remount it on the host too";
        let subject = host_peer.path.to_string_lossy();
        seen.insert(host_peer.id).then(|| Finding {
            pod: pod.to_owned(),
            ..Finding::new("read-only-in-one-namespace", subject, evidence, remedy)
        })
    };
    differs.filter_map(finding).collect()
}

/// Reports the host's mounts that are inside a CSI volume, are inside a Pod's Bidirectional
/// hostPath, or expose a Pod's volume.
pub fn nested(namespaces: &Namespaces, scan: &Scan, host: &Index) -> Vec<Finding> {
    let Scan { root, volumes, .. } = scan;
    let mut watched: HashMap<PathBuf, (&str, &str)> = HashMap::new();
    for (pod, mount, _, host_peer) in
        bidirectional_mounts(namespaces, &scan.host).filter(|(_, _, parent, _)| parent.is_none())
    {
        let Ok(inside) = mount.root.strip_prefix(&host_peer.root) else { continue };
        let directory = host_peer.path.join(inside);
        // Kubelet's directory is exempt, because drivers are given it in order to mount there.
        if !is_system_path(&directory)
            && !directory.starts_with(root)
            && !root.starts_with(&directory)
        {
            watched.insert(directory, (pod, "in a hostPath volume with Bidirectional propagation"));
        }
    }
    let publishes = volumes.iter().flat_map(|volume| &volume.publishes);
    for publish in publishes.filter(|publish| publish.record.is_some()) {
        watched.insert(publish.target.clone(), (&publish.pod, "inside a CSI volume"));
    }
    let pods = root.join("pods");
    let pod_files = host.covering(&pods).and_then(|mount| source_of_path(mount, &pods));
    let leaked_from = |mount: &'_ Mount| {
        let (_, directory) = pod_files.as_ref().filter(|(device, _)| {
            *device == mount.device && !mount.path.starts_with(root) && !is_system_path(&mount.path)
        })?;
        let mut parts = mount.root.strip_prefix(directory).ok()?.iter();
        let pod = parts.next()?.to_string_lossy().into_owned();
        (parts.next()? == "volumes")
            .then_some((pod, "of a Pod's volume, which has travelled to the host"))
    };
    let mut findings = BTreeMap::new();
    for mount in scan.host.iter() {
        let within = mount.path.ancestors().skip(1).find_map(|above| watched.get(above));
        let Some((pod, what)) =
            leaked_from(mount).or(within.map(|(pod, what)| ((*pod).to_owned(), *what)))
        else {
            continue;
        };
        let evidence = format!("the host has a mount {what}; it outlasts the Pod {pod}");
        let remedy = "have the container unmount it when it ends, and nest no volumeMount in a Bidirectional one; run `umount` on it once it is not needed";
        let finding = Finding::new("nested-mount", mount.path.to_string_lossy(), evidence, remedy);
        findings.insert(&mount.path, Finding { pod, ..finding });
    }
    findings.into_values().collect()
}
