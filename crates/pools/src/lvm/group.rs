//! This module changes a volume group, and keeps the cached metadata in step with it.
//!
//! A marker file exists from before a command until the cache shows its effect. A process that
//! finds the marker asks LVM before it goes on.

use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Persistence};
use holdfast_host::mapper::Mapping;
use holdfast_host::{BlockDevice, Lock, disk, lvm};
use holdfast_model::versioned;

use super::metadata::{GroupMetadata, LogicalVolume};
use super::placement::Placement;
use super::{disks, names, report, thin_device};
use crate::records::PoolLock;
use crate::{PoolError, Result, devices};

const CACHE_FILE: &str = "layout.json";
const MARKER_FILE: &str = "changing";
const MAX_CACHE_BYTES: u64 = 16 << 20;

/// These options keep the host's LVM and a boot from activating a logical volume.
pub(super) const ON_DEMAND: [&str; 5] =
    ["--setactivationskip", "y", "--ignoreactivationskip", "--addtag", "holdfast"];

pub(super) fn read_stored(root: &Path) -> Result<Option<Vec<u8>>> {
    Ok(files::read(&root.join(CACHE_FILE), MAX_CACHE_BYTES)?)
}

/// Returns `None` for metadata that is damaged, or from another release or an earlier boot.
pub(super) fn decode(bytes: &[u8]) -> Result<Option<GroupMetadata>> {
    let boot_id = holdfast_host::boot_id()?;
    Ok(versioned::decode(bytes).ok().filter(|metadata: &GroupMetadata| metadata.boot_id == boot_id))
}

pub(super) fn was_interrupted(root: &Path) -> Result<bool> {
    Ok(files::kind(&root.join(MARKER_FILE))?.is_some())
}

/// A `Group` holds the exclusive right to run LVM on a volume group.
pub(super) struct Group {
    pub metadata: GroupMetadata,
    /// The records are mounted here. This is `None` until they are.
    root: Option<PathBuf>,
    pub lock: Lock,
    /// The metadata has been read from LVM since the lock was taken.
    is_fresh: bool,
}

impl Group {
    pub fn without_records(metadata: GroupMetadata, lock: Lock) -> Self {
        Self { metadata, root: None, lock, is_fresh: true }
    }

    /// Locks the group. `known` identifies it if the cached metadata cannot be used.
    pub fn acquire(root: &Path, known: &GroupMetadata) -> Result<Self> {
        let lock = PoolLock::Space.acquire(root)?;
        let stored = read_stored(root)?.map(|bytes| decode(&bytes)).transpose()?.flatten();
        let is_doubtful = stored.is_none() || was_interrupted(root)?;
        let metadata = stored.unwrap_or_else(|| known.clone());
        let mut group = Self { metadata, root: Some(root.to_owned()), lock, is_fresh: false };
        if is_doubtful {
            group.refresh()?;
            group.resume_suspended()?;
        }
        Ok(group)
    }

    /// LVM suspends a device while it grows it, and may have been killed just then.
    pub fn resume_suspended(&self) -> Result<()> {
        for mapping in Mapping::select(|_| true)? {
            let parts = names::split_mapping(&mapping.name)
                .filter(|(group, _)| *group == self.metadata.name);
            let Some((_, name)) = parts else { continue };
            let name = name.trim_end_matches("_tdata").trim_end_matches("_tmeta");
            if names::is_ours(name) && mapping.is_suspended()? {
                self.reload(name)?;
            }
        }
        Ok(())
    }

    pub fn devices(&self) -> Result<Vec<BlockDevice>> {
        let mut present = Vec::new();
        for disk in &self.metadata.disks {
            if let Some(name) = &disk.device
                && disk.is_missing().is_ok_and(|missing| !missing)
            {
                present.push(disk::device(name)?);
            }
        }
        if present.is_empty() {
            return Err(PoolError::NoSuchGroup(self.metadata.name.clone()));
        }
        Ok(present)
    }

