//! This module works out which volume each of kubelet's directories belongs to. A name is never
//! proof, because an inline volume may have the same name as a PV.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use holdfast_csi::DRIVER_NAME;
use holdfast_host::DeviceNumber;
use holdfast_host::mount_table::{Index, Mount};
use holdfast_peer::proto::Finding;

use crate::directories::{Directories, Publish, Stage, StageKey};
use crate::record::{Defect, Identity, KubeletRecord, handle_hash, is_driver_name};

/// This says where a volume's identity came from. The variants run from the most direct to none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IdentitySource {
    PodRecord,
    GlobalRecord,
    HandleHash,
    /// The identity came from the tag on one of Holdfast's devices.
    Device,
    /// The directory shows only the driver, and not the handle.
    Directory,
    #[default]
    None,
}

impl IdentitySource {
    pub fn name(self) -> &'static str {
        match self {
            Self::PodRecord => "pod-record",
            Self::GlobalRecord => "global-record",
            Self::HandleHash => "handle-hash",
            Self::Device => "device",
            Self::Directory => "directory",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub driver: Option<String>,
    pub handle: Option<String>,
    pub source: IdentitySource,
    pub stage: Option<Stage>,
    pub publishes: Vec<Publish>,
}

/// These are candidate handles from any source. A matching hash proves that one belongs to a
/// directory.
#[derive(Default)]
pub struct KnownHandles {
    by_hash: HashMap<String, String>,
    /// The key is the name of the device that carries the tag.
    by_device: HashMap<String, String>,
}

impl KnownHandles {
    pub fn add(&mut self, handle: &str) {
        self.by_hash.insert(handle_hash(handle), handle.to_owned());
    }

    pub fn add_device(&mut self, device: String, handle: String) {
        self.add(&handle);
        self.by_device.insert(device, handle);
    }
}

impl Volume {
    fn identified(identity: &Identity, source: IdentitySource) -> Self {
        let Identity { driver, handle } = identity.clone();
        Self { driver: Some(driver), handle: Some(handle), source, ..Self::default() }
    }

    /// Returns a finding about `path` that carries this volume's identity.
    pub fn finding(&self, kind: &str, path: &Path, evidence: &str, remedy: &str) -> Finding {
        Finding {
            driver: self.driver.clone().unwrap_or_default(),
            volume: self.handle.clone().unwrap_or_default(),
            source: self.source.name().to_owned(),
            ..Finding::new(kind, path.to_string_lossy(), evidence, remedy)
        }
    }

    /// Returns the driver and the hash of the handle.
    pub fn key(&self) -> Option<(String, String)> {
        let hash = match (&self.handle, self.stage.as_ref().map(|stage| &stage.key)) {
            (Some(handle), _) => handle_hash(handle),
            (None, Some(StageKey::Hash { hash, .. })) => hash.clone(),
            (None, _) => return None,
        };
        Some((self.driver.clone()?, hash))
    }

    pub fn records(&self) -> impl Iterator<Item = &KubeletRecord> {
        let local = self.publishes.iter().filter_map(|publish| publish.record.as_ref());
        local.chain(self.stage.iter().map(|stage| &stage.record))
    }

    /// Returns every path at which kubelet or the driver may have mounted the volume.
    pub fn mount_points(&self) -> impl Iterator<Item = PathBuf> {
        let stage = self.stage.iter().flat_map(Stage::mount_points);
        stage.chain(self.publishes.iter().flat_map(Publish::mount_points).cloned())
    }
}

impl Stage {
    pub fn mount_points(&self) -> [PathBuf; 2] {
        [self.target.clone(), holdfast_engine::staged_device(&self.target)]
    }
}

impl Publish {
    fn identity(&self) -> Option<&Identity> {
        self.record.as_ref()?.contents.as_ref().ok()
    }

    pub fn mount_points(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.target].into_iter().chain(&self.binds)
    }
}

/// A `MountSource` is the device of a mount, and the directory of that device that it exposes.
pub type MountSource<'a> = (DeviceNumber, &'a Path);

pub fn mount_source(mount: &Mount) -> MountSource<'_> {
    (mount.device, &mount.root)
}

/// Returns the device and the path within its filesystem of `path`, which lies in `mount`.
pub fn source_of_path(mount: &Mount, path: &Path) -> Option<(DeviceNumber, PathBuf)> {
    Some((mount.device, mount.root.join(path.strip_prefix(&mount.path).ok()?)))
}

pub fn reconstruct(directories: &Directories, mounts: &Index, known: &KnownHandles) -> Vec<Volume> {
    let identities = directories.publishes.iter().filter_map(Publish::identity);
    let local: HashMap<_, _> =
        identities.map(|identity| (handle_hash(&identity.handle), &identity.handle)).collect();
    let handle_for = |hash: &str| known.by_hash.get(hash).or(local.get(hash).copied());
    let mut volumes: Vec<_> =
        directories.stages.iter().map(|stage| of_stage(stage.clone(), handle_for)).collect();

    let mut by_key = HashMap::new();
    // The value is `None` if several stages have the same source, as volumes on one network share
    // may.
    let mut by_source: HashMap<MountSource, Option<usize>> = HashMap::new();
    for (index, (volume, stage)) in volumes.iter().zip(&directories.stages).enumerate() {
        by_key.extend(volume.key().map(|key| (key, index)));
        if let Some(mount) = mounts.lowest_at(&stage.target) {
            by_source
                .entry(mount_source(mount))
                .and_modify(|only| *only = None)
                .or_insert(Some(index));
        }
    }
    for publish in &directories.publishes {
        let own = match publish.identity() {
            Some(identity) => Volume::identified(identity, IdentitySource::PodRecord),
            None => Volume::default(),
        };
        let found = match own.key() {
            Some(key) => Some(*by_key.entry(key).or_insert(volumes.len())),
            None => mounts
                .lowest_at(&publish.target)
                .and_then(|mount| *by_source.get(&mount_source(mount))?),
        };
        match found.and_then(|index| volumes.get_mut(index)) {
            Some(volume) => {
                volume.source = volume.source.min(own.source);
                volume.publishes.push(publish.clone());
            }
            None => volumes.push(Volume { publishes: vec![publish.clone()], ..own }),
        }
    }
    volumes.extend(directories.blocks.iter().map(|(stage, publishes)| Volume {
        stage: Some(stage.clone()),
        publishes: publishes.clone(),
        ..of_block(stage, mounts, known)
    }));
    volumes
}

