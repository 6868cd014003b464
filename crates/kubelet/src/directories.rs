//! This module reads kubelet's directories for CSI volumes. It never touches a mount point that may
//! be another driver's, since the filesystem there may hang.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Kind};

use crate::record::KubeletRecord;

const PLUGIN: &str = "kubernetes.io~csi";
pub const GLOBAL: &str = "plugins/kubernetes.io/csi";
const BLOCK: &str = "volumeDevices";

/// A `Publish` is one Pod's use of a volume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Publish {
    /// This is the Pod's UID.
    pub pod: String,
    /// This is the PV's name, or the Pod's name for an inline volume. It does not prove an
    /// identity.
    pub name: String,
    pub target: PathBuf,
    /// A block volume has no record for each Pod.
    pub record: Option<KubeletRecord>,
    /// Kubelet itself binds the target again at these paths, for a `subPath` or for its loop
    /// device.
    pub binds: Vec<PathBuf>,
    /// A cleanup removes these paths, in this order.
    pub leftovers: Vec<PathBuf>,
    /// This is true if kubelet has all that it needs to unpublish the volume.
    pub is_intact: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub target: PathBuf,
    pub record: KubeletRecord,
    pub key: StageKey,
    pub leftovers: Vec<PathBuf>,
}

/// A `StageKey` is what the path of a stage says about its volume.
#[derive(Clone, Debug, PartialEq)]
pub enum StageKey {
    Hash {
        driver: String,
        hash: String,
    },
    /// The path holds a PV's name, as it did before Kubernetes 1.24.
    Name(String),
    Block {
        name: String,
        has_device_file: bool,
        is_staged: bool,
    },
}

#[derive(Debug, Default)]
pub struct Directories {
    pub publishes: Vec<Publish>,
    pub stages: Vec<Stage>,
    pub blocks: Vec<(Stage, Vec<Publish>)>,
    /// These are the directories that could not be listed, each with the reason.
    pub failures: Vec<(PathBuf, String)>,
}

impl Directories {
    pub fn read(root: &Path) -> Self {
        let mut found = Self::default();
        let mut links: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (pod, directory) in found.subdirectories(&root.join("pods")) {
            for (name, volume) in found.subdirectories(&directory.join("volumes").join(PLUGIN)) {
                found.read_publish(&pod, &directory, name, volume);
            }
            for name in found.list(&directory.join(BLOCK).join(PLUGIN)) {
                links.entry(name).or_default().push(pod.clone());
            }
        }
        for (driver, directory) in found.subdirectories(&root.join(GLOBAL)) {
            if driver != BLOCK {
                for (name, volume) in found.subdirectories(&directory) {
                    found.stages.push(stage(&driver, name, volume));
                }
            }
        }
        let blocks = root.join(GLOBAL).join(BLOCK);
        for parent in ["", "staging", "publish"] {
            for name in found.list(&blocks.join(parent)) {
                if !["staging", "publish"].contains(&name.as_str()) {
                    links.entry(name).or_default();
                }
            }
        }
        links.into_iter().for_each(|(name, pods)| found.read_block(root, name, &pods));
        found
    }

    fn list(&mut self, directory: &Path) -> Vec<String> {
        let names = files::list(directory).unwrap_or_else(|error| {
            self.failures.push((directory.to_owned(), error.to_string()));
            None
        });
        let mut names = names.unwrap_or_default();
        names.sort();
        names
    }

    fn subdirectories(&mut self, directory: &Path) -> Vec<(String, PathBuf)> {
        let names = self.list(directory).into_iter();
        let mut entries: Vec<_> = names.map(|name| (name.clone(), directory.join(name))).collect();
        // An entry that cannot be examined is kept, so that the failure to read it is reported.
        entries.retain(|(_, path)| matches!(files::kind(path), Ok(Some(Kind::Directory)) | Err(_)));
        entries
    }

    fn read_publish(&mut self, pod: &str, pod_directory: &Path, name: String, volume: PathBuf) {
        let (target, record) = (volume.join("mount"), KubeletRecord::in_directory(&volume));
        let sub_paths = pod_directory.join("volume-subpaths").join(&name);
        let (mut binds, mut containers) = (Vec::new(), Vec::new());
        for (_, container) in self.subdirectories(&sub_paths) {
            binds.extend(self.list(&container).iter().map(|index| container.join(index)));
            containers.push(container);
        }
        let own = [sub_paths, target.clone(), record.path.clone(), volume];
        self.publishes.push(Publish {
            pod: pod.to_owned(),
            name,
            target,
            is_intact: record.contents.is_ok(),
            record: Some(record),
            leftovers: [&binds, &containers, &own[..]].concat(),
            binds,
        });
    }

    /// Reads one block volume. `linked` names the Pods whose directories have a link to it.
    fn read_block(&mut self, root: &Path, name: String, linked: &[String]) {
        let blocks = root.join(GLOBAL).join(BLOCK);
        let [own, staging, targets] =
            ["", "staging", "publish"].map(|parent| blocks.join(parent).join(&name));
        let (data, dev) = (own.join("data"), own.join("dev"));
        let (record, bound) = (KubeletRecord::in_directory(&data), self.list(&dev));
        let mut pods = [linked, &bound, &self.list(&targets)].concat();
        pods.sort();
        pods.dedup();
        let publish = |pod: String| {
            let link = root.join("pods").join(&pod).join(BLOCK).join(PLUGIN).join(&name);
            let (bind, target) = (dev.join(&pod), targets.join(&pod));
            Publish {
                // Kubelet removes the link and its bind together, before it calls the driver.
                is_intact: record.contents.is_ok()
                    && (linked.contains(&pod) || !bound.contains(&pod)),
                pod,
                name: name.clone(),
                leftovers: vec![link, target.clone(), bind.clone()],
                target,
                record: None,
                binds: vec![bind],
            }
        };
        let publishes = pods.into_iter().map(publish).collect();
        let device_file = holdfast_engine::staged_device(&staging);
        let has_device_file =
            self.list(&staging).iter().any(|name| staging.join(name) == device_file);
        let is_staged = matches!(files::list(&staging), Ok(Some(_)));
        let mut leftovers = Vec::from_iter(has_device_file.then_some(device_file));
        leftovers.extend([staging.clone(), targets, dev, record.path.clone(), data, own]);
        let key = StageKey::Block { name, has_device_file, is_staged };
        self.blocks.push((Stage { target: staging, record, key, leftovers }, publishes));
    }
}

fn stage(driver: &str, name: String, volume: PathBuf) -> Stage {
    let (target, record) = (volume.join("globalmount"), KubeletRecord::in_directory(&volume));
    let key = if driver == "pv" {
        StageKey::Name(name)
    } else {
        StageKey::Hash { driver: driver.to_owned(), hash: name }
    };
    Stage { leftovers: vec![target.clone(), record.path.clone(), volume], target, record, key }
}