    /// Reads the metadata from LVM, unless that has just been done.
    pub fn refresh(&mut self) -> Result<()> {
        if self.is_fresh {
            return Ok(());
        }
        let find = |devices: &[BlockDevice]| -> Result<Option<GroupMetadata>> {
            let scan = report::scan(devices, &self.lock)?;
            scan.refuse_if_foreign(&self.metadata.name)?;
            Ok(scan.groups.into_iter().find(|group| group.uuid == self.metadata.uuid))
        };
        let is_whole =
            |metadata: &GroupMetadata| metadata.disks.iter().all(|disk| disk.device.is_some());
        let on_known_disks =
            self.devices().and_then(|devices| find(&devices)).ok().flatten().filter(is_whole);
        // A disk may have joined, or come back under another name.
        let found = on_known_disks
            .map_or_else(|| find(&disks::labelled()?), |metadata| Ok(Some(metadata)))?;
        let Some(metadata) = found.filter(|metadata| metadata.name == self.metadata.name) else {
            // With all disks marked as missing, the pool offers no capacity and its volumes show
            // the fault.
            let mut gone = self.metadata.clone();
            gone.disks.iter_mut().for_each(|disk| disk.device = None);
            self.store(gone)?;
            return Err(PoolError::NoSuchGroup(self.metadata.name.clone()));
        };
        self.store(metadata)?;
        self.is_fresh = true;
        Ok(())
    }

