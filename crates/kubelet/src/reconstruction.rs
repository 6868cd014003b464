//! Which volume each of kubelet's directories belongs to. A name is never proof: an inline
//! volume's may equal a PV's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use holdfast_csi::DRIVER_NAME;
use holdfast_host::DeviceNumber;
use holdfast_host::mount_table::{Index, Mount};

use crate::directories::{Directories, Publish, Stage, StageKey};
use crate::record::{Flaw, Named, Record, handle_hash, is_driver_name};

/// Where an identity came from, from the most direct to none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    PodRecord,
    GlobalRecord,
    HandleHash,
    /// The tag on a device of Holdfast's.
    Device,
    /// It shows the driver alone.
    Directory,
    None,
}

impl Source {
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

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub driver: Option<String>,
    pub handle: Option<String>,
    pub source: Source,
    pub stage: Option<Stage>,
    pub publishes: Vec<Publish>,
}

/// Handles that might belong to a directory, wherever they were seen. The hash is the proof.
#[derive(Default)]
pub struct Known {
    by_hash: HashMap<String, String>,
    /// By the name of the device that carries the tag.
    by_device: HashMap<String, String>,
}

impl Known {
    pub fn add(&mut self, handle: &str) {
        self.by_hash.insert(handle_hash(handle), handle.to_owned());
    }

    pub fn add_device(&mut self, device: String, handle: String) {
        self.add(&handle);
        self.by_device.insert(device, handle);
    }
}

impl Volume {
    fn named(named: &Named, source: Source) -> Self {
        Self {
            driver: Some(named.driver.clone()),
            handle: Some(named.handle.clone()),
            source,
            ..Self::unknown()
        }
    }

    fn unknown() -> Self {
        Self {
            driver: None,
            handle: None,
            source: Source::None,
            stage: None,
            publishes: Vec::new(),
        }
    }

    /// Its driver and the hash of its handle.
    pub fn key(&self) -> Option<(String, String)> {
        let hash = match (&self.handle, self.stage.as_ref().map(|stage| &stage.key)) {
            (Some(handle), _) => handle_hash(handle),
            (None, Some(StageKey::Hash { hash, .. })) => hash.clone(),
            (None, _) => return None,
        };
        Some((self.driver.clone()?, hash))
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        let local = self.publishes.iter().filter_map(|publish| publish.record.as_ref());
        local.chain(self.stage.iter().map(|stage| &stage.record))
    }

    /// Everywhere that kubelet or the driver may have mounted it.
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
    pub fn mount_points(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.target].into_iter().chain(&self.binds)
    }
}

/// What a mount shows.
pub type Place<'a> = (DeviceNumber, &'a Path);

pub fn place(mount: &Mount) -> Place<'_> {
    (mount.device, &mount.root)
}

/// Where `path`, which lies in `mount`, is in its filesystem.
pub fn place_of(mount: &Mount, path: &Path) -> Option<(DeviceNumber, PathBuf)> {
    Some((mount.device, mount.root.join(path.strip_prefix(&mount.path).ok()?)))
}

pub fn reconstruct(directories: &Directories, mounts: &Index, known: &Known) -> Vec<Volume> {
    let local = directories
        .publishes
        .iter()
        .filter_map(|publish| publish.record.as_ref()?.contents.as_ref().ok());
    let local: HashMap<_, _> =
        local.map(|named| (handle_hash(&named.handle), &named.handle)).collect();
    let handle_for = |hash: &str| known.by_hash.get(hash).or(local.get(hash).copied());
    let mut volumes: Vec<_> =
        directories.stages.iter().map(|stage| of_stage(stage.clone(), handle_for)).collect();

    let mut by_key = HashMap::new();
    // `None` where several stages show the same, as the volumes of one network share may.
    let mut by_place: HashMap<Place, Option<usize>> = HashMap::new();
    for (index, (volume, stage)) in volumes.iter().zip(&directories.stages).enumerate() {
        by_key.extend(volume.key().map(|key| (key, index)));
        if let Some(mount) = mounts.lowest_at(&stage.target) {
            by_place.entry(place(mount)).and_modify(|only| *only = None).or_insert(Some(index));
        }
    }
    for publish in &directories.publishes {
        let named = publish.record.as_ref().and_then(|record| record.contents.as_ref().ok());
        let own =
            named.map_or_else(Volume::unknown, |named| Volume::named(named, Source::PodRecord));
        let found = match own.key() {
            Some(key) => Some(*by_key.entry(key).or_insert(volumes.len())),
            None => {
                mounts.lowest_at(&publish.target).and_then(|mount| *by_place.get(&place(mount))?)
            }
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
    if let (StageKey::Hash { driver, hash }, Ok(named)) = (&stage.key, &stage.record.contents)
        && (named.driver != *driver || handle_hash(&named.handle) != *hash)
    {
        stage.record.contents = Err(Flaw::Misplaced);
    }
    let volume = match (&stage.record.contents, &stage.key) {
        (Ok(named), _) => Volume::named(named, Source::GlobalRecord),
        (_, StageKey::Hash { driver, hash }) if is_driver_name(driver) => {
            let handle = handle_for(hash).cloned();
            let source = if handle.is_some() { Source::HandleHash } else { Source::Directory };
            Volume { driver: Some(driver.clone()), handle, source, ..Volume::unknown() }
        }
        _ => Volume::unknown(),
    };
    Volume { stage: Some(stage), ..volume }
}

fn of_block(stage: &Stage, mounts: &Index, known: &Known) -> Volume {
    match (&stage.record.contents, &stage.key) {
        (Ok(named), _) => Volume::named(named, Source::GlobalRecord),
        (_, StageKey::Block { has_our_mark: true, .. }) => {
            let staged = mounts.lowest_at(&holdfast_engine::staged_device(&stage.target));
            let handle =
                staged.and_then(|mount| known.by_device.get(mount.device_file()?)).cloned();
            let source = if handle.is_some() { Source::Device } else { Source::Directory };
            Volume { driver: Some(DRIVER_NAME.to_owned()), handle, source, ..Volume::unknown() }
        }
        _ => Volume::unknown(),
    }
}

#[cfg(test)]
mod tests {
    use holdfast_host::mount_table::MountTable;

    use super::*;

    fn record(handle: Option<&str>) -> Record {
        let named = handle.map(|handle| Named { driver: "d".into(), handle: handle.into() });
        Record { path: PathBuf::new(), contents: named.ok_or(Flaw::Missing), written: None }
    }

    /// The identity of a publish with no record, among stages of `(handle, record, device)`.
    fn identity(
        stages: &[(&str, Option<&str>, u32)],
        device: Option<u32>,
    ) -> (Option<String>, Source) {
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
        let mut known = Known::default();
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
        assert_eq!(identity(&stages, Some(2)), (Some("c".into()), Source::GlobalRecord));
        assert_eq!(identity(&stages, Some(3)), (None, Source::None));
        assert_eq!(identity(&stages, None), (None, Source::None));
        assert_eq!(
            identity(&[("a", Some("a"), 1), ("c", Some("c"), 1)], Some(1)),
            (None, Source::None)
        );
    }

    #[test]
    fn the_hash_outranks_a_record_that_contradicts_it() {
        assert_eq!(
            identity(&[("b", Some("a"), 1)], Some(1)),
            (Some("b".into()), Source::HandleHash)
        );
        assert_eq!(identity(&[("c", None, 1)], Some(1)), (None, Source::Directory));
    }
}
