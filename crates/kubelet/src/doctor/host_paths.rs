//! What Bidirectional propagation leaves on the host. It belongs to its user, and is only reported.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use holdfast_host::mount_table::{Index, Mount, MountTable};
use holdfast_peer::proto::Finding;

use crate::scene::Scene;
use crate::survey::Survey;

/// Where the system and the container runtime mount as a matter of course.
fn is_routine(path: &Path) -> bool {
    path.parent().is_none()
        || ["/proc", "/sys", "/dev", "/run"].iter().any(|top| path.starts_with(top))
}

pub fn piled(table: &MountTable, host: &Index) -> Vec<Finding> {
    let mut extra_layers: BTreeMap<&Path, usize> = BTreeMap::new();
    for mount in table.iter().filter(|mount| !is_routine(&mount.path)) {
        if host
            .parent(mount)
            .is_some_and(|beneath| beneath.path == mount.path && beneath.filesystem != "autofs")
        {
            let count = extra_layers.entry(&mount.path).or_insert(1);
            *count = count.saturating_add(1);
        }
    }
    let remedy = "have the container unmount, or look, before it mounts; then run `umount` on the path until one is left";
    let finding = |(path, count): (&Path, usize)| {
        Finding::new(
            "piled-mounts",
            path.to_string_lossy(),
            format!(
                "{count} mounts lie on top of each other, as restarts of a container leave them"
            ),
            remedy,
        )
    };
    extra_layers.into_iter().map(finding).collect()
}

/// The mounts of Pods that are in one peer group with the host's, each with that peer.
fn two_way<'a>(
    scene: &'a Scene,
    host: &'a MountTable,
) -> impl Iterator<Item = (&'a str, &'a Mount, Option<&'a Mount>, &'a Mount)> {
    let peers: HashMap<u64, &Mount> =
        host.iter().filter_map(|mount| Some((mount.shared?, mount))).collect();
    let mut found = Vec::new();
    for namespace in &scene.namespaces {
        let Some(pod) = scene.pods.of_namespace(namespace) else { continue };
        let index = namespace.table.index();
        let peer = |mount: &Mount| peers.get(&mount.shared?).copied();
        for mount in namespace.table.iter() {
            found.extend(peer(mount).map(|twin| {
                (pod, mount, index.parent(mount).filter(|parent| peer(parent).is_some()), twin)
            }));
        }
    }
    found.into_iter()
}

pub fn read_only(scene: &Scene, host: &MountTable) -> Vec<Finding> {
    let mut seen = HashSet::new();
    let differs = two_way(scene, host).filter(|(_, mount, parent, twin)| {
        // A volume that is read-only as a whole is meant to differ from the host.
        mount.has_flag("ro")
            && !twin.has_flag("ro")
            && parent.is_some_and(|parent| !parent.has_flag("ro"))
    });
    let finding = |(pod, mount, _, twin): (&str, &Mount, _, &Mount)| {
        let evidence = format!(
            "the Pod {pod} has it read-only at {:?}, but on the host it takes writes",
            mount.path
        );
        let remedy = "a remount does not propagate; make the mount read-only before it is attached, or remount it on the host too";
        seen.insert(twin.id).then(|| Finding {
            pod: pod.to_owned(),
            ..Finding::new(
                "read-only-in-one-namespace",
                twin.path.to_string_lossy(),
                evidence,
                remedy,
            )
        })
    };
    differs.filter_map(finding).collect()
}

/// The host's mounts inside a volume, inside a Pod's Bidirectional hostPath, or of a Pod's volume.
pub fn nested(scene: &Scene, survey: &Survey, host: &Index) -> Vec<Finding> {
    let Survey { root, volumes, .. } = survey;
    let mut places: HashMap<PathBuf, (&str, &str)> = HashMap::new();
    for (pod, mount, _, twin) in
        two_way(scene, &survey.host).filter(|(_, _, parent, _)| parent.is_none())
    {
        let Ok(inside) = mount.root.strip_prefix(&twin.root) else { continue };
        let directory = twin.path.join(inside);
        // Drivers have kubelet's directory in order to mount there.
        if !is_routine(&directory) && !directory.starts_with(root) && !root.starts_with(&directory)
        {
            places.insert(directory, (pod, "in a hostPath volume with Bidirectional propagation"));
        }
    }
    for publish in volumes
        .iter()
        .flat_map(|volume| &volume.publishes)
        .filter(|publish| publish.record.is_some())
    {
        places.insert(publish.target.clone(), (&publish.pod, "inside a CSI volume"));
    }
    let pods = root.join("pods");
    let pod_files = host.covering(&pods).and_then(|mount| {
        Some((mount.device, mount.root.join(pods.strip_prefix(&mount.path).ok()?)))
    });
    let leaked_from = |mount: &'_ Mount| {
        let (_, directory) = pod_files.as_ref().filter(|(device, _)| {
            *device == mount.device && !mount.path.starts_with(root) && !is_routine(&mount.path)
        })?;
        let mut parts = mount.root.strip_prefix(directory).ok()?.iter();
        let pod = parts.next()?.to_string_lossy().into_owned();
        (parts.next()? == "volumes")
            .then_some((pod, "of a Pod's volume, which has travelled to the host"))
    };
    let mut findings = BTreeMap::new();
    for mount in survey.host.iter() {
        let within = mount.path.ancestors().skip(1).find_map(|above| places.get(above));
        let Some((pod, what)) =
            leaked_from(mount).or(within.map(|(pod, what)| ((*pod).to_owned(), *what)))
        else {
            continue;
        };
        let evidence = format!("the host has a mount {what}; it outlasts the Pod {pod}");
        let remedy = "have the container unmount it when it ends, and nest no volumeMount in a Bidirectional one; run `umount` on it once it is not needed";
        findings.insert(
            &mount.path,
            Finding {
                pod,
                ..Finding::new("nested-mount", mount.path.to_string_lossy(), evidence, remedy)
            },
        );
    }
    findings.into_values().collect()
}