    pub fn store(&mut self, metadata: GroupMetadata) -> Result<()> {
        self.metadata = metadata;
        let Some(root) = &self.root else { return Ok(()) };
        let path = root.join(CACHE_FILE);
        let bytes = versioned::encode(&self.metadata)
            .map_err(|error| PoolError::unreadable(error, &path))?;
        if read_stored(root)?.as_ref() != Some(&bytes) {
            files::replace(&path, &bytes, Persistence::Crash)?;
        }
        Ok(files::remove_file(&root.join(MARKER_FILE))?)
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.metadata.name)
    }

    /// Runs a command, and leaves the marker in place until the metadata is next stored.
    fn begin_change(
        &mut self,
        command: &str,
        args: &[&str],
        devices: &[BlockDevice],
    ) -> Result<()> {
        self.metadata.require_all_disks()?;
        self.root.as_ref().map(|root| files::make_marker(&root.join(MARKER_FILE))).transpose()?;
        self.is_fresh = false;
        let changed = lvm::run(command, args, devices, &self.lock);
        if changed.is_err() {
            self.resume_suspended()?;
        }
        Ok(changed.map(drop)?)
    }

    /// Runs a command that changes the group, and then refreshes the metadata, even if it failed.
    pub fn change(&mut self, command: &str, args: &[&str]) -> Result<()> {
        let changed = self.begin_change(command, args, &self.devices()?);
        changed.and(self.refresh())
    }

    pub fn add_disks(&mut self, new: &[BlockDevice]) -> Result<()> {
        let (name, paths) = (self.metadata.name.clone(), lvm::paths_of(new));
        let args: Vec<_> = [&name].into_iter().chain(&paths).map(String::as_str).collect();
        let changed = self.begin_change("vgextend", &args, &[&self.devices()?, new].concat());
        changed.and(self.refresh())
    }

    /// Runs `lvcreate` or `lvextend` with these arguments, followed by those for the placement.
    pub fn place(&mut self, command: &str, args: &[&str], placement: &Placement) -> Result<()> {
        let stripes = placement.stripes.to_string();
        let device = |index: &usize| self.metadata.disks.get(*index)?.device.as_ref();
        let disks = placement.disks.iter().filter_map(device);
        let paths: Vec<_> = disks.map(|name| format!("/dev/{name}")).collect();
        let place = ["--stripes", &stripes].into_iter().chain(paths.iter().map(String::as_str));
        let args: Vec<_> = args.iter().copied().chain(place).collect();
        let placed = self.begin_change(command, &args, &self.devices()?);
        // A report costs as much as the command, so after `lvcreate` the caller updates the
        // metadata.
        if placed.is_err() || command != "lvcreate" { placed.and(self.refresh()) } else { placed }
    }

    /// Creates an active thick logical volume, which still holds whatever its extents held.
    pub fn create(
        &mut self,
        name: &str,
        placement: &Placement,
        stripe_bytes: Option<u64>,
    ) -> Result<()> {
        let (group, extents) = (self.metadata.name.clone(), placement.extents.to_string());
        let stripe_size = placement.stripe_size_option(stripe_bytes);
        let mut args = vec![group.as_str(), "--name", name, "--extents", &extents];
        args.extend(["--zero=n", "--wipesignatures=n"]);
        args.extend(ON_DEMAND.into_iter().chain(stripe_size.as_deref()));
        self.place("lvcreate", &args, placement)?;
        if placement.disks.len() != placement.stripes as usize {
            return self.refresh();
        }
        let mut metadata = self.metadata.clone();
        let share = placement.extents.checked_div(placement.stripes.into()).unwrap_or(0);
        for (index, disk) in metadata.disks.iter_mut().enumerate() {
            if placement.disks.contains(&index) {
                disk.free_extents = disk.free_extents.saturating_sub(share);
            }
        }
        let (size_bytes, disks) = (metadata.bytes(placement.extents), placement.disks.clone());
        let volume = LogicalVolume { size_bytes, is_thin: false, has_origin: false, disks };
        metadata.volumes.insert(name.to_owned(), volume);
        self.store(metadata)
    }

    pub fn create_thin(&mut self, name: &str, size_bytes: u64) -> Result<()> {
        let (pool, size) = (self.path_of(names::THIN_POOL), format!("{size_bytes}b"));
        let mut args = vec!["--type", "thin", "--thinpool", &pool, "--name", name];
        args.extend(["--virtualsize", &size].into_iter().chain(ON_DEMAND));
        if let Err(error) = self.begin_change("lvcreate", &args, &self.devices()?) {
            return self.refresh().and(Err(error));
        }
        let mut metadata = self.metadata.clone();
        let disks = metadata.disks_of(names::THIN_POOL);
        let volume = LogicalVolume { size_bytes, is_thin: true, has_origin: false, disks };
        metadata.volumes.insert(name.to_owned(), volume);
        self.store(metadata)
    }

    /// Removes a logical volume, which must not be in use.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.deactivate(name)?;
        self.change("lvremove", &["--force", &self.path_of(name)])
    }

    pub fn mapping(&self, name: &str) -> Result<Option<Mapping>> {
        Ok(Mapping::named(&names::mapping(&self.metadata.name, name))?)
    }

    pub fn deactivate(&self, name: &str) -> Result<()> {
        devices::remove_named_mapping(&names::mapping(&self.metadata.name, name))
    }

    fn switch(&self, how: &str, name: &str) -> Result<()> {
        let args = [how, "--ignoreactivationskip", &self.path_of(name)];
        Ok(lvm::run("lvchange", &args, &self.devices()?, &self.lock).map(drop)?)
    }

    /// Gives an active volume's device the size that the volume has.
    pub fn reload(&self, name: &str) -> Result<()> {
        self.switch("--refresh", name)
    }

    pub fn activate(&mut self, name: &str) -> Result<BlockDevice> {
        let mut device = self.mapping(name)?.map(|mapping| mapping.device()).transpose()?.flatten();
        // A device without a size is left over from an activation that was killed.
        if device.as_ref().map(BlockDevice::size).transpose()?.is_none_or(|size| size == 0) {
            self.deactivate(name)?;
            if name == names::THIN_POOL
                || self.metadata.volumes.get(name).is_some_and(|volume| volume.is_thin)
            {
                thin_device::clear_interrupted_activation(&self.metadata)?;
            }
            if let Err(error) = self.switch("--activate=y", name) {
                // The refresh lets the next call say what is missing.
                return self.refresh().and(Err(error));
            }
            device = self.mapping(name)?.map(|mapping| mapping.device()).transpose()?.flatten();
        }
        device
            .ok_or_else(|| PoolError::BadReport(format!("{name} was activated, and has no device")))
    }
}
