//! Kubelet's directories for CSI volumes. Nothing here looks at a mount point that may be another
//! driver's, since what is mounted there may never answer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Kind};

use crate::record::Record;

const PLUGIN: &str = "kubernetes.io~csi";
pub const GLOBAL: &str = "plugins/kubernetes.io/csi";
const BLOCK: &str = "volumeDevices";

/// One Pod's use of a volume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Publish {
    /// Its UID.
    pub pod: String,
    /// The PV's name, or the Pod's own for an inline volume. It proves nothing.
    pub name: String,
    pub target: PathBuf,
    /// A block volume has none.
    pub record: Option<Record>,
    /// Where kubelet itself binds the target again: for a `subPath`, or under its loop device.
    pub binds: Vec<PathBuf>,
    /// Everything to remove, in that order.
    pub leftovers: Vec<PathBuf>,
    /// Whether kubelet has what it needs to unpublish it.
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub target: PathBuf,
    pub record: Record,
    pub key: StageKey,
    pub leftovers: Vec<PathBuf>,
}

/// What the path of a stage says.
#[derive(Clone, Debug, PartialEq)]
pub enum StageKey {
    Hash {
        driver: String,
        hash: String,
    },
    /// A PV's name, as before Kubernetes 1.24.
    Name(String),
    Block {
        name: String,
        has_our_mark: bool,
        is_staged: bool,
    },
}

#[derive(Debug, Default)]
pub struct Directories {
    pub publishes: Vec<Publish>,
    pub stages: Vec<Stage>,
    pub blocks: Vec<(Stage, Vec<Publish>)>,
    /// Those that could not be listed, and why.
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
        let paths =
            self.list(directory).into_iter().map(|name| (name.clone(), directory.join(name)));
        paths
            .filter(
                |(_, path)| !matches!(files::kind(path), Ok(kind) if kind != Some(Kind::Directory)),
            )
            .collect()
    }

    fn read_publish(&mut self, pod: &str, pod_directory: &Path, name: String, volume: PathBuf) {
        let (target, record) = (volume.join("mount"), Record::in_directory(&volume));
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
            is_whole: record.contents.is_ok(),
            record: Some(record),
            leftovers: [&binds, &containers, &own[..]].concat(),
            binds,
        });
    }

    /// `linked` are the Pods whose directories have a link to it.
    fn read_block(&mut self, root: &Path, name: String, linked: &[String]) {
        let blocks = root.join(GLOBAL).join(BLOCK);
        let [own, staging, targets] =
            ["", "staging", "publish"].map(|parent| blocks.join(parent).join(&name));
        let (record, bound) =
            (Record::in_directory(&own.join("data")), self.list(&own.join("dev")));
        let mut pods = [linked, &bound, &self.list(&targets)].concat();
        pods.sort();
        pods.dedup();
        let publish = |pod: String| {
            let link = root.join("pods").join(&pod).join(BLOCK).join(PLUGIN).join(&name);
            let (bind, target) = (own.join("dev").join(&pod), targets.join(&pod));
            Publish {
                // Kubelet removes the link and its bind together, before it calls the driver.
                is_whole: record.contents.is_ok()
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
        let mark = holdfast_engine::staged_device(&staging);
        let has_our_mark = self.list(&staging).iter().any(|name| staging.join(name) == mark);
        let is_staged = matches!(files::list(&staging), Ok(Some(_)));
        let mut leftovers = Vec::from_iter(has_our_mark.then_some(mark));
        leftovers.extend([
            staging.clone(),
            targets,
            own.join("dev"),
            record.path.clone(),
            own.join("data"),
            own,
        ]);
        let key = StageKey::Block { name, has_our_mark, is_staged };
        self.blocks.push((Stage { target: staging, record, key, leftovers }, publishes));
    }
}

fn stage(driver: &str, name: String, volume: PathBuf) -> Stage {
    let (target, record) = (volume.join("globalmount"), Record::in_directory(&volume));
    let key = if driver == "pv" {
        StageKey::Name(name)
    } else {
        StageKey::Hash { driver: driver.to_owned(), hash: name }
    };
    Stage { leftovers: vec![target.clone(), record.path.clone(), volume], target, record, key }
}