fn of_stage<'a>(mut stage: Stage, handle_for: impl Fn(&str) -> Option<&'a String>) -> Volume {
    if let (StageKey::Hash { driver, hash }, Ok(identity)) = (&stage.key, &stage.record.contents)
        && (identity.driver != *driver || handle_hash(&identity.handle) != *hash)
    {
        stage.record.contents = Err(Defect::Misplaced);
    }
    let volume = match (&stage.record.contents, &stage.key) {
        (Ok(identity), _) => Volume::identified(identity, IdentitySource::GlobalRecord),
        (_, StageKey::Hash { driver, hash }) if is_driver_name(driver) => {
            let handle = handle_for(hash).cloned();
            let source = if handle.is_some() {
                IdentitySource::HandleHash
            } else {
                IdentitySource::Directory
            };
            Volume { driver: Some(driver.clone()), handle, source, ..Volume::default() }
        }
        _ => Volume::default(),
    };
    Volume { stage: Some(stage), ..volume }
}

fn of_block(stage: &Stage, mounts: &Index, known: &KnownHandles) -> Volume {
    match (&stage.record.contents, &stage.key) {
        (Ok(identity), _) => Volume::identified(identity, IdentitySource::GlobalRecord),
        (_, StageKey::Block { has_device_file: true, .. }) => {
            let staged = mounts.lowest_at(&holdfast_engine::staged_device(&stage.target));
            let handle =
                staged.and_then(|mount| known.by_device.get(mount.device_file()?)).cloned();
            let source =
                if handle.is_some() { IdentitySource::Device } else { IdentitySource::Directory };
            Volume { driver: Some(DRIVER_NAME.to_owned()), handle, source, ..Volume::default() }
        }
        _ => Volume::default(),
    }
}

#[cfg(test)]
mod tests {
    use holdfast_host::mount_table::MountTable;

    use super::*;

    fn record(handle: Option<&str>) -> KubeletRecord {
        let identity = handle.map(|handle| Identity { driver: "d".into(), handle: handle.into() });
        KubeletRecord {
            path: PathBuf::new(),
            contents: identity.ok_or(Defect::Missing),
            written: None,
        }
    }

    /// Returns the identity of a publish with no record, among stages of `(handle, record,
    /// device)`.
    fn identity(
        stages: &[(&str, Option<&str>, u32)],
        device: Option<u32>,
    ) -> (Option<String>, IdentitySource) {
        let publish = Publish {
            name: "a".into(),
            target: "/pod".into(),
            record: Some(record(None)),
            ..Publish::default()
        };
        let mut directories = Directories { publishes: vec![publish], ..Directories::default() };
        let mut table = String::from_iter(
            device.map(|device| format!("9 1 7:{device} / /pod rw - ext4 x rw\n")),
        );
        for (id, (handle, recorded, device)) in (10..).zip(stages) {
            table += &format!("{id} 1 7:{device} / /{handle} rw - ext4 x rw\n");
            let key = StageKey::Hash { driver: "d".into(), hash: handle_hash(handle) };
            directories.stages.push(Stage {
                target: format!("/{handle}").into(),
                record: record(*recorded),
                key,
                leftovers: Vec::new(),
            });
        }
        let mut known = KnownHandles::default();
        known.add("b");
        let volumes = reconstruct(
            &directories,
            &MountTable::parse(table.as_bytes()).unwrap().index(),
            &known,
        );
        volumes
            .into_iter()
            .find(|volume| !volume.publishes.is_empty())
            .map(|volume| (volume.handle, volume.source))
            .unwrap()
    }

    #[test]
    fn only_the_mount_table_ties_a_publish_to_a_stage() {
        let stages = [("a", Some("a"), 1), ("c", Some("c"), 2)];
        assert_eq!(identity(&stages, Some(2)), (Some("c".into()), IdentitySource::GlobalRecord));
        assert_eq!(identity(&stages, Some(3)), (None, IdentitySource::None));
        assert_eq!(identity(&stages, None), (None, IdentitySource::None));
        assert_eq!(
            identity(&[("a", Some("a"), 1), ("c", Some("c"), 1)], Some(1)),
            (None, IdentitySource::None)
        );
    }

    #[test]
    fn the_hash_outranks_a_record_that_contradicts_it() {
        assert_eq!(
            identity(&[("b", Some("a"), 1)], Some(1)),
            (Some("b".into()), IdentitySource::HandleHash)
        );
        assert_eq!(identity(&[("c", None, 1)], Some(1)), (None, IdentitySource::Directory));
    }
}
